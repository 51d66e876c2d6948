"""The learner's watch over the depth that is being published."""

import time
from typing import Any

from lifelong_depth_ros.arrays import Message
from lifelong_depth_ros.evaluation.live import LiveAccuracy
from lifelong_depth_ros.inference.gate import calibration_changed, subject, upright_shares
from lifelong_depth_ros.inference.outputs import ENVIRONMENT
from lifelong_depth_ros.metrics import caveat, format_score
from lifelong_depth_ros.nodes.conversions import VERDICT, VERDICT_TOPIC, interface, verdict_message
from lifelong_depth_ros.nodes.inputs import Input, qos
from lifelong_depth_ros.nodes.managed import Health
from lifelong_depth_ros.nodes.parameters import Parameters
from lifelong_depth_ros.sensors.messages import IMAGE
from lifelong_depth_ros.settings import ObstacleSettings
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.records import Record

SHOWN = ("delta1", "scale", "within_1_sigma", "missed", "phantom")
WELL_KNOWN = 0.5  # familiarity


class Monitor:
    def __init__(self, node: Any, store: Store, settings: Parameters) -> None:
        self.accuracy = LiveAccuracy(ObstacleSettings.pick(settings.values()))
        self.environment = self.known_as = (
            ""  # the head in use; the same if it knows the scene well
        )
        self.record: Record | None = None  # of the head in use
        self._store, self._settings, self._version = store, settings, -1
        self._scored_head = ("", 0)  # the last one that answered
        self._verdicts = node.create_publisher(interface(VERDICT), VERDICT_TOPIC, qos(1))
        self._first_camera: tuple[float, ...] = ()
        self._inputs = [
            Input(node, "depth/ungated", [IMAGE], self.accuracy.ungated.append, 1),
            Input(node, "depth/environment", [ENVIRONMENT], self._on_environment, 1),
        ]

    def poll(self, wanted: bool) -> None:
        for item in self._inputs:
            item.poll(wanted)

    def update(self) -> None:
        self.accuracy.update(time.monotonic())
        if camera := self.accuracy.camera:
            self._first_camera = self._first_camera or upright_shares(camera)
            about, limit = subject(*self._scored_head, camera), self._settings["warn_below_delta1"]
            self._verdicts.publish(verdict_message(self.accuracy.verdict(about, limit)))

    def _on_environment(self, message: Message) -> None:
        # The starter knows any room a little, which says nothing about the place.
        self.known_as = message.name if message.version and message.familiarity > WELL_KNOWN else ""
        if (message.name, message.version) == (self.environment, self._version):
            return
        self.environment, self._version = message.name, message.version
        if message.name and (message.name, message.version) != self._scored_head:
            self._scored_head = message.name, message.version
            self.accuracy.restart()
        self.record = self._store.environments().get(message.name)

    def warning(self, min_delta1: float) -> str:
        camera, record = self.accuracy.camera, self.record
        before = record.camera if record and record.has_samples else self._first_camera
        if camera and calibration_changed(camera, before):
            return (
                "The camera's calibration has changed. Learn this place again for the best depth."
            )
        return self.accuracy.warning(min_delta1)

    def health(self, min_delta1: float) -> Health:
        scores = self.accuracy.scores()
        values = {name: format_score(scores[name]) for name in SHOWN}
        ok = (
            "Not measured: it needs depth and a range sensor."
            if scores["delta1"] is None
            else caveat(scores) or "Measured."
        )
        return Health("accuracy", ok, self.warning(min_delta1), values=values)
