"""A ROS 1 bag read from front to back, for one whose recorder never wrote the index."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rosbags.rosbag1.reader import Header, RecordType, decompressors, read_bytes, read_uint32
from rosbags.typesys.msg import normalize_msgtype

from lifelong_depth_ros.sensors.limits import check_file_size

MAGIC = b"#ROSBAG V2.0\n"


def recorded_messages(path: Path) -> Iterator[tuple[str, str, int, bytes]]:
    """Topic, type, time of arrival and serialised message. Raises at a torn record."""
    connections: dict[int, tuple[str, str]] = {}

    def walk(stream: BinaryIO, end: int) -> Iterator[tuple[str, str, int, bytes]]:
        while stream.tell() < end:
            header = Header.read(stream)
            kind = header.get_uint8("op")
            if kind == RecordType.CONNECTION:
                message_type = normalize_msgtype(Header.read(stream).get_string("type"))
                connections[header.get_uint32("conn")] = header.get_string("topic"), message_type
                continue
            size = read_uint32(stream)
            check_file_size(path, size)
            if kind == RecordType.MSGDATA:
                topic, message_type = connections[header.get_uint32("conn")]
                yield topic, message_type, header.get_time("time"), read_bytes(stream, size)
            elif kind != RecordType.CHUNK:
                read_bytes(stream, size)
            # A plain chunk's records simply follow, which also serves one that was never closed.
            elif (compression := header.get_string("compression")) != "none":
                chunk = decompressors[compression](read_bytes(stream, size))
                yield from walk(io.BytesIO(chunk), len(chunk))

    with path.open("rb") as file:
        file.seek(len(MAGIC))
        yield from walk(file, path.stat().st_size)
