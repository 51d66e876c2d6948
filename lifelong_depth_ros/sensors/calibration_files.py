"""The calibration files of ROS, OpenCV and Kalibr, each read as a CameraInfo."""

import os
import re
import unicodedata
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

import numpy as np
import yaml

from lifelong_depth_ros.arrays import Array, Message
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.limits import check_file_size

# The names that each entry goes by, in lower case and without underscores.
NAMES = {
    "image_width": ("imagewidth", "width"),
    "image_height": ("imageheight", "height"),
    "resolution": ("resolution", "imagesize", "cameraresolution"),
    "camera_matrix": ("cameramatrix", "k", "mtx", "intrinsicmatrix", "intrinsics"),
    "distortion_coefficients": (
        "distortioncoefficients", "distortioncoeffs", "distortion", "distcoeffs", "distcoeff",
        "distcoefs", "dist", "d",
    ),
    "distortion_model": ("distortionmodel", "distmodel"),
    "camera_model": ("cameramodel",),
    "fisheye_model": ("fisheyemodel",),
    "rectification_matrix": ("rectificationmatrix",),
    "r": ("r",),
    "projection_matrix": ("projectionmatrix", "p"),
    "roi": ("roi",),
    "depth_unit_m": ("depthunitm",),
}  # fmt: skip
ENTRY_OF_NAME = {name: entry for entry, names in NAMES.items() for name in names}
LIKE_DISTORTION = re.compile(r"distor|dist$|coef|radial|tangent|^(camera)?[kpd]\d$|^kc$")
ROI_FIELDS = ("x_offset", "y_offset", "width", "height")


class _Loader(yaml.BaseLoader):
    """Leaves all values as text and ignores tags, such as OpenCV's. Refuses repeated keys."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if self.construct_object(value, deep) != mapping[key.value]:
                raise ValueError(f"{key.value} is given twice, with different values")
        return mapping


def calibration_path(location: str) -> Path:
    """A path, or a URL as camera drivers take it in camera_info_url."""
    location = location.replace("${ROS_HOME}", os.environ.get("ROS_HOME") or "~/.ros")
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return Path(location).expanduser()
    if scheme.lower() == "file":
        return Path(unquote(rest.removeprefix("localhost"))).expanduser()
    if scheme.lower() != "package":
        raise DepthError(f"Cannot read {location}. Give a path, or a file:// or package:// URL.")
    # The commands work without ROS, so they cannot ask ament_index_python.
    package, _, inside = rest.partition("/")
    for prefix in filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)):
        if (share := Path(prefix, "share", package)).is_dir():
            return share / unquote(inside)
    raise DepthError(f"The package of {location} is not installed. Source its workspace.")


def read_calibration(location: str, topic: str = "") -> Message:
    """`topic` chooses among the cameras of a Kalibr camchain."""
    path = calibration_path(location)
    check_file_size(path, path.stat().st_size)
    try:
        documents = list(filter(None, yaml.load_all(_text(path.read_bytes()), _Loader)))
        if not documents or not isinstance(documents[0], dict):
            raise ValueError("it is empty, or in another format such as XML")
        infos = [_info(_entries(_one_camera(document, topic))) for document in documents]
        if any(not np.array_equal(info.k, infos[0].k, equal_nan=True) for info in infos):
            raise ValueError("it holds several different calibrations")
        return infos[0]
    except KeyError as error:
        raise DepthError(
            f"{path} lacks {error}. Give a calibration YAML of ROS, OpenCV or Kalibr."
        ) from error
    except (yaml.YAMLError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise DepthError(f"{path} is not a usable calibration YAML: {cause}.") from error


def _text(content: bytes) -> str:
    """Without OpenCV's first line, which is not YAML, or what editors and pasting bring in."""
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = unicodedata.normalize("NFKC", content.decode(encoding, "replace"))
    return re.sub(r"%YAML:.*", "", text).expandtabs(2)


