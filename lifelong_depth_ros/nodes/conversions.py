"""The nodes' message libraries."""

import array
import importlib
from functools import cache
from typing import Any

import numpy as np
from cv_bridge import CvBridge
from diagnostic_msgs.msg import DiagnosticStatus
from sensor_msgs_py.point_cloud2 import read_points

from lifelong_depth_ros.arrays import Array, Message
from lifelong_depth_ros.inference.gate import Verdict
from lifelong_depth_ros.sensors.rig import Decoders

DECODERS = Decoders(CvBridge().imgmsg_to_cv2, read_points)
VERDICT_TOPIC, VERDICT = "depth/accuracy", "diagnostic_msgs/msg/DiagnosticStatus"


@cache
def interface(type_name: str) -> Any:
    """The class of a type such as sensor_msgs/msg/Image."""
    package, kind, name = type_name.split("/")
    return getattr(importlib.import_module(f"{package}.{kind}"), name)


def own(name: str) -> Any:
    """One of this package's interfaces, such as srv/Record. They exist only after a build."""
    return interface(f"lifelong_depth_ros/{name}")


def sendable_image(size: tuple[int, int]) -> Array:
    """A float32 image whose memory `make` puts into a message without copying it."""
    return np.ndarray(size[::-1], np.float32, array.array("B", bytes(4 * size[0] * size[1])))


def _byte_array(data: Array) -> "array.array[int]":
    """The uint8 `data` as the type that rclpy sends."""
    owner: Any = data
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, array.array) and owner.typecode == "B" and len(owner) == len(data):
        return owner
    copy = array.array("B")
    copy.frombytes(data.data)
    return copy


def make(type_name: str, /, **fields: Any) -> Message:
    data = fields.pop("data", None)
    plain = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in fields.items()}
    message = interface(type_name)(**plain)
    if data is not None:
        message._data = _byte_array(data)  # the constructor and the setter would each copy it
    return message


def verdict_message(verdict: Verdict) -> Message:
    level = DiagnosticStatus.OK if verdict.confirmed else DiagnosticStatus.WARN
    level = DiagnosticStatus.ERROR if verdict.failure else level
    return DiagnosticStatus(level=level, name=verdict.subject, message=verdict.failure)


def read_verdict(message: Message) -> Verdict:
    return Verdict(message.name, message.message, message.level == DiagnosticStatus.OK)
