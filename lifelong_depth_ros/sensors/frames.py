"""What every source gives: frames, frames with labels, and the samples made from those."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.rectify import rectify, unseen_pixels

MAX_SAMPLE_PIXELS = 480_000


@dataclass(frozen=True)
class Frame:
    image: Array  # (height, width, 3) uint8 RGB, as the camera gave it
    camera: Camera
    stamp_ns: int = 0
    frame_id: str = ""


@dataclass(frozen=True)
class Sample:
    """A rectified image with depth labels in metres, 0 where there is none."""

    image: Array
    depth: Array
    camera: Camera


class SampleSource(Protocol):
    """A stored sample, or a data set's frame, which is read when it is needed."""

    @property
    def identity(self) -> str: ...

    def sample(self) -> Sample: ...


@dataclass(frozen=True)
class Labelled:
    """A frame and its ground truth. Neither is decoded until it is asked for."""

    frame: Callable[[], Frame]
    labels: Callable[[Camera], Array]  # for the frame's camera, at any resolution
    identity: str = ""  # where it came from

    def sample(self, frame: Frame | None = None) -> Sample:
        frame = frame or self.frame()
        width, height = frame.camera.size
        scale = min(1.0, math.sqrt(MAX_SAMPLE_PIXELS / (width * height)))
        camera = frame.camera.resized(round(width * scale), round(height * scale))
        depth = self.labels(camera)
        if (unseen := unseen_pixels(camera)) is not None:
            depth[unseen] = 0
        return Sample(rectify(frame.image, frame.camera, camera.size), depth, camera.rectified())
