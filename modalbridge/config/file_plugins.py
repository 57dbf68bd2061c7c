"""Plugin classes defined in a standalone Python file, referenced as "FILE.py:Class"."""

import inspect
import sys
import traceback
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Iterator
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from ..utils.errors import InputError, PluginError


def split_file_type(name: str) -> tuple[Path, str] | None:
    """Split a `name` of the form "FILE.py:Class" into (path, class name), or return None."""
    file, colon, class_name = name.rpartition(":")
    return (Path(file), class_name) if colon and file.casefold().endswith(".py") else None


def import_file(path: Path) -> ModuleType:
    """Import the Python file at `path` as a top-level module.

    Its directory is appended to `sys.path`, so that it can import sibling modules and worker
    processes can import it.

    Raises:
        InputError: If the file is missing, is shadowed by another module, or fails to import.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file. Correct the path.")
    if path.suffix != ".py":
        raise InputError(f"{path} is not a Python file. Pass a path that ends in .py.")
    original_sys_path = sys.path.copy()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    invalidate_caches()
    spec = None if "." in path.stem or path.stem == "__main__" else find_spec(path.stem)
    if not (spec and spec.origin and Path(spec.origin).resolve() == path.resolve()):
        sys.path[:] = original_sys_path
        raise InputError(f"{path.stem!r} resolves to another module. Rename {path}.")
    try:
        return import_module(path.stem)
    except Exception as error:  # User code may raise anything; report only the failing line.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = f", line {lines[-1]}," if lines else ""
        raise InputError(
            f"{path}{line} failed to import: {type(error).__name__}: {error}. Fix the file."
        ) from error


def iter_plugin_classes(module: ModuleType, interface: type) -> Iterator[tuple[type, Any]]:
    """Yield (class, config class or None) for each `interface` subclass defined in `module`."""
    for cls in dict.fromkeys(cls for _, cls in inspect.getmembers(module, inspect.isclass)):
        if issubclass(cls, interface) and cls.__module__ == module.__name__:
            yield cls, get_config_class(cls)


def get_config_class(cls: type) -> Any:
    """Return the first `config:` annotation in the MRO of `cls`, or None if there is none."""
    for base in cls.__mro__:
        # Other annotations may name classes that are imported only under TYPE_CHECKING.
        if annotation := get_annotations(base, format=Format.FORWARDREF).get("config"):
            if isinstance(annotation, ForwardRef):
                annotation = annotation.__forward_arg__
            if not isinstance(annotation, str):
                return annotation
            try:
                return resolve_name(f"{base.__module__}:{annotation}")
            except AttributeError, ValueError:
                raise PluginError(
                    f"{base.__name__} annotates its config as {annotation}, which is undefined in "
                    f"{base.__module__}. Define or import it there, outside TYPE_CHECKING."
                ) from None
    return None
