"""The files of a bag, each read in the order of recording, as far as it is intact."""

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

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.limits import MAX_FILE_BYTES

PATTERN = re.compile(r".*\.((mcap|db3)(\.zstd)?|bag)")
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
        self._warned = False

    def _read(self, topics: Collection[str]) -> Iterator[Raw]:
        raise NotImplementedError

    def messages(self, topics: Collection[str]) -> Iterator[Raw]:
        try:
            for topic, arrival, data in self._read(topics):
                if data[:4] == ZSTD_MAGIC and not self.is_ros1:  # rosbag2's message compression
                    data = zstandard.decompress(data, MAX_FILE_BYTES)
                yield topic, arrival, data
        except Exception as error:  # each library has its own ways to meet a torn record
            self._warn_cut_off(error)

    def _warn_cut_off(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            text = "%s is cut off or damaged (%s); using what comes before."
            logging.getLogger(__name__).warning(text, self.path.name, type(error).__name__)


class McapFile(BagFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._types: dict[str, str] = {}
        counts: Counter[str] = Counter()
        with path.open("rb") as file:
            reader, summary = SeekingReader(file), None
            with suppress(Exception):  # a recorder that lost power wrote no summary
                summary = reader.get_summary()
        if summary and summary.statistics and summary.channels and summary.schemas:
            self.start_ns = summary.statistics.message_start_time
            for number, channel in summary.channels.items():
                counts[channel.topic] += summary.statistics.channel_message_counts.get(number, 0)
                schema = summary.schemas.get(channel.schema_id)
                self._types[channel.topic] = schema.name if schema else ""
        else:
            for topic, arrival, _ in self.messages(()):
                counts[topic] += 1
                self.start_ns = self.start_ns or arrival
        self.topics = {topic: Topic(self._types[topic], count) for topic, count in counts.items()}

    def _read(self, topics: Collection[str]) -> Iterator[Raw]:
        schemas: dict[int, str] = {}
        channels: dict[int, str] = {}
        with self.path.open("rb") as file:
            for record in StreamReader(file, record_size_limit=MAX_FILE_BYTES).records:
                if isinstance(record, Message):
                    if not topics or channels[record.channel_id] in topics:
                        yield channels[record.channel_id], record.log_time, record.data
                elif isinstance(record, Schema):
                    schemas[record.id] = record.name
                elif isinstance(record, Channel):
                    channels[record.id] = record.topic
                    self._types[record.topic] = schemas.get(record.schema_id, "")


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
                    self.start_ns = self.start_ns or arrival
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

    def _read(self, topics: Collection[str]) -> Iterator[Raw]:
        wanted = [number for number, name in self._names.items() if name in topics]
        marks = ", ".join("?" * len(wanted))
        query = "SELECT topic_id, timestamp, data FROM messages NOT INDEXED "
        query += f"WHERE topic_id IN ({marks})"
        with closing(self._connect()) as database:
            for number, arrival, data in database.execute(query, wanted):
                yield self._names[number], arrival, data


class Ros1File(BagFile):
    is_ros1 = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with Ros1Reader(path) as reader:
            self.start_ns = reader.start_time
            self.topics = {
                name: Topic(info.msgtype or "", info.msgcount)
                for name, info in reader.topics.items()
            }

    def _read(self, topics: Collection[str]) -> Iterator[Raw]:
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
            files.append(
                {".mcap": McapFile, ".db3": SqliteFile, ".bag": Ros1File}[plain.suffix](plain)
            )
        except PermissionError:
            raise
        except Exception as error:  # power loss can leave the last part empty
            remedy = "`rosbag reindex`" if path.suffix == ".bag" else "copying it again"
            problem = f"{path} is not a readable bag ({error}). Try {remedy}."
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
