"""Groups a directory's files into episodes, and names the sensors of each."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import modalbridge as mb

from . import get_file_kind
from .timestamps import split_image_name

# A name such as episode_3, run12 or 2026-01-31_12-00-00. The remainder of a file's names a sensor.
_EPISODE_NAME = re.compile(
    r"((?:(?:ep|episode|run|demo|trial|traj|trajectory|rollout|seq|sequence|take|session|rec"
    r"|recording|log)[\W_]?)?\d+(?:[\W_T]\d+)*)(?:[\W_]+(.*))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    """The sensor `name`: one file of `kind`, or a sequence of image files."""

    name: str
    kind: str
    files: list[Path]


@dataclass
class Layout:
    """The sources of each episode by its location, and the `skipped` files."""

    episodes: dict[Path, list[Source]] = field(default_factory=dict)
    skipped: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class _Directory:
    """The `sources` directly in `path`, and its non-empty `children`."""

    path: Path
    sources: list[Source]
    children: list[_Directory]

    def list_sources(self) -> list[Source]:
        """Return the sources of the whole tree, named by their paths within it."""
        nested = [
            Source(f"{child.path.name}/{x.name}".removesuffix("/images"), x.kind, x.files)
            for child in self.children
            for x in child.list_sources()
        ]
        return self.sources + nested

    def has_episode_directories(self) -> bool:
        """Return whether the children are episodes or groups of them, rather than sensors."""
        names = Counter(
            (x.name.casefold(), x.kind)
            for child in self.children
            for x in child.list_sources()
            if x.name != "images"  # As in rgb/ and depth/.
        )
        is_wrapper = len(self.children) == 1 and not self.sources and bool(names)
        return (
            is_wrapper
            or any(count > 1 for count in names.values())
            or any(_EPISODE_NAME.fullmatch(child.path.name) for child in self.children)
            or any(x.has_episode_directories() or x.has_episode_files() for x in self.children)
        )

    def has_episode_files(self) -> bool:
        """Return whether the names of the files start with those of several episodes."""
        matches = [_EPISODE_NAME.fullmatch(x.name) for x in self.sources if x.kind != "images"]
        return len({match[1] for match in matches if match}) > 1


def find_episodes(root: Path, mode: str | None) -> Layout:
    """Return the episodes of the file or directory `root`. `mode` is `reader.episodes`."""
    layout = Layout()

    def add_episodes(directory: _Directory, mode: str | None) -> None:
        if mode == "subdirectories" or (mode is None and directory.has_episode_directories()):
            layout.skipped += [source.files[0] for source in directory.sources]
            for child in directory.children:
                add_episodes(child, "one" if mode else None)
        elif mode == "files" or (mode is None and directory.has_episode_files()):
            for source in directory.list_sources():
                match = _EPISODE_NAME.fullmatch(source.name)
                if match or mode:
                    episode, name = match.groups() if match else (source.name, None)
                    sources = layout.episodes.setdefault(directory.path / episode, [])
                    sources.append(Source(name or source.kind, source.kind, source.files))
                else:
                    layout.skipped.append(source.files[0])
        elif sources := directory.list_sources():
            layout.episodes[directory.path] = sources

    if root.is_dir():
        add_episodes(_scan_directory(root, layout, set()), mode)
    elif (kind := get_file_kind(root)) in (None, "images"):
        raise mb.InputError(f"{root} is not a table, a video or WAV audio. Pass a directory.")
    else:
        layout.episodes[root] = [Source(root.stem, str(kind), [root])]
    return layout


def _scan_directory(path: Path, layout: Layout, visited: set[Path]) -> _Directory:
    sources, children, images = list[Source](), list[_Directory](), defaultdict(list)
    is_new = path.resolve() not in visited  # Symbolic links can form a cycle.
    visited.add(path.resolve())
    for entry in mb.list_entries(path) if is_new else []:
        if (kind := get_file_kind(entry)) == "images":
            images[split_image_name(entry.stem)[0]].append(entry)
        elif kind:
            sources.append(Source(entry.stem, kind, [entry]))
        elif entry.is_dir():
            child = _scan_directory(entry, layout, visited)
            children += [child] if child.sources or child.children else []
    sequences = {prefix: files for prefix, files in images.items() if len(files) > 1}
    layout.skipped += [files[0] for files in images.values() if len(files) == 1]
    for prefix, files in sequences.items():
        sources.append(Source((len(sequences) > 1 and prefix) or "images", "images", files))
    return _Directory(path, sources, children)
