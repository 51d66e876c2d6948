"""The nodes' message libraries."""

import array
import importlib
from functools import cache
from typing import Any

import numpy as np
from cv_bridge import CvBridge
from sensor_msgs_py.point_cloud2 import read_points

from lifelong_depth_ros.arrays import Message
from lifelong_depth_ros.sensors.rig import Decoders

DECODERS = Decoders(CvBridge().imgmsg_to_cv2, read_points)


@cache
def interface(type_name: str) -> Any:
    """The class of a type such as sensor_msgs/msg/Image."""
    package, kind, name = type_name.split("/")
    return getattr(importlib.import_module(f"{package}.{kind}"), name)


def own(name: str) -> Any:
    """One of this package's interfaces, such as srv/Record. They exist only after a build."""
    return interface(f"lifelong_depth_ros/{name}")


def make(type_name: str, /, **fields: Any) -> Message:
    for name, value in fields.items():
        if isinstance(value, np.ndarray) and value.dtype == np.uint8:
            # rclpy would copy anything but an array.array element by element.
            fields[name] = array.array("B")
            fields[name].frombytes(value.data)
        elif isinstance(value, np.ndarray):
            fields[name] = value.tolist()
    return interface(type_name)(**fields)
