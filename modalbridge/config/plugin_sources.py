"""Finds the source files and the installed libraries that a plugin's code consists of."""

import ast
import hashlib
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec, resolve_name, spec_from_file_location
from pathlib import Path

from ..utils.file_versions import get_file_version, is_installed_path
from ..utils.read_tracking import get_imported_version
from .registry import Plugin

# Layers above `pipeline` that no stage runs. Plugins do call `envs` and `integrations`.
UPPER_LAYERS = {
    "__main__",
    "cli",
    "testing",
    "scaffold",
    "inspection",
    "execution",
    "reporting",
    "viewer",
    "export",
}
# The lines of a RECORD file that depend on the installer: scripts, metadata and bytecode.
_INSTALLER_RECORD = re.compile(r"\.\./|[^/]*\.dist-info/|.*\.pyc,")


@dataclass(frozen=True)
class Sources:
    """Source `files` by module name, and the top-level names of the `libraries` that they import.

    The file of a notebook's `__main__` is None.
    """

    files: dict[str, Path | None] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)

    def get_versions(self) -> dict[str, str]:
        """Map the path of each file to the version that was imported, or else its current one."""
        paths = map(str, filter(None, self.files.values()))
        return {path: get_imported_version(path) or get_file_version(path) for path in paths}


def find_plugin_sources(plugin: Plugin, modules: Collection[str] = ()) -> Sources:
    """Find the sources of the class and config class of `plugin`, and of `modules`."""
    roots = plugin.load(), plugin.config
    bases = [get_module_name(base) for root in roots for base in root.__mro__]
    packages = {get_module_name(root).partition(".")[0] for root in roots}
    return find_sources([*bases, *modules], packages, modules)


def find_sources(
    names: Iterable[str], packages: Collection[str] = (), modules: Collection[str] = ()
) -> Sources:
    """Find the modules `names` and their transitive imports, except the stdlib and the pipeline.

    A module in site-packages counts only as its library, unless it is one of `modules` or is in one
    of the top-level `packages`.
    """
    sources, pending = Sources(), list(filter(None, names))
    visited, is_library = set[str](), cache(_is_library)
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        top_level, *children = name.split(".")
        # A plugin can import an upper layer, such as `modalbridge.testing`.
        is_in_core = top_level == "modalbridge" and UPPER_LAYERS.isdisjoint(children[:1])
        if top_level in sys.stdlib_module_names or is_in_core:
            continue
        if top_level not in packages and is_library(top_level):
            sources.libraries.add(top_level)
            if name not in modules:
                continue
        if (spec := _find_module_spec(name)) and spec.has_location:
            path = sources.files[name] = Path(str(spec.origin))
            if path.suffix == ".py":
                imported = _list_imports(path.read_bytes(), spec.parent or "")
                pending += [name.rpartition(".")[0] or top_level, *imported]
        elif name == "__main__":
            sources.files[name] = None
    return sources


def get_module_name(cls: type) -> str:
    """Return the module name of `cls`, normalizing a worker's `__mp_main__` to `__main__`."""
    return cls.__module__.replace("__mp_main__", "__main__")


@cache
def hash_library(library: str) -> str:
    """Hash the checksums that the installer recorded for the files of the module `library`."""
    lines = []
    for distribution in _find_distributions(library):
        records = (distribution.read_text("RECORD") or distribution.version).splitlines()
        lines += sorted(line for line in records if not _INSTALLER_RECORD.match(line))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


@cache
def _find_distributions(library: str) -> list[Distribution]:
    if same_name := list(distributions(name=library)):
        return same_name[:1]
    # `packages_distributions` takes seconds, because it checks that each installed file exists.
    names = {x.name for x in distributions() if _provides_module(x, library)}
    return [Distribution.from_name(name) for name in sorted(names)]


def _provides_module(distribution: Distribution, top_level: str) -> bool:
    if declared := distribution.read_text("top_level.txt"):
        return top_level in declared.split()
    record = f"\n{distribution.read_text('RECORD') or ''}"
    return f"\n{top_level}/" in record or f"\n{top_level}." in record


def _is_library(top_level: str) -> bool:
    spec = _find_module_spec(top_level)
    paths = [spec.origin, *(spec.submodule_search_locations or [])] if spec else []
    return any(map(is_installed_path, filter(None, paths))) and bool(_find_distributions(top_level))


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Find the spec of module `name` without importing it or its parent packages."""
    if name in sys.modules:
        spec, script = (getattr(sys.modules[name], key, None) for key in ("__spec__", "__file__"))
        is_script = script is not None and Path(script).is_file()
        return spec or (spec_from_file_location(name, script) if is_script else None)
    if not (parent := name.rpartition(".")[0]):
        return find_spec(name)
    package = _find_module_spec(parent)
    if package is None or package.submodule_search_locations is None:
        return None
    return PathFinder.find_spec(name, list(package.submodule_search_locations))


@lru_cache(maxsize=1024)
def _list_imports(source: bytes, package: str) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names
