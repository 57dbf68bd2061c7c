"""The inputs that a stage is found to read as it runs, which its cache key cannot cover."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config.plugin_sources import Sources, find_plugin_sources, find_sources, hash_library
from ..config.registry import ConfiguredPlugin
from ..utils.file_versions import (
    MISSING,
    get_file_version,
    is_installed_path,
    list_referenced_files,
)
from ..utils.read_tracking import (
    Access,
    AccessLog,
    activate_log,
    list_past_accesses,
)


@dataclass(frozen=True)
class Dependencies:
    """What one stage read.

    Attributes:
        files: Each path, and its version when it was read. A path can have several versions.
        libraries: The hash of each library that was imported by name.
        locations: The working directory and each module's directory, which paths derive from.
    """

    files: list[tuple[str, str]] = field(default_factory=list)
    libraries: dict[str, str] = field(default_factory=dict)
    locations: dict[str, str] = field(default_factory=dict)


@dataclass
class DependencyTracker:
    """Records and checks the `Dependencies` of the stages that run the code of `plugins`."""

    plugins: Sequence[ConfiguredPlugin[Any]] = ()

    @contextmanager
    def record_accesses(self, log_path: Path) -> Iterator[None]:
        """Append to `log_path` what the plugins read inside the context, or have read before."""
        log = AccessLog(log_path, self._source_versions.keys())
        named_files = [x for plugin in self._components for x in _iter_files(plugin.to_table())]
        for path in named_files:
            for file in (path, *list_referenced_files(path)):
                log.append(Access("argument", file, get_file_version(file)))
        # The process may be killed, so log past reads now, except those that will be repeated.
        for access in list_past_accesses(self._source_versions):
            if not access.version or access.version == get_file_version(access.name):
                log.append(access)
        try:
            with activate_log(log):
                yield
        finally:
            for access in list_past_accesses(self._source_versions):
                log.append(access)

    def read_log(self, log_path: Path, cache_root: Path) -> Dependencies:
        """Summarize the accesses in `log_path`, except those to files in `cache_root`."""
        accesses = _parse_log(log_path)
        written, opened, modules = (
            {access.name for access in accesses if access.kind == kind}
            for kind in ("write", "read", "import")
        )
        files = {(x.name, x.version) for x in accesses if x.version and x.name not in written}
        # A file that the code wrote is an input only if it is read back and outlives the stage.
        files |= {(path, get_file_version(path)) for path in written & opened}
        files |= set(_iter_reads_before_writes(accesses))
        files = {item for item in files if not _is_temporary(Path(item[0]), written)}
        imported = find_sources(modules)
        files |= set(imported.get_versions().items())
        files -= set(self._source_versions.items())
        root = cache_root.absolute()
        inputs = sorted(item for item in files if not Path(item[0]).is_relative_to(root))
        has_local_files = not all(is_installed_path(path) for path, _ in inputs)
        libraries = {name: hash_library(name) for name in imported.libraries}
        return Dependencies(inputs, libraries, self._get_locations() if has_local_files else {})

    def find_change(self, dependencies: Dependencies) -> str | None:
        """Describe one of `dependencies` that has changed, or return None if none has."""
        for path, version in dependencies.files:
            if get_file_version(path) != version:
                return f"{path} has changed"
        for name, expected in dependencies.libraries.items():
            if hash_library(name) != expected:
                return f"{name} was reinstalled"
        # A copy of a project reads its own files, although the original's are unchanged.
        locations = self._get_locations() if dependencies.locations else {}
        for name, expected in dependencies.locations.items():
            if locations.get(name, expected) != expected:
                return f"{name} is no longer at {expected}"
        return None

    def _get_locations(self) -> dict[str, str]:
        files = self._sources.files.items()
        locations = {
            name: str(x.parent) for name, x in files if x and not is_installed_path(str(x))
        }
        return {"the working directory": str(Path.cwd()), **locations}

    @cached_property
    def _components(self) -> list[ConfiguredPlugin[Any]]:
        return [part for plugin in self.plugins for part in plugin.list_components()]

    @cached_property
    def _sources(self) -> Sources:
        sources = Sources()
        for arguments in {(x.plugin, tuple(x.config.modules())) for x in self._components}:
            sources.files.update(find_plugin_sources(*arguments).files)
        return sources

    @cached_property
    def _source_versions(self) -> dict[str, str]:
        """The version of each source file that cache keys cover."""
        return self._sources.get_versions()


def _iter_reads_before_writes(accesses: Sequence[Access]) -> Iterator[tuple[str, str]]:
    """Yield the path and version of each existing file that was read before any write to it."""
    written = set()
    for access in accesses:
        if access.kind == "write":
            written.add(access.name)
        elif access.kind == "read" and access.name not in written and access.version != MISSING:
            yield access.name, access.version


def _is_temporary(path: Path, written: set[str]) -> bool:
    """Return whether `path` no longer exists, and it or a parent directory is in `written`."""
    return not written.isdisjoint(map(str, (path, *path.parents))) and not path.exists()


def _iter_files(setting: object) -> Iterator[str]:
    """Yield the absolute path of each file that a string in `setting` names."""
    if isinstance(setting, dict | list):
        for item in setting.values() if isinstance(setting, dict) else setting:
            yield from _iter_files(item)
    elif isinstance(setting, str) and Path(setting).is_file():
        yield str(Path(setting).absolute())


def _parse_log(path: Path) -> list[Access]:
    accesses = []
    with suppress(FileNotFoundError):
        for line in path.read_text().splitlines():
            with suppress(ValueError):  # A killed process can leave an incomplete line.
                accesses.append(Access(*json.loads(line)))
    return accesses
