"""The learner's watch over the depth that is being published."""

import time
from typing import Any

from lifelong_depth_ros.arrays import Message
from lifelong_depth_ros.evaluation.live import LiveAccuracy, calibration_changed
from lifelong_depth_ros.inference.outputs import ENVIRONMENT
from lifelong_depth_ros.metrics import format_score
from lifelong_depth_ros.nodes.inputs import Input
from lifelong_depth_ros.nodes.managed import Health
from lifelong_depth_ros.sensors.messages import IMAGE
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.records import Record


class Monitor:
    def __init__(self, node: Any, store: Store) -> None:
        self.accuracy = LiveAccuracy()
        self.environment = ""
        self.record: Record | None = None  # of the head in use
        self._store, self._version = store, -1
        self._first_camera: tuple[float, ...] = ()
        self._inputs = [
            Input(node, "depth/image", [IMAGE], self.accuracy.depths.append, 1),
            Input(node, "depth/uncertainty", [IMAGE], self.accuracy.sigmas.append, 1),
            Input(node, "depth/environment", [ENVIRONMENT], self._on_environment, 1),
        ]

    def poll(self, wanted: bool) -> None:
        for item in self._inputs:
            item.poll(wanted)

    def update(self) -> None:
        self.accuracy.update(time.monotonic())
        if self.accuracy.camera and not self._first_camera:
            self._first_camera = self.accuracy.camera.shares

    def _on_environment(self, message: Message) -> None:
        if (message.name, message.version) == (self.environment, self._version):
            return
        self.environment, self._version = message.name, message.version
        earlier, self.record = self.record, self._store.environments().get(message.name)
        if earlier and self.record:
            self.accuracy.restart()

    def warning(self, min_delta1: float) -> str:
        camera, record = self.accuracy.camera, self.record
        before = record.camera if record and record.has_samples else self._first_camera
        if camera and calibration_changed(camera.shares, before):
            return (
                "The camera's calibration has changed. Learn this place again for the best depth."
            )
        return self.accuracy.warning(min_delta1)

    def health(self, min_delta1: float) -> Health:
        scores = self.accuracy.scores()
        values = {
            name: format_score(scores[name]) for name in ("delta1", "scale", "within_1_sigma")
        }
        ok = (
            "Not measured: it needs depth and a range sensor."
            if scores["delta1"] is None
            else "Measured."
        )
        return Health("accuracy", ok, self.warning(min_delta1), values=values)
