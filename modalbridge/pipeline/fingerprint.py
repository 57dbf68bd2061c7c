"""Hashes the source code that a stage depends on, so that edits invalidate its cache entry."""

import time
from collections.abc import Collection
from functools import cache
from pathlib import Path
from uuid import uuid4

from .. import _IMPORTED_AT
from ..artifacts.stage_cache import compute_digest
from ..config.plugin_sources import (
    UPPER_LAYERS,
    Sources,
    find_plugin_sources,
    find_sources,
    get_module_name,
    hash_library,
)
from ..config.registry import Plugin
from ..utils.file_versions import get_file_version
from ..utils.read_tracking import get_imported_version

_CORE_DIRECTORY = Path(__file__).parents[1]


@cache
def compute_core_fingerprint(*included: str) -> str:
    """Hash the torch and NumPy installations, and modalbridge's source outside `UPPER_LAYERS`.

    `included` names upper layers to hash as well.
    """
    excluded = UPPER_LAYERS - set(included)
    sources = [
        _hash_source(path)
        for path in sorted(_CORE_DIRECTORY.rglob("*.py"))
        if path.relative_to(_CORE_DIRECTORY).with_suffix("").parts[0] not in excluded
    ]
    return compute_digest([sources, hash_library("torch"), hash_library("numpy")])


def compute_plugin_fingerprint(plugin: Plugin, modules: Collection[str] = ()) -> str:
    """Hash the class and config class of `plugin`, `modules`, and their transitive imports."""
    hashes = _hash_sources(find_plugin_sources(plugin, modules))
    names = [f"{get_module_name(cls)}:{cls.__qualname__}" for cls in (plugin.load(), plugin.config)]
    return compute_digest([*hashes, names])


def compute_source_fingerprint(modules: Collection[str], libraries: Collection[str] = ()) -> str:
    """Hash `modules`, their transitive imports, and the installed `libraries`."""
    sources = find_sources(modules, modules=modules)
    sources.libraries.update(libraries)
    return compute_digest(_hash_sources(sources))


def _hash_sources(sources: Sources) -> list[dict[str, str]]:
    files = {name: _hash_source(path) for name, path in sources.files.items()}
    return [files, {name: hash_library(name) for name in sources.libraries}]


def _hash_source(path: Path | None) -> str:
    """Hash the file `path`, or force a miss if there is none or the code in memory may differ."""
    if path is None:
        return uuid4().hex
    version, imported_version = get_file_version(str(path)), get_imported_version(str(path))
    is_current = version == imported_version if imported_version else not _is_modified(path)
    return version if is_current else uuid4().hex


def _is_modified(path: Path) -> bool:
    """Return whether `path` changed since startup. A copy can preserve mtime, but not ctime."""
    status = path.stat()
    return any(_IMPORTED_AT < x <= time.time() for x in (status.st_mtime, status.st_ctime))
