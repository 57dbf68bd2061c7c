"""The messages of one storage file: a ROS 1 bag, an SQLite database or an MCAP file."""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory
from typing import Any

import apsw
import numpy as np
from numpy.typing import NDArray
from rosbags import rosbag1, rosbag2
from rosbags.serde import SerdeError

import modalbridge as mb

from .message_types import MessageType

_MIN_SQLITE_PAGE_BYTES = 512
# rosbags also validates some records with assertions.
_ERRORS = (
    *(rosbag1.ReaderError, rosbag2.ReaderError, SerdeError, apsw.Error),
    *(zstd.ZstdError, struct.error, AssertionError),
)


@dataclass(frozen=True)
class TopicIndex:
    """A topic's message types, and each message's recording time and stamp in nanoseconds.

    The stamp is 0 if the message has no header.
    """

    types: frozenset[MessageType]
    times: NDArray[np.int64]
    stamps: NDArray[np.int64]


@dataclass(frozen=True)
class StorageFile:
    """The file `path`. `compression` is a ROS 2 bag's zstd mode: "file", "message" or neither."""

    path: Path
    compression: str = ""
    # Part of the hash, so that the cached index of a modified file is not reused.
    version: tuple[int, int] = field(init=False)

    def __post_init__(self) -> None:
        with mb.wrap_read_errors(self.path):
            status = self.path.stat()
        object.__setattr__(self, "version", (status.st_size, status.st_ctime_ns))

    def iter_messages(self, topic: str) -> Iterator[tuple[MessageType, bytes]]:
        """Yield the serialized messages of `topic`, in order of recording time."""
        with self.open_reader() as reader:
            types = self.get_message_types(reader)
            if connections := [x for x in reader.connections if x.topic == topic]:
                for connection, _, data in reader.messages(connections):
                    yield types[connection.id], self.decompress_message(data)

    @contextmanager
    def open_reader(self) -> Iterator[Any]:
        """Yield the file's `rosbags` reader. Its errors become an `InputError` naming the file."""
        with mb.wrap_read_errors(self.path, errors=_ERRORS), ExitStack() as stack:
            path = self.path
            if self.compression == "file":
                path = Path(stack.enter_context(TemporaryDirectory()), path.stem)
                with zstd.open(self.path) as source, path.open("wb") as target:
                    copyfileobj(source, target)
            # SQLite would fill the rest of a truncated page with zeros.
            if path.suffix == ".db3" and path.stat().st_size % _MIN_SQLITE_PAGE_BYTES:
                raise ValueError("it ends within a database page")
            reader = rosbag1.Reader if path.suffix == ".bag" else rosbag2.Reader
            yield stack.enter_context(reader(path))

    def get_message_types(self, reader: Any) -> dict[int, MessageType]:
        """Return the message type of each connection of `reader`, by connection ID."""
        is_ros1 = self.path.suffix == ".bag"
        return {x.id: MessageType(x.msgtype, x.msgdef, is_ros1) for x in reader.connections}

    def decompress_message(self, data: bytes) -> bytes:
        """Return the serialized message in the stored `data`."""
        return zstd.decompress(data) if self.compression == "message" else data


@lru_cache(maxsize=1024)  # One run lists its recordings several times.
def index_topics(file: StorageFile) -> dict[str, TopicIndex]:
    """Read every message of `file` without deserializing it, and index the non-empty topics."""
    times, stamps, types = defaultdict(list), defaultdict(list), defaultdict(set)
    with file.open_reader() as reader:
        by_connection, declared = file.get_message_types(reader), Counter[str]()
        stamp_parsers = {key: x.create_stamp_parser() for key, x in by_connection.items()}
        for connection, time, data in reader.messages() if reader.connections else ():
            times[connection.topic].append(time)
            stamp = stamp_parsers[connection.id](file.decompress_message(data))
            stamps[connection.topic].append(stamp)
        for connection in reader.connections:
            declared[connection.topic] += connection.msgcount
            if connection.msgcount:
                types[connection.topic].add(by_connection[connection.id])
        counts = {topic: len(values) for topic, values in times.items()}
        check_message_counts(file.path, counts, declared, reader.message_count)
    return {
        topic: TopicIndex(frozenset(types[topic]), np.array(times[topic]), np.array(stamps[topic]))
        for topic in sorted(times)
    }


def check_message_counts(
    path: Path, counts: dict[str, int], declared: dict[str, int], declared_total: int
) -> None:
    """Raise `InputError` if `counts`, by topic, falls short of what the bag `path` declares."""
    totals = [(counts.get(topic, 0), count, f" on {topic}") for topic, count in declared.items()]
    for actual, expected, scope in [*totals, (sum(counts.values()), declared_total, "")]:
        if actual < expected:
            raise mb.InputError(
                f"{path} declares {expected:,} messages{scope}, but yields {actual:,}. Copy the "
                "bag again, or rebuild its index with `ros2 bag reindex` or `rosbag reindex`."
            )
