"""A bag as a stream of messages."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from lifelong_depth_ros.arrays import Message
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.inference.outputs import ENVIRONMENT, ENVIRONMENT_DEFINITION
from lifelong_depth_ros.sensors.messages import CAMERA_INFO, TF
from lifelong_depth_ros.sources.bag_files import Raw, Topic, bag_paths, open_files


@cache
def typestore(ros1: bool = False) -> Typestore:
    """Standard definitions only, so bags without definitions and with custom types both open."""
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_JAZZY)
    extra = (
        (TF, "geometry_msgs/TransformStamped[] transforms")
        if ros1
        else (ENVIRONMENT, ENVIRONMENT_DEFINITION)
    )
    store.register(get_types_from_msg(extra[1], extra[0]))
    return store


def make(type_name: str, /, **fields: Any) -> Message:
    return typestore().types[type_name](**fields)


class Bag:
    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self.path = path
        self._files = open_files(bag_paths(path), cleanup)
        self.is_ros1 = self._files[0].is_ros1
        self.start_ns = min((file.start_ns for file in self._files if file.topics), default=0)
        self.topics: dict[str, Topic] = {}
        for file in self._files:
            for name, topic in file.topics.items():
                earlier = self.topics[name].count if name in self.topics else 0
                if topic.count:
                    self.topics[name] = Topic(topic.type, earlier + topic.count)

    def raw(self, topics: Collection[str]) -> Iterator[Raw]:
        """Stops at the last message of `topics`, which for /tf_static is early."""
        left = sum(self.topics[name].count for name in topics)
        for file in self._files:
            for item in file.messages(topics) if left and file.topics.keys() & set(topics) else ():
                yield item
                left -= 1
                if not left:
                    return

    def decode(self, topic: str, data: bytes) -> Message:
        kind, store = self.topics[topic].type, typestore(self.is_ros1)
        kind = TF if kind == "tf/msg/tfMessage" else kind
        try:
            message: Message = (store.deserialize_ros1 if self.is_ros1 else store.deserialize_cdr)(
                data, kind
            )
        except (SerdeError, ValueError, AssertionError) as error:
            raise DepthError(
                f"A message on {topic} is malformed. Check what recorded it."
            ) from error
        if self.is_ros1 and kind == CAMERA_INFO:
            message.d, message.k, message.r, message.p = message.D, message.K, message.R, message.P
        return message

    def first(self, topic: str) -> Message:
        """The first message that can be decoded."""
        problem = DepthError(f"{self.path} is damaged before the first message on {topic}.")
        for _, _, data in self.raw([topic]):
            try:
                return self.decode(topic, data)
            except DepthError as error:
                problem = error
        raise problem
