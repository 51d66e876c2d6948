"""A tf tree without ROS, so that bags and live topics give the same poses."""

import bisect
from collections.abc import Sequence

import cv2
import numpy as np

from lifelong_depth_ros.arrays import Array, Message
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.clouds import stamp_ns

HISTORY_NS = 10 * 10**9
MAX_HISTORY = 20_000
CLOCK_JUMP_NS = 10**9
# The newest pose stands in for this long, since odometry is published a little late.
HOLD_NS = 20 * 10**6
OPTICAL_FROM_BODY = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]], float)

Pose = tuple[float, ...]  # x, y, z, then the quaternion's x, y, z, w


class MissingTransformError(DepthError):
    """May resolve itself when more of tf has arrived."""


def frame_name(frame_id: str) -> str:
    return frame_id.lstrip("/")


def pose_matrix(pose: Sequence[float] | Array) -> Array:
    x, y, z, w = np.asarray(pose[3:]) / np.linalg.norm(pose[3:])
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w), pose[0]],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w), pose[1]],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y), pose[2]],
            [0, 0, 0, 1],
        ]
    )


def transform_points(matrix: Array, points: Array) -> Array:
    """(N, 3) points. Through OpenCV, because BLAS would wake threads that then spin idly."""
    return cv2.transform(points[None], matrix[:3])[0] if len(points) else points


class TransformTree:
    def __init__(self) -> None:
        self._parents: dict[str, str] = {}
        self._static: dict[str, Pose] = {}
        self._moving: dict[str, list[tuple[int, Pose]]] = {}

    def add(self, message: Message, static: bool) -> None:
        """Takes a TFMessage. Invalid poses are skipped, as tf2 does."""
        for item in message.transforms:
            child = frame_name(item.child_frame_id)
            t, q = item.transform.translation, item.transform.rotation
            pose = (t.x, t.y, t.z, q.x, q.y, q.z, q.w)
            if not (abs(sum(pose)) < 1e12 and any(pose[3:])):
                continue
            self._parents[child] = frame_name(item.header.frame_id)
            stamp = stamp_ns(item)
            if static or stamp == 0:
                self._static[child] = pose
            else:
                self._remember(self._moving.setdefault(child, []), stamp, pose)

    @staticmethod
    def _remember(history: list[tuple[int, Pose]], stamp: int, pose: Pose) -> None:
        if history and stamp < history[-1][0] - CLOCK_JUMP_NS:
            history.clear()
        bisect.insort(history, (stamp, pose))
        if stamp - history[0][0] > 2 * HISTORY_NS or len(history) > MAX_HISTORY:
            old = bisect.bisect(history, (stamp - HISTORY_NS,))
            del history[: max(old, len(history) - MAX_HISTORY // 2)]

    def _ancestry(self, frame: str) -> list[str]:
        chain = [frame]
        while (parent := self._parents.get(chain[-1])) is not None and parent not in chain:
            chain.append(parent)
        return chain

    def fixed_frame(self, frame: str) -> str | None:
        """The odometry frame above `frame`, if there is one. A map frame jumps, so comes last."""
        chain = self._ancestry(frame)
        above_motion = [self._parents[child] for child in chain if child in self._moving]
        return next((name for name in chain[1:] if "odom" in name), None) or (
            above_motion[-1] if above_motion else None
        )

    def lookup(self, target: str, source: str, stamp: int) -> Array:
        """The 4×4 matrix that takes points from `source` into `target` at `stamp`."""
        up, down = self._ancestry(source), self._ancestry(target)
        common = next((frame for frame in up if frame in down), None)
        if common is None:
            known = ", ".join(sorted({*self._parents, *self._parents.values()})[:12]) or "none"
            raise MissingTransformError(
                f"No transform from {source!r} to {target!r} (frames in tf: {known}). Publish "
                "the sensors' mounting on /tf_static."
            )
        from_source = self._compose(up[: up.index(common)], stamp)
        matrix: Array = np.linalg.solve(
            self._compose(down[: down.index(common)], stamp), from_source
        )
        return matrix

    def _compose(self, children: list[str], stamp: int) -> Array:
        matrix = np.eye(4)
        for child in children:
            matrix = pose_matrix(self._static.get(child) or self._pose_at(child, stamp)) @ matrix
        return matrix

    def _pose_at(self, child: str, stamp: int) -> Array:
        history = self._moving[child]
        first, last = history[0][0], history[-1][0]
        if not first - HOLD_NS <= stamp <= last + HOLD_NS:
            raise MissingTransformError(
                f"No transform for {child!r} at {stamp / 1e9:.3f} s; tf has {first / 1e9:.3f} to "
                f"{last / 1e9:.3f} s. Check that tf and the sensors use one clock."
            )
        index = bisect.bisect(history, (stamp,))
        (start, before), (end, after) = (
            history[max(index - 1, 0)],
            history[min(index, len(history) - 1)],
        )
        if start == end:
            return np.array(before)
        a, b = np.array(before), np.array(after)
        if a[3:] @ b[3:] < 0:  # q and -q are one rotation
            b[3:] *= -1
        return a + (b - a) * ((stamp - start) / (end - start))
