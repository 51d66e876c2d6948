"""Scoring published depth against the range sensor while the robot runs."""

from collections import deque

import numpy as np

from lifelong_depth_ros.arrays import Array, Message
from lifelong_depth_ros.inference.gate import Verdict, calibration_changed, upright_shares
from lifelong_depth_ros.metrics import Average, Scores, score_image
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.clouds import stamp_ns
from lifelong_depth_ros.sensors.frames import Labelled
from lifelong_depth_ros.sensors.images import pixel_rows
from lifelong_depth_ros.settings import ObstacleSettings

WAITING = 8
WINDOW, WINDOW_S, ENOUGH = 20, 20.0, 6
MAX_SCALE_BIAS, MIN_COVERAGE = 1.2, 0.4
# Depth is withheld when nearly all of the last frames are below this δ1, until most are above it.
FAILED_DELTA1, RECOVERY_FACTOR, FAILED_SHARE = 0.5, 1.1, 0.8
MIN_LABELS, MIN_LABELS_A_COLUMN = 200, 2.0


def float_image(message: Message) -> Array:
    return pixel_rows(message, "f4", message.width)


def covers_the_view(labelled: Array) -> bool:
    """A scan's one line says little about the rest of the image, and may be wrong on glass."""
    count, columns = np.count_nonzero(labelled), np.count_nonzero(labelled.any(0))
    return bool(count >= max(MIN_LABELS, MIN_LABELS_A_COLUMN * columns))


class LiveAccuracy:
    def __init__(self, obstacles: ObstacleSettings) -> None:
        self.camera: Camera | None = None  # of the last frame that was scored
        self.labelled: deque[Labelled] = deque(maxlen=WAITING)
        self.ungated: deque[Message] = deque(maxlen=WAITING)
        self._obstacles = obstacles
        self._recent: deque[tuple[float, dict[str, float]]] = deque(maxlen=WINDOW)
        self._failed = False

    def update(self, now_s: float) -> None:
        """Scores the newest frame that has depth and labels. A few a second are plenty."""
        while self._recent and self._recent[0][0] < now_s - WINDOW_S:
            self._recent.popleft()
        published = {str(stamp_ns(message)): message for message in self.ungated}
        item = next((item for item in reversed(self.labelled) if item.identity in published), None)
        if item is not None:
            self.labelled.clear()
            message, camera = published[item.identity], item.frame().camera
            layers = pixel_rows(message, "f4", 2 * message.width)
            truth = item.labels(camera.resized(message.width, message.height))
            self.add(now_s, layers[:, ::2], layers[:, 1::2], truth, camera)

    def add(self, now_s: float, depth: Array, sigma: Array, truth: Array, camera: Camera) -> None:
        if self.camera and calibration_changed(camera, upright_shares(self.camera)):
            self.restart()
        self.camera = camera
        scores = score_image(depth, sigma, truth, camera, self._obstacles)
        # Pixels without depth mislead nobody, so only the others can close the gate.
        if covers_the_view((truth > 0) & np.isfinite(depth)):
            scores["answered_delta1"] = scores["delta1"] / (1 - scores["no_depth"])
        self._recent.append((now_s, scores))

    def verdict(self, subject: str, min_delta1: float) -> Verdict:
        found = [s["answered_delta1"] for _, s in self._recent if "answered_delta1" in s]
        limit, last = min(min_delta1, FAILED_DELTA1), np.array(found[-ENOUGH:])
        if len(last) < ENOUGH:
            self._failed = False
        elif self._failed:
            self._failed = bool(np.median(last) < limit * RECOVERY_FACTOR)
        else:
            self._failed = bool(np.mean(last < limit) >= FAILED_SHARE)
        if self._failed:
            failure = (
                f"Depth is withheld: its live δ1 against the range sensor is {np.median(last):.2f}"
                ". Learn this place, or check the sensors' calibration and mounting."
            )
            return Verdict(subject, failure)
        measured = sum("scale" in scores for _, scores in self._recent) >= ENOUGH
        return Verdict(subject, confirmed=measured and not self.warning(min_delta1))

    def restart(self) -> None:
        """Another head's scores say nothing about this one."""
        self._recent.clear()

    def scores(self) -> Scores:
        average = Average()
        for _, scores in self._recent:
            average.add(scores)
        return average.scores()

    def warning(self, min_delta1: float) -> str:
        scores = self.scores()
        delta1, scale, coverage = scores["delta1"], scores["scale"], scores["within_1_sigma"]
        if len(self._recent) < ENOUGH or delta1 is None:
            return ""
        if delta1 < min_delta1:
            return f"Live δ1 has fallen to {delta1:.2f}. Learn this place, or check the sensors."
        if scale is not None and not 1 / MAX_SCALE_BIAS < scale < MAX_SCALE_BIAS:
            return f"Depth is {scale:.2f} times the range sensor's. Learn this place."
        if coverage is not None and coverage < MIN_COVERAGE:
            return (
                f"Only {coverage:.0%} of true depths lie within the error bars. Learn this place."
            )
        return ""
