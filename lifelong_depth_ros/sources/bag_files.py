"""The files of a bag, each read in the order that a player uses, as far as it is intact."""

import logging
import re
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import zstandard
from mcap.reader import SeekingReader
from mcap.records import Channel, Message, Schema
from mcap.stream_reader import StreamReader
from rosbags.rosbag1 import Reader as Ros1Reader
from rosbags.rosbag1 import ReaderError
from rosbags.typesys.msg import normalize_msgtype

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.limits import MAX_FILE_BYTES
from lifelong_depth_ros.sources import ros1_records

PATTERN = re.compile(r".*\.((mcap|db3)(\.zstd)?|bag(\.active)?)")
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
Raw = tuple[str, int, bytes]  # topic, time of arrival in nanoseconds, serialised message


@dataclass(frozen=True)
class Topic:
    type: str
    count: int


class BagFile:
    is_ros1 = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.topics: dict[str, Topic] = {}
        self.start_ns = 0
        # Scripts often write one topic after another; only an index gives the order of time.
        self._indexed = False
        self._types: dict[str, str] = {}
        self._warned = False

    def _by_time(self, topics: Collection[str]) -> Iterator[Raw]:
        raise NotImplementedError

    def _as_written(self, topics: Collection[str]) -> Iterator[Raw]:
        raise NotImplementedError

    def messages(self, topics: Collection[str]) -> Iterator[Raw]:
        read = self._by_time if self._indexed else self._as_written
        try:
            for topic, arrival, data in read(topics):
                if data[:4] == ZSTD_MAGIC and not self.is_ros1:  # rosbag2's message compression
                    data = zstandard.decompress(data, MAX_FILE_BYTES)
                yield topic, arrival, data
        except Exception as error:  # each library has its own ways to meet a torn record
            self._warn_cut_off(error)

    def _count_without_index(self) -> None:
        counts: Counter[str] = Counter()
        for topic, arrival, _ in self.messages(()):
            counts[topic] += 1
            self.start_ns = self.start_ns or arrival
        self.topics = {topic: Topic(self._types[topic], count) for topic, count in counts.items()}

    def _warn_cut_off(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            text = "%s is cut off or damaged (%s); using what comes before."
            logging.getLogger(__name__).warning(text, self.path.name, type(error).__name__)


class McapFile(BagFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as file:
            reader, summary = SeekingReader(file), None
            with suppress(Exception):  # a recorder that lost power wrote no summary
                summary = reader.get_summary()
        if not (summary and summary.statistics and summary.channels and summary.schemas):
            self._count_without_index()
            return
        self._indexed = bool(summary.chunk_indexes)
        self.start_ns = summary.statistics.message_start_time
        counts: Counter[str] = Counter()
        for number, channel in summary.channels.items():
            counts[channel.topic] += summary.statistics.channel_message_counts.get(number, 0)
            self._note_type(channel, summary.schemas.get(channel.schema_id))
        self.topics = {topic: Topic(self._types[topic], count) for topic, count in counts.items()}

    def _note_type(self, channel: Channel, schema: Schema | None) -> None:
        name = schema.name if schema else ""
        if channel.message_encoding == "ros1":  # as `mcap convert` writes a ROS 1 bag
            self.is_ros1, name = True, normalize_msgtype(name)
        elif channel.message_encoding != "cdr":
            name += f" as {channel.message_encoding}, which ROS does not send"
        self._types[channel.topic] = name

    def _by_time(self, topics: Collection[str]) -> Iterator[Raw]:
        with self.path.open("rb") as file:
            reader = SeekingReader(file, record_size_limit=MAX_FILE_BYTES)
            for _, channel, message in reader.iter_messages(topics):
                yield channel.topic, message.log_time, message.data

    def _as_written(self, topics: Collection[str]) -> Iterator[Raw]:
        schemas: dict[int, Schema] = {}
        channels: dict[int, str] = {}
        with self.path.open("rb") as file:
            for record in StreamReader(file, record_size_limit=MAX_FILE_BYTES).records:
                if isinstance(record, Message):
                    if not topics or channels[record.channel_id] in topics:
                        yield channels[record.channel_id], record.log_time, record.data
                elif isinstance(record, Schema):
                    schemas[record.id] = record
                elif isinstance(record, Channel):
                    channels[record.id] = record.topic
                    self._note_type(record, schemas.get(record.schema_id))


class SqliteFile(BagFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        counts: Counter[int] = Counter()
        with closing(self._connect()) as database:
            rows = database.execute("SELECT id, name, type FROM topics").fetchall()
            try:
                query = "SELECT topic_id, timestamp FROM messages NOT INDEXED"
                for number, arrival in database.execute(query):
                    counts[number] += 1
                    self.start_ns = min(self.start_ns or arrival, arrival)
                # A file that was cut off after its last message may still have lost index pages.
                database.execute("SELECT count(*) FROM messages WHERE timestamp >= 0").fetchone()
                self._indexed = True
            except sqlite3.DatabaseError as error:
                self._warn_cut_off(error)
        self._names = {number: name for number, name, _ in rows}
        self.topics = {name: Topic(kind, counts[number]) for number, name, kind in rows}

    def _connect(self) -> sqlite3.Connection:
        # Immutable works in read-only folders, but would miss a write-ahead log's messages.
        mode = "mode=ro" if Path(f"{self.path}-wal").exists() else "immutable=1"
        database = sqlite3.connect(
            f"{self.path.absolute().as_uri()}?{mode}", uri=True, check_same_thread=False
        )
        database.execute("PRAGMA writable_schema = ON")  # lets SQLite read a file that is cut off
        return database

    def _by_time(self, topics: Collection[str]) -> Iterator[Raw]:
        return self._select(topics, "", "ORDER BY timestamp, id")

    def _as_written(self, topics: Collection[str]) -> Iterator[Raw]:
        return self._select(topics, "NOT INDEXED", "")

    def _select(self, topics: Collection[str], index: str, order: str) -> Iterator[Raw]:
        wanted = [number for number, name in self._names.items() if name in topics]
        marks = ", ".join("?" * len(wanted))
        query = f"SELECT topic_id, timestamp, data FROM messages {index} "
        query += f"WHERE topic_id IN ({marks}) {order}"
        with closing(self._connect()) as database:
            for number, arrival, data in database.execute(query, wanted):
                yield self._names[number], arrival, data


class Ros1File(BagFile):
    is_ros1 = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            with Ros1Reader(path) as reader:
                self._indexed, self.start_ns = True, reader.start_time
                self.topics = {
                    name: Topic(info.msgtype or "", info.msgcount)
                    for name, info in reader.topics.items()
                }
        except ReaderError as error:
            with path.open("rb") as file:
                if file.readline(64) != ros1_records.MAGIC:
                    raise
            self._warn_cut_off(error)
            self._count_without_index()

    def _as_written(self, topics: Collection[str]) -> Iterator[Raw]:
        for topic, kind, arrival, data in ros1_records.recorded_messages(self.path):
            self._types[topic] = kind
            if not topics or topic in topics:
                yield topic, arrival, data

    def _by_time(self, topics: Collection[str]) -> Iterator[Raw]:
        with Ros1Reader(self.path) as reader:
            wanted = [connection for connection in reader.connections if connection.topic in topics]
            for connection, arrival, data in reader.messages(wanted) if wanted else ():
                yield connection.topic, arrival, data


def natural_order(path: Path) -> list[int | str]:
    """Sorts part_10 after part_9."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def bag_paths(path: Path) -> list[Path]:
    """The files themselves say all that is needed, so metadata.yaml may be missing."""
    folder = path.parent if path.name == "metadata.yaml" else path
    found = [
        p for p in (folder.iterdir() if folder.is_dir() else [path]) if PATTERN.fullmatch(p.name)
    ]
    # rosbag2 leaves an unpacked copy beside a compressed file that it has played.
    unique = [p for p in found if not (p.suffix == ".zstd" and p.with_suffix("") in found)]
    return sorted((p for p in unique if not p.name.startswith("._")), key=natural_order)


def open_files(paths: list[Path], cleanup: ExitStack) -> list[BagFile]:
    files, problem = [], ""
    for path in paths:
        try:
            plain = _unpacked(path, cleanup) if path.suffix == ".zstd" else path
            files.append({".mcap": McapFile, ".db3": SqliteFile}.get(plain.suffix, Ros1File)(plain))
        except PermissionError:
            raise
        except Exception as error:  # power loss can leave the last part empty
            problem = f"{path} is not a readable bag ({error}). Try copying it again."
            if len(paths) > 1:
                logging.getLogger(__name__).warning("%s It is left out.", problem)
    if not files:
        raise DepthError(problem)
    return files


def _unpacked(path: Path, cleanup: ExitStack) -> Path:
    plain = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / path.stem
    with zstandard.open(path, "rb") as packed, plain.open("wb") as target:
        shutil.copyfileobj(packed, target)
    return plain
