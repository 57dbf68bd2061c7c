"""Detects the formats under `data.path`, and lists their recordings."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...config.models import ReaderConfig
from ...config.registry import ConfiguredPlugin, Registry
from ...utils.errors import InputError
from .reader import DatasetReader, Recording, list_entries, wrap_read_errors

type Readers = Sequence[ConfiguredPlugin[ReaderConfig]]
type Source = tuple[ConfiguredPlugin[ReaderConfig], Path]


@dataclass
class Discovery:
    """The `recordings` under a path, the `readers` that list them, and the `skipped` paths."""

    recordings: list[Recording] = field(default_factory=list)
    readers: list[ConfiguredPlugin[ReaderConfig]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def find_recordings(
    path: Path, sensors: Collection[str] = (), readers: Readers | None = None
) -> Discovery:
    """List the recordings under `path`, or raise `InputError` if there are none.

    Args:
        path: A data set, or a directory that is searched for them.
        sensors: The streams that will be read. If empty, all are listed.
        readers: The candidates. By default, the installed readers. A single one also receives a
            path that it does not detect.
    """
    readers = Registry.installed().configure_readers() if readers is None else readers
    formats = ", ".join(reader.plugin.name for reader in readers)
    hint = f"Set data.path to a data set, or a directory of them, in a format among: {formats}."
    with wrap_read_errors(path):
        if not path.exists():
            raise InputError(f"{path} does not exist. {hint}")
        groups = _group_sources(path, readers)
    # A stray file of a higher priority, such as calibration.npz, must not hide the data set.
    attempts = []
    for sources in groups:
        attempts.append(found := _list_recordings(path, sources, sensors))
        if _has_sensor(found.recordings, sensors):
            found.skipped += [
                source.relative_to(path).as_posix()
                for group in groups
                for _, source in group
                if group is not sources and source != path
            ]
            return found
    found = attempts[0] if attempts else Discovery()
    if not found.recordings:
        contents = f"logs of {sorted(sensors)}" if found.skipped else "logs"
        skipped = f" It has {', '.join(found.skipped[:10])}." if found.skipped else ""
        raise InputError(f"{path} contains no {contents}.{skipped} {hint}")
    return found


def detect_reader(path: Path, readers: Readers) -> ConfiguredPlugin[ReaderConfig]:
    """Return the reader of the first data set under `path`, without opening it."""
    with wrap_read_errors(path):
        for sources in _group_sources(path, readers):
            return sources[0][0]
    raise InputError(f"No reader detects a data set at {path}. Check it, or set reader.type.")


def _has_sensor(recordings: Sequence[Recording], sensors: Collection[str]) -> bool:
    """Return whether any of `recordings` has one of `sensors`, or any stream if that is empty."""
    return any(name in x.streams for x in recordings for name in sensors or x.streams)


def _list_recordings(root: Path, sources: Sequence[Source], sensors: Collection[str]) -> Discovery:
    found = Discovery()
    for plugin, source in sources:
        with wrap_read_errors(source):
            reader: DatasetReader = plugin.build(source)
            recordings = reader.list_recordings(sensors)
        relative = source.relative_to(root)
        found.skipped += [(relative / name).as_posix() for name in reader.skipped]
        if _has_sensor(recordings, sensors) or len(sources) == 1:
            found.recordings += recordings
            found.readers += [] if plugin in found.readers else [plugin]
        elif recordings:
            found.skipped.append(relative.as_posix())
    return found


def _group_sources(root: Path, readers: Readers) -> list[list[Source]]:
    """Return the data sets under `root` and their readers, grouped by descending priority."""
    groups: dict[int, list[Source]] = {}
    for reader, path in _search_path(root, readers, set()):
        group = groups.setdefault(reader.config.priority, [])
        if not (reader.config.groups_files and (reader, root) in group):
            group.append((reader, root if reader.config.groups_files else path))
    if not groups and len(readers) == 1:
        return [[(readers[0], root)]]
    return [groups[priority] for priority in sorted(groups, reverse=True)]


def _search_path(path: Path, readers: Readers, visited: set[Path]) -> Iterator[Source]:
    """Yield `path` with the reader that detects it, or else search its entries."""
    if (resolved := path.resolve()) in visited:  # A link, such as `latest`, leads to it again.
        return
    visited.add(resolved)
    if matches := [reader for reader in readers if reader.config.detect_format(path)]:
        priority = max(reader.config.priority for reader in matches)
        best, *others = [reader for reader in matches if reader.config.priority == priority]
        if others:
            names = " and ".join(repr(reader.plugin.name) for reader in [best, *others])
            raise InputError(f"{path} matches the readers {names}. Set reader.type to one.")
        yield best, path
    elif path.is_dir():
        for entry in list_entries(path):
            yield from _search_path(entry, readers, visited)
