"""Scoring published depth against the range sensor while the robot runs."""

from collections import deque

import numpy as np

from lifelong_depth_ros.arrays import Array, Message
from lifelong_depth_ros.metrics import Average, Scores, score_image
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.clouds import stamp_ns
from lifelong_depth_ros.sensors.frames import Labelled
from lifelong_depth_ros.sensors.images import pixel_rows

WAITING = 8
WINDOW, WINDOW_S, ENOUGH = 20, 20.0, 6
MAX_SCALE_BIAS, MIN_COVERAGE, MAX_CALIBRATION_CHANGE = 1.2, 0.4, 0.02


def float_image(message: Message) -> Array:
    return pixel_rows(message, "f4", message.width)


def calibration_changed(now: tuple[float, ...], before: tuple[float, ...]) -> bool:
    """Both are a camera's `shares`."""
    return bool(before) and not np.allclose(now, before, rtol=MAX_CALIBRATION_CHANGE)


class LiveAccuracy:
    def __init__(self) -> None:
        self.camera: Camera | None = None  # of the last frame that was scored
        self.labelled: deque[Labelled] = deque(maxlen=WAITING)
        self.depths: deque[Message] = deque(maxlen=WAITING)
        self.sigmas: deque[Message] = deque(maxlen=WAITING)
        self._recent: deque[tuple[float, dict[str, float]]] = deque(maxlen=WINDOW)

    def update(self, now_s: float) -> None:
        """Scores the newest frame that has all three parts. A few a second are plenty."""
        while self._recent and self._recent[0][0] < now_s - WINDOW_S:
            self._recent.popleft()
        depths, sigmas = (
            {str(stamp_ns(m)): m for m in kept} for kept in (self.depths, self.sigmas)
        )
        for item in reversed(self.labelled):
            if item.identity in depths and item.identity in sigmas:
                self.labelled.clear()
                self.camera = item.frame().camera
                depth, sigma = (
                    float_image(depths[item.identity]),
                    float_image(sigmas[item.identity]),
                )
                stride = max(1, depth.shape[1] // 320)
                depth, sigma = (
                    layer[stride // 2 :: stride, stride // 2 :: stride] for layer in (depth, sigma)
                )
                truth = item.labels(self.camera.resized(depth.shape[1], depth.shape[0]))
                self._recent.append((now_s, score_image(depth, sigma, truth)))
                return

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
