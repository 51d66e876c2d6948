"""The camera model, and how CameraInfo messages and calibration files map onto it."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import yaml

from lifelong_depth_ros.arrays import Array, Message
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.mounting import Mounting
from lifelong_depth_ros.settings import CameraSettings

IDENTITY = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
NO_SHIFT = (0.0, 0.0, 0.0)
CALIBRATE = "Calibrate the camera, or give a calibration YAML in the calibration setting."
NO_CAMERA_INFO = (
    "No CameraInfo has arrived, so metres cannot be known. Connect camera_info, or give a "
    "calibration YAML in the calibration setting."
)


@dataclass(frozen=True)
class Lens:
    """What an unrectified image still holds: the raw pinhole and its distortion."""

    raw: "Camera"
    distortion: tuple[float, ...]
    fisheye: bool = False


@dataclass(frozen=True)
class Camera:
    """The rectified pinhole in which depth is given. With a `lens`, images arrive unrectified.

    `rotation` (row-major) and then `shift` take points from the optical frame into the rectified
    camera's. Only the second camera of a stereo pair has a shift.
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    lens: Lens | None = None
    rotation: tuple[float, ...] = IDENTITY
    mounting: Mounting | None = None
    shift: tuple[float, ...] = NO_SHIFT
    turns: int = 0  # as a mounting's, where tf gives the camera's attitude but not its height

    def __post_init__(self) -> None:
        values = (self.fx, self.fy, self.cx, self.cy)
        if not all(map(math.isfinite, values)) or min(self.fx, self.fy) <= 0:
            raise DepthError(f"The camera is uncalibrated (fx is {self.fx}). {CALIBRATE}")

    @classmethod
    def centred(cls, width: int, height: int, focal_px: float) -> "Camera":
        return cls(width, height, focal_px, focal_px, (width - 1) / 2, (height - 1) / 2)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def matrix(self) -> Array:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    @property
    def intrinsics(self) -> Array:
        return np.array([self.fx, self.fy, self.cx, self.cy], np.float32)

    @property
    def shares(self) -> tuple[float, ...]:
        """The intrinsics as shares of the image's sides: the same at any resolution."""
        return (
            self.fx / self.width,
            self.fy / self.height,
            (self.cx + 0.5) / self.width,
            (self.cy + 0.5) / self.height,
        )

    def rectified(self) -> "Camera":
        return replace(self, lens=None)

    def unmounted(self) -> "Camera":
        """The optics alone, which stay the same from frame to frame."""
        return replace(self, mounting=None) if self.mounting else self

    def resized(self, width: int, height: int) -> "Camera":
        if (width, height) == self.size:
            return self
        across, down = width / self.width, height / self.height
        return replace(
            self,
            width=width,
            height=height,
            fx=self.fx * across,
            fy=self.fy * down,
            cx=(self.cx + 0.5) * across - 0.5,
            cy=(self.cy + 0.5) * down - 0.5,
            lens=self.lens and replace(self.lens, raw=self.lens.raw.resized(width, height)),
        )

    def for_image(self, width: int, height: int) -> "Camera":
        """This camera for a scaled image. Another shape is a crop, which cannot be guessed."""
        if abs(width * self.height / (height * self.width) - 1) > 0.01:
            raise DepthError(
                f"The image is {width}×{height} but its calibration is for "
                f"{self.width}×{self.height}, another shape. Calibrate at the resolution in use, "
                "or describe the crop in CameraInfo's roi."
            )
        return self.resized(width, height)

    def back_project(self, columns: Array, rows: Array, depth: Array) -> Array:
        """(N, 3) points in the optical frame from rectified pixels and their depth."""
        x, y = (columns - self.cx) / self.fx * depth, (rows - self.cy) / self.fy * depth
        points = np.stack([x - self.shift[0], y - self.shift[1], depth])
        return np.einsum("in,ij->nj", points, np.reshape(self.rotation, (3, 3)))

    def level_points(self, columns: Array, rows: Array, depth: Array) -> tuple[Array, Array, Array]:
        """Metres to the right of the camera, above the ground and ahead. Needs a mounting."""
        assert self.mounting is not None
        x = (np.asarray(columns, np.float32) - np.float32(self.cx)) / np.float32(self.fx)
        y = (np.asarray(rows, np.float32) - np.float32(self.cy)) / np.float32(self.fy)
        right, down, ahead = (
            (a * x + b * y + c) * depth for a, b, c in self.mounting.rotation.tolist()
        )
        return right, self.mounting.height_m - down, ahead


