"""The robot's sensors as a whole: messages in, frames and depth labels out."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from lifelong_depth_ros.arrays import Array, Message
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.camera import Calibration, Camera
from lifelong_depth_ros.sensors.clouds import (
    ReadPoints,
    Sweep,
    decode_cloud,
    decode_scan,
    stamp_ns,
)
from lifelong_depth_ros.sensors.depth_images import decode_depth
from lifelong_depth_ros.sensors.frames import Frame
from lifelong_depth_ros.sensors.images import ConvertImage, decode_image
from lifelong_depth_ros.sensors.projection import project, remove_hidden, to_pixels
from lifelong_depth_ros.sensors.rectify import rectify_depth
from lifelong_depth_ros.sensors.transforms import (
    OPTICAL_FROM_BODY,
    MissingTransformError,
    TransformTree,
    frame_name,
    transform_points,
)
from lifelong_depth_ros.settings import CameraSettings

MOTION_STEP_S = 0.005
SAME_PLACE_M = 0.005
USUAL_SWEEP_NS = 200 * 10**6


@dataclass(frozen=True)
class Decoders:
    """The front end's message libraries."""

    convert_image: ConvertImage
    read_points: ReadPoints


@dataclass(frozen=True)
class Stamped:
    message: Message
    stamp_ns: int  # corrected to the camera's clock
    info: Message = None  # the CameraInfo in force when it arrived

    @property
    def frame(self) -> str:
        return frame_name(self.message.header.frame_id)


class Rig:
    def __init__(
        self, decoders: Decoders, settings: CameraSettings, image_topic: str, depth_topic: str = ""
    ) -> None:
        self.tf = TransformTree()
        self.calibration = Calibration(settings, image_topic)
        self.depth_calibration = Calibration(CameraSettings(), depth_topic)
        self._decoders = decoders
        self._axes = settings.camera_axes

    def frame(self, image: Message, info: Message = None) -> Frame:
        rgb = decode_image(image, self._decoders.convert_image)
        camera = self.calibration.camera(rgb.shape[1], rgb.shape[0], info)
        return Frame(rgb, camera, stamp_ns(image), image.header.frame_id)

    def labeller(self, image: Stamped, ranges: Stamped) -> Callable[[Camera], Array]:
        """Checks that tf connects the two, and puts off the costly part."""
        mounting = self.tf.lookup(image.frame, ranges.frame or image.frame, image.stamp_ns)
        return partial(self._labels, image, ranges, mounting)

    def awaits_odometry(self, image: Stamped, ranges: Stamped) -> bool:
        """Whether tf has odometry that does not yet reach the end of the sweep."""
        fixed = self.tf.fixed_frame(image.frame)
        try:
            if fixed is not None:
                self.tf.lookup(fixed, image.frame, ranges.stamp_ns + USUAL_SWEEP_NS)
        except MissingTransformError:
            return True
        return False

    def _labels(self, image: Stamped, ranges: Stamped, mounting: Array, camera: Camera) -> Array:
        message = ranges.message
        if hasattr(message, "point_step"):
            sweep = decode_cloud(message, self._decoders.read_points)
        elif hasattr(message, "ranges"):
            sweep = decode_scan(message)
        else:
            depth = decode_depth(message)
            if np.allclose(mounting, np.eye(4), atol=1e-3) and self._is_registered(depth, camera):
                return rectify_depth(depth, camera, camera.size)
            sweep = self._depth_points(depth)
        points = self._at_exposure(sweep, image, ranges, mounting)
        if self._is_body_frame(image.frame, points, camera):
            points = transform_points(OPTICAL_FROM_BODY, points)
        labels = project(points, camera)
        has_parallax = np.linalg.norm(mounting[:3, 3]) > SAME_PLACE_M
        return remove_hidden(labels, camera) if has_parallax else labels

    def _is_registered(self, depth: Array, camera: Camera) -> bool:
        """A depth image in the camera's frame shares its pixels, unless its CameraInfo differs."""
        height, width = depth.shape
        if self.depth_calibration.info is None:
            camera.for_image(width, height)
            return True
        own, shared = self.depth_calibration.camera(width, height), camera.resized(width, height)
        return own.lens == shared.lens and np.allclose(own.intrinsics, shared.intrinsics, atol=1)

    def _depth_points(self, depth: Array) -> Sweep:
        if self.depth_calibration.info is None:
            raise DepthError(
                "The depth image is in another frame than the camera and has no CameraInfo. "
                "Publish camera_info beside it, or use depth that is registered to the image."
            )
        camera = self.depth_calibration.camera(depth.shape[1], depth.shape[0])
        depth = rectify_depth(depth, camera, camera.size)
        rows, columns = np.nonzero(depth)
        points = camera.back_project(columns, rows, depth[rows, columns]).astype(np.float32)
        return Sweep(points, np.zeros(len(points), np.float32))

    def _at_exposure(self, sweep: Sweep, image: Stamped, ranges: Stamped, mounting: Array) -> Array:
        """Points in the camera's frame at the image's time, moved by odometry if tf has it."""
        fixed = self.tf.fixed_frame(image.frame)
        if fixed is not None and len(sweep.points):
            steps = np.rint(sweep.times_s / MOTION_STEP_S).astype(np.int16)
            moved = np.empty_like(sweep.points)
            with contextlib.suppress(MissingTransformError):
                to_camera = self.tf.lookup(image.frame, fixed, image.stamp_ns)
                for step in np.unique(steps).tolist():
                    stamp = ranges.stamp_ns + round(step * MOTION_STEP_S * 1e9)
                    motion = to_camera @ self.tf.lookup(fixed, ranges.frame, stamp)
                    chosen = np.flatnonzero(steps == step)
                    moved[chosen] = transform_points(motion, sweep.points[chosen])
                return moved
        return transform_points(mounting, sweep.points)

    def _is_body_frame(self, frame: str, points: Array, camera: Camera) -> bool:
        """Simulators name an x-forward link. Taken as optical, it looks up and sees no points."""
        if self._axes != "auto" or "optical" in frame:
            return self._axes == "body"
        probe = points[:: len(points) // 2000 + 1]
        as_body = len(to_pixels(transform_points(OPTICAL_FROM_BODY, probe), camera)[2])
        return as_body > 10 * len(to_pixels(probe, camera)[2])
