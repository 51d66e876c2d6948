"""A robot's side of the two nodes: it publishes sensors, calls services and collects depth."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rclpy.executors import SingleThreadedExecutor

from lifelong_depth_ros.arrays import Message
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.inference import outputs
from lifelong_depth_ros.nodes.conversions import interface, own
from lifelong_depth_ros.nodes.inputs import qos
from lifelong_depth_ros.sensors.clouds import stamp_ns

KEPT = 8
ANSWER = ("depth/image", "depth/uncertainty", "depth/environment")


class Client:
    def __init__(self, node: Any) -> None:
        self.node = node
        self.status: Message = None
        self.received: dict[str, deque[Message]] = {}
        self._publishers: dict[str, Any] = {}
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(node)
        node.create_subscription(
            own("msg/LearnerStatus"), "learner_node/status", self._on_status, qos(1, latched=True)
        )
        for topic in ANSWER:
            self.listen(topic, outputs.TYPES[topic])

    def _on_status(self, message: Message) -> None:
        self.status = message

    def listen(self, topic: str, kind: str, kept: int = KEPT) -> deque[Message]:
        newest = self.received[topic] = deque[Message](maxlen=kept)
        self.node.create_subscription(
            interface(kind), topic, lambda message: newest.append(message), qos(kept)
        )
        return newest

    def publisher(self, topic: str, kind: Any, reliable: bool = True, latched: bool = False) -> Any:
        if topic not in self._publishers:
            latched = latched or topic.endswith("tf_static")
            profile = qos(100 if "tf" in topic else 10, reliable, latched)
            self._publishers[topic] = self.node.create_publisher(kind, topic, profile)
        return self._publishers[topic]

    def publish(self, topic: str, message: Message) -> None:
        self.publisher(topic, type(message)).publish(message)

    def spin_until(self, done: Callable[[], Any], timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not done():
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            self._executor.spin_once(timeout_sec=min(left_s, 0.05))
        return True

    def spin(self, duration_s: float) -> None:
        self.spin_until(lambda: False, duration_s)

    def wait(self, done: Callable[[], Any], what: str, timeout_s: float = 60.0) -> None:
        if not self.spin_until(done, timeout_s):
            raise DepthError(f"Waited {timeout_s:.0f} s in vain for {what}. See the nodes' logs.")

    def wait_for_listeners(self, topic: str, count: int) -> None:
        publisher = self._publishers[topic]
        self.wait(
            lambda: publisher.get_subscription_count() >= count,
            f"the nodes to subscribe to {topic}",
        )

    def call(self, service: str, kind: Any, **fields: Any) -> Message:
        caller = self.node.create_client(kind, service)
        try:
            self.wait(caller.service_is_ready, service)
            future = caller.call_async(kind.Request(**fields))
            self.wait(future.done, f"an answer from {service}")
            return future.result()
        finally:
            self.node.destroy_client(caller)

    def record(self, name: str) -> str:
        response = self.call("learner_node/record", own("srv/Record"), name=name)
        if not response.success:
            raise DepthError(response.message)
        return str(response.message)

    def start_learning(self, name: str, **fields: Any) -> str:
        """Returns the job's id."""
        response = self.call(
            "learner_node/learn_environment", own("srv/LearnEnvironment"), name=name, **fields
        )
        if not response.accepted:
            raise DepthError(response.message)
        return str(response.job_id)

    def result(self, job_id: str) -> Message:
        """None until the job has ended."""
        ended = self.status is not None and self.status.last_result.job_id == job_id
        return self.status.last_result if ended else None

    def answer(self, stamp: int) -> list[Message]:
        """The depth, uncertainty and environment with that stamp; empty until all have come."""
        found = [m for topic in ANSWER for m in list(self.received[topic]) if stamp_ns(m) == stamp]
        return found if len(found) == len(ANSWER) else []

    def ask(self, send: Callable[[int], None], timeout_s: float = 300.0) -> list[Message]:
        """Has `send` publish a frame under a new stamp until one is answered.

        The first frames may be lost to discovery, or wait for an engine to be built.
        """
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            stamp = time.time_ns()
            send(stamp)
            if self.spin_until(lambda: self.answer(stamp), 2.0):  # noqa: B023
                return self.answer(stamp)
        raise DepthError(f"The depth node did not answer within {timeout_s:.0f} s. See its log.")
