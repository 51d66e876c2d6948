"""Writing a ROS 2 bag."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rosbags.rosbag2 import StoragePlugin, Writer

from lifelong_depth_ros.arrays import Message
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sources.bags import typestore

# The newest metadata that Humble can read.
METADATA_VERSION: Any = 8


class BagWriter:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._connections: dict[str, Any] = {}

    def write(self, topic: str, arrival_ns: int, message: Message) -> None:
        kind = message.__msgtype__
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(
                topic, kind, typestore=typestore()
            )
        self._writer.write(
            self._connections[topic], arrival_ns, typestore().serialize_cdr(message, kind)
        )


@contextmanager
def writing_bag(path: Path, storage: str = "mcap") -> Iterator[BagWriter]:
    """An interrupted bag is closed properly, with what was written so far."""
    if path.exists():
        raise DepthError(f"{path} exists already. Choose another --output, or delete it.")
    writer = Writer(path, version=METADATA_VERSION, storage_plugin=StoragePlugin[storage.upper()])
    writer.open()
    try:
        yield BagWriter(writer)
    finally:
        writer.close()