def _one_camera(content: dict[str, Any], topic: str) -> dict[str, Any]:
    chain = {name: camera for name, camera in content.items() if re.fullmatch(r"cam\d+", name)}
    if len(chain) < 2:
        return next(iter(chain.values()), content)
    topics = {name: camera.get("rostopic", "") for name, camera in chain.items()}
    space = topic.removesuffix("/compressed").strip("/").rpartition("/")[0]
    ours = [name for name in chain if topics[name].strip("/").rpartition("/")[0] == space]
    if not topic or len(ours) != 1:
        raise ValueError(
            f"it has cameras on {', '.join(topics.values())}, and which one took "
            f"{topic or 'these pictures'} is unclear. Give a copy that has only that camera"
        )
    return dict(chain[ours[0]])


def _entries(content: dict[str, Any]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    unread = []
    for key, value in content.items():
        name = re.sub(r"[\W_]", "", key.lower())
        if name in ENTRY_OF_NAME:
            if entries.setdefault(ENTRY_OF_NAME[name], value) != value:
                raise ValueError(f"{ENTRY_OF_NAME[name]} is given twice, with different values")
        elif LIKE_DISTORTION.search(name) or (isinstance(value, list) and len(value) in (4, 5, 8)):
            unread.append(key)
    if unread and "distortion_coefficients" not in entries:
        raise ValueError(
            f"{', '.join(unread)} may be the lens's distortion, which belongs in "
            "distortion_coefficients, in OpenCV's order k1, k2, p1, p2, k3"
        )
    return entries


def _numbers(entries: dict[str, Any], name: str, *sizes: int) -> Array:
    value = entries[name]
    try:
        numbers = np.array(value["data"] if isinstance(value, dict) else value, float).ravel()
    except ValueError as error:
        raise ValueError(f"{name} must hold numbers ({error})") from error
    if len(numbers) not in sizes:
        expected = " or ".join(map(str, sizes))
        raise ValueError(f"{name} has {len(numbers)} numbers instead of {expected}")
    return numbers


def _info(entries: dict[str, Any]) -> Message:
    def optional(name: str, *sizes: int) -> Array:
        return _numbers(entries, name, *sizes) if name in entries else np.zeros(sizes[0])

    if (model := entries.get("camera_model", "pinhole")).lower() != "pinhole":
        raise ValueError(f"its camera_model is {model!r}, and only pinhole is supported")
    if "resolution" in entries:
        size = _numbers(entries, "resolution", 2)
    else:
        size = np.r_[_numbers(entries, "image_width", 1), _numbers(entries, "image_height", 1)]
    if not all(side > 0 and side.is_integer() for side in size.tolist()):
        raise ValueError(f"its image size is {size[0]:g}×{size[1]:g}")
    k = _numbers(entries, "camera_matrix", 9, 4)
    if len(k) == 4:  # Kalibr's fx, fy, cx, cy
        k = np.array([k[0], 0, k[2], 0, k[1], k[3], 0, 0, 1])
    is_fisheye = entries.get("fisheye_model", "0").lower() in ("1", "true")
    d = optional("distortion_coefficients", 5, 0, 4, 8, 12, 14)
    if len(d) == 4 and d.any() and not entries.keys() & {"distortion_model", "fisheye_model"}:
        raise ValueError(
            "four distortion coefficients fit two models. Add distortion_model: equidistant for a "
            "fisheye calibration, or distortion_model: plumb_bob"
        )
    # Beside P, R is CameraInfo's. Alone, it is the pose of a second camera or of a chessboard.
    rectification = "r" if entries.keys() >= {"r", "projection_matrix"} else "rectification_matrix"
    return SimpleNamespace(
        width=int(size[0]),
        height=int(size[1]),
        k=k,
        r=optional(rectification, 9),
        p=optional("projection_matrix", 12),
        d=d,
        distortion_model=entries.get("distortion_model", "fisheye" if is_fisheye else "plumb_bob"),
        roi=SimpleNamespace(**{n: int(entries.get("roi", {}).get(n, 0)) for n in ROI_FIELDS}),
        depth_unit_m=float(optional("depth_unit_m", 1)[0]),
    )