def camera_from_info(info: Message, width: int, height: int, rectified: bool) -> Camera:
    """The camera of a `width`×`height` image, after REP 104's binning and region of interest."""
    k, p, r = (np.asarray(values, float) for values in (info.k, info.p, info.r))
    distortion = tuple(map(float, info.d))
    has_k, has_p = (np.isfinite(matrix).all() and matrix[0] > 0 for matrix in (k, p))
    roi, full = info.roi, (info.width or width, info.height or height)
    region = (roi.width, roi.height) if roi.width and roi.height else full

    def pinhole(fx: float, fy: float, cx: float, cy: float) -> Camera:
        left, top = roi.x_offset, roi.y_offset
        return Camera(*region, fx, fy, cx - left, cy - top).for_image(width, height)

    raw = pinhole(*k[[0, 4, 2, 5]].tolist()) if has_k or not has_p else None
    camera = pinhole(*p[[0, 5, 2, 6]].tolist()) if has_p or raw is None else raw
    if np.isfinite(r).all() and abs(np.linalg.det(r.reshape(3, 3)) - 1) < 0.01:
        camera = replace(camera, rotation=tuple(r.tolist()))
    fisheye = info.distortion_model in ("equidistant", "fisheye")
    if rectified or raw is None or (camera == raw and not fisheye and not any(distortion)):
        return camera
    return replace(camera, lens=Lens(raw, _coefficients(info, distortion, fisheye), fisheye))


def _coefficients(info: Message, distortion: tuple[float, ...], fisheye: bool) -> tuple[float, ...]:
    if not all(map(math.isfinite, distortion)):
        raise DepthError(f"CameraInfo's distortion holds NaN. {CALIBRATE}")
    known = fisheye or info.distortion_model in ("plumb_bob", "rational_polynomial", "")
    if any(distortion) and not known:
        raise DepthError(
            f"The distortion model {info.distortion_model!r} is not supported. Use plumb_bob, "
            "rational_polynomial or equidistant, or a rectified image topic."
        )
    return (*distortion, *[0.0] * 14)[: 4 if fisheye else 14]


def read_calibration(path: Path) -> Message:
    """A camera_calibration YAML file as a CameraInfo."""
    try:
        content = yaml.safe_load(path.expanduser().read_bytes())

        def numbers(key: str, count: int) -> Array:
            return np.array(content[key]["data"] if key in content else [0] * 12, float)[:count]

        info = SimpleNamespace(
            width=int(content["image_width"]),
            height=int(content["image_height"]),
            k=np.array(content["camera_matrix"]["data"], float).reshape(9),
            r=numbers("rectification_matrix", 9).reshape(9),
            p=numbers("projection_matrix", 12).reshape(12),
            d=numbers("distortion_coefficients", 14),
            distortion_model=content.get("distortion_model", "plumb_bob"),
            roi=SimpleNamespace(x_offset=0, y_offset=0, width=0, height=0),
        )
    except KeyError as error:
        raise DepthError(f"{path} lacks {error}; it must be a ROS calibration YAML.") from error
    except (yaml.YAMLError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise DepthError(f"{path} is not a ROS calibration YAML: {cause}") from error
    return info


def named_rectified(topic: str) -> bool:
    return re.search(r"(?<![a-z])rect", topic) is not None


class Calibration:
    """The newest calibration of one image stream, from CameraInfo unless a setting overrides it."""

    def __init__(self, settings: CameraSettings, topic: str = "") -> None:
        self.is_fixed = bool(settings.calibration or settings.focal_px)
        self.info = read_calibration(Path(settings.calibration)) if settings.calibration else None
        self._focal_px = settings.focal_px
        by_name = settings.image_is == "auto" and named_rectified(topic)
        self._rectified = by_name or settings.image_is == "rectified"

    @property
    def is_known(self) -> bool:
        return self.is_fixed or self.info is not None

    def update(self, info: Message) -> None:
        if not self.is_fixed:
            self.info = info

    def camera(self, width: int, height: int, info: Message = None) -> Camera:
        """`info` is the message that was current when the image arrived, if it has waited."""
        if not self.is_known:
            raise DepthError(NO_CAMERA_INFO)
        if self.info is None:
            return Camera.centred(width, height, self._focal_px)
        return camera_from_info(info or self.info, width, height, self._rectified)
