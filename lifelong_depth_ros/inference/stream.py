"""Faults that show only from one frame to the next: a stuck camera, or a wrong geometry."""

import math
from collections import deque
from collections.abc import Callable

import cv2
import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.evidence.floor import FloorCheck
from lifelong_depth_ros.model.metres import Maps
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.frames import Frame, has_moved
from lifelong_depth_ros.store.environments import Environment

# A coarse clock or a driver that doubles its frames repeats fewer times than this.
MAX_REPEATS = 4
MOTION_WINDOW_NS = 10**9  # short enough that a parked robot's odometry does not drift
SAME_FOCAL, MAX_FOCAL_CHANGE, MAX_DISTORTION_CHANGE = 0.01, 0.05, 0.05
THUMBNAIL_WIDTH, MIN_ZOOM_CORRELATION = 96, 0.75
FLOOR_EVERY = 8  # frames

REPEATED_STAMP = "The camera repeats a stamp, so its images may be old. Check the driver's clock."
IDENTICAL = "The camera sends identical images. Unless it is a parked simulator, it has frozen."
FROZEN = "The camera has frozen: its images stay identical although tf says that it has moved."


def thumbnail(image: Array) -> Array:
    stride = max(1, image.shape[1] // THUMBNAIL_WIDTH)
    return image[stride // 2 :: stride, stride // 2 :: stride, 1].copy()


class RepeatCheck:
    def __init__(self) -> None:
        self._stamps: deque[int] = deque(maxlen=8)  # a stuck driver may cycle through its buffers
        self._pixels = np.empty(0, np.uint8)
        self._same_stamps = self._same_pixels = 0
        self._earlier: Frame | None = None
        self._moved = False

    def add(self, frame: Frame, pixels: Array) -> None:
        # Some drivers never stamp their images, which says nothing about their age.
        repeated = frame.stamp_ns and frame.stamp_ns in self._stamps
        self._same_stamps = self._same_stamps + 1 if repeated else 0
        self._stamps.append(frame.stamp_ns)
        earlier = self._earlier
        if earlier is None or not np.array_equal(pixels, self._pixels):
            self._pixels, self._same_pixels, self._earlier, self._moved = pixels, 0, frame, False
            return
        self._same_pixels += 1
        self._moved = self._moved or has_moved(earlier.pose, frame.pose)
        if abs(frame.stamp_ns - earlier.stamp_ns) > MOTION_WINDOW_NS:
            self._earlier = frame

    @property
    def fault(self) -> str:
        if self._same_stamps >= MAX_REPEATS:
            return REPEATED_STAMP
        return FROZEN if self._moved and self.warning else ""

    @property
    def warning(self) -> str:
        return IDENTICAL if self._same_pixels >= MAX_REPEATS else ""


class MountingCheck:
    """A head puts the floor where tf says, so now and then it is asked without being told."""

    def __init__(self) -> None:
        self._environment: Environment | None = None
        self._floor, self._frames, self._fault = FloorCheck(), 0, ""

    def fault(
        self, environment: Environment, camera: Camera, decode: Callable[[Camera], Maps]
    ) -> str:
        if camera.mounting is None:
            return ""
        if environment is not self._environment:
            self._environment, self._floor, self._fault = environment, FloorCheck(), ""
        self._frames += 1
        if self._frames % FLOOR_EVERY == 0:
            self._floor.add(np.exp(decode(camera.unmounted()).log_depth), camera)
            self._fault = self._floor.disagreement()
        return self._fault


class CalibrationCheck:
    """If the calibration changes and the picture does not, one of the two calibrations is wrong."""

    def __init__(self, camera: Camera, pixels: Array) -> None:
        self.trust(camera, pixels)

    def trust(self, camera: Camera, pixels: Array) -> None:
        self._trusted, self._last_seen = camera, (camera, pixels)

    def fault(self, camera: Camera, pixels: Array) -> str:
        before = self._trusted
        change = _focal_change(before, camera)
        distorted = abs(_distortion(camera) - _distortion(before)) > MAX_DISTORTION_CHANGE
        if change <= MAX_FOCAL_CHANGE and not distorted:
            if change <= SAME_FOCAL:
                self._last_seen = camera, pixels
            return ""
        if change > MAX_FOCAL_CHANGE and _has_zoomed(*self._last_seen, camera, pixels):
            self.trust(camera, pixels)
            return ""
        what = (
            f"focal length from {before.fx:.0f}×{before.fy:.0f} to {camera.fx:.0f}×{camera.fy:.0f}"
        )
        return (
            f"The calibration changed while running ({'distortion' if distorted else what}). "
            "Restore it or, if the new one is right, restart or reactivate the depth node."
        )


def _distortion(camera: Camera) -> float:
    return camera.lens.distortion[0] if camera.lens else 0.0


def _focal_change(before: Camera, now: Camera) -> float:
    """The relative change that another resolution, a region of interest or binning leaves."""
    ratios = np.array([now.fx / before.fx, now.fy / before.fy])
    scales = [now.width / before.width, now.height / before.height]
    if now.size != before.size:
        scales.append(2.0 ** round(math.log2(ratios[0])))
    return float(min(np.abs(ratios / scale - 1).max() for scale in (*scales, np.array(scales[:2]))))


def _has_zoomed(before: Camera, old: Array, now: Camera, new: Array) -> bool:
    """Whether the picture changed as the intrinsics say, as that of a zoom lens does."""
    views = [(before.resized(*old.shape[::-1]), old), (now.resized(*new.shape[::-1]), new)]
    (wide, wide_pixels), (narrow, pixels) = sorted(views, key=lambda view: view[0].shares[0])
    zoom = (narrow.matrix @ np.linalg.inv(wide.matrix))[:2]
    zoomed = cv2.warpAffine(wide_pixels, zoom, narrow.size, borderMode=cv2.BORDER_REPLICATE)

    def correlation(other: Array) -> float:
        return float(cv2.matchTemplate(pixels, other, cv2.TM_CCOEFF_NORMED)[0, 0])

    unchanged = correlation(cv2.resize(wide_pixels, narrow.size))
    return correlation(zoomed) > max(MIN_ZOOM_CORRELATION, unchanged)
