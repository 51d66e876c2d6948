"""The part of cv_bridge that the nodes use, for machines without a ROS distribution."""

from typing import Any

from rosbags.image import image_to_cvimage


class CvBridge:
    def imgmsg_to_cv2(self, message: Any, desired_encoding: str) -> Any:
        return image_to_cvimage(message, desired_encoding)
