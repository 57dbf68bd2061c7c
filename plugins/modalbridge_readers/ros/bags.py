"""Groups the storage files under a path into bags."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

import modalbridge as mb

from . import BAG_SUFFIXES, METADATA_FILE, is_bag_directory
from .message_types import MessageType
from .storage import StorageFile, TopicIndex, check_message_counts, index_topics

# The limit in nanoseconds on the interval between two files of a split bag.
MAX_SPLIT_INTERVAL = 5 * 10**8


@dataclass(frozen=True)
class Bag:
    """One recording at `path`, in consecutive `files`."""

    path: Path
    files: tuple[StorageFile, ...]

    @cached_property
    def topics(self) -> dict[str, TopicIndex]:
        """The index of each non-empty topic, over all files."""
        indexes, topics = [index_topics(file) for file in self.files], {}
        for topic in sorted({topic for index in indexes for topic in index}):
            parts = [index[topic] for index in indexes if topic in index]
            topics[topic] = TopicIndex(
                frozenset().union(*(x.types for x in parts)),
                np.concatenate([x.times for x in parts]),
                np.concatenate([x.stamps for x in parts]),
            )
        return topics

    def iter_messages(self, topic: str) -> Iterator[tuple[MessageType, bytes]]:
        """Yield the serialized messages of `topic`, in the order of its index."""
        for file in self.files:
            yield from file.iter_messages(topic)


def find_bags(root: Path) -> list[Bag]:
    """Return the bag `root`, or the bags under the directory `root` in natural order."""
    if not root.is_dir():
        return [Bag(root, (StorageFile(root),))]
    bags, visited = list[Bag](), set[Path]()

    def search_directory(directory: Path) -> None:
        if (resolved := directory.resolve()) in visited:  # Reached again by a symbolic link.
            return
        visited.add(resolved)
        if is_bag_directory(directory):
            bags.append(_open_bag_directory(directory))
            return
        for path in mb.list_entries(directory):
            if path.is_dir():
                search_directory(path)
            elif path.suffix in BAG_SUFFIXES:
                file = StorageFile(path)
                if bags and _is_continuation(bags[-1].files[-1], file):
                    bags[-1] = replace(bags[-1], files=(*bags[-1].files, file))
                else:
                    bags.append(Bag(path, (file,)))

    search_directory(root)
    return bags


def _open_bag_directory(directory: Path) -> Bag:
    """Open each file by itself: rosbags drops the topics whose QoS differs from the metadata's."""
    path = directory / METADATA_FILE
    with mb.wrap_read_errors(path, errors=(YAMLError,)):
        metadata = YAML(typ="safe").load(path)["rosbag2_bagfile_information"]
        compression = str(metadata.get("compression_mode")).casefold()
        paths = [directory / PurePath(name).name for name in metadata["relative_file_paths"]]
        declared, total = Counter[str](), int(metadata["message_count"])
        for entry in metadata["topics_with_message_count"]:
            declared[entry["topic_metadata"]["name"]] += entry["message_count"]
    if missing := [file.name for file in paths if not file.is_file()]:
        raise mb.InputError(f"{path} lists {missing[0]}, which is missing. Copy the bag again.")
    bag = Bag(directory, tuple(StorageFile(file, compression) for file in paths))
    check_message_counts(path, {k: len(x.times) for k, x in bag.topics.items()}, declared, total)
    return bag


def _is_continuation(previous: StorageFile, file: StorageFile) -> bool:
    """Return whether a recorder split one bag into `previous` and `file`, as NAME_0 and NAME_1.

    Separate episodes have such names too, so `file` must also start where `previous` ends.
    """
    numbers = [re.fullmatch(r".*_(\d+)", x.path.stem) for x in (previous, file)]
    if not (numbers[0] and numbers[1] and int(numbers[0][1]) + 1 == int(numbers[1][1])):
        return False
    # ROS 1 also puts the start time of each file in its name.
    if len({(x.path.parent, re.sub(r"\d", "", x.path.name)) for x in (previous, file)}) > 1:
        return False
    ends = [int(topic.times[-1]) for topic in index_topics(previous).values()]
    starts = [int(topic.times[0]) for topic in index_topics(file).values()]
    return bool(ends and starts) and 0 <= min(starts) - max(ends) < MAX_SPLIT_INTERVAL
