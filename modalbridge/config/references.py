"""Config field types that refer to data by path or to code by name."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated

from pydantic import AfterValidator, Field, PlainSerializer, SerializationInfo, ValidationInfo

from ..utils.errors import SettingError
from .file_plugins import import_file, split_file_type

ANY_DIRECTORY = Path("*")
"""As the `directory` of `format_path`, omits a path's location, so that it can be moved."""


@dataclass(frozen=True)
class ConfigSource:
    """The validation context of a table.

    Attributes:
        get_directory: Maps a key to the directory that its path is relative to.
        allowed: The files and modules that a saved run's recipe may import. None, for a recipe
            that the user runs, allows all.
    """

    get_directory: Callable[[str], Path] = lambda _: Path()
    allowed: Collection[str] | None = None


def parse_path(text: str) -> Path:
    """Parse `text` as a path with either separator, and expand a leading `~`.

    Raises:
        ValueError: If it contains a control character, or `~` cannot be expanded.
    """
    if any(character < " " for character in text):
        raise ValueError(
            "a backslash in double quotes starts an escape, such as \\n, so write paths with /"
        )
    try:
        return Path(text.replace("\\", "/")).expanduser()
    except RuntimeError:
        raise ValueError("the leading ~ does not resolve to a home directory") from None


def resolve_path(path: str, directory: Path) -> str:
    """Return `path`, which is relative to `directory`, as an absolute path."""
    try:
        return str((directory / parse_path(path)).resolve())
    except (OSError, RuntimeError) as error:
        raise ValueError(f"the path cannot be resolved ({error})") from None


def resolve_code_name(name: str, directory: Path) -> str:
    """Return `name`, "MODULE:member", with an absolute path if MODULE is a file in `directory`."""
    module, _, member = name.rpartition(":")
    is_file = module.casefold().endswith(".py")
    file = resolve_path(module if is_file else f"{module}.py", directory)
    exists = os.path.isfile(file)  # noqa: PTH113 (Path.is_file raises for a name that is too long)
    return f"{file}:{member}" if is_file or exists else name


def _resolve_path(path: str, info: ValidationInfo) -> str:
    source: ConfigSource = info.context or ConfigSource()
    return resolve_path(path, source.get_directory(info.field_name or ""))


def _resolve_code_name(name: str, info: ValidationInfo) -> str:
    module, colon, member = name.rpartition(":")
    if not colon:
        return name
    source: ConfigSource = info.context or ConfigSource()
    is_file = module.casefold().endswith(".py")
    if source.allowed is not None:
        module_name = parse_path(module).name if is_file else module
        if module_name not in source.allowed:
            raise SettingError(
                "",
                f"a saved run never imports code implicitly, but this key refers to {module_name}. "
                f"If you trust it, pass --plugin {module}, or in Python call registry.allow().",
            )
        return f"{Path(module_name).stem if is_file else module}:{member}"
    return resolve_code_name(name, source.get_directory(info.field_name or ""))


def format_path(path: str | Path, directory: Path | None) -> str:
    """Return the absolute `path` relative to `directory`, or unchanged if that is None."""
    if directory is None:
        return str(path)
    if directory == ANY_DIRECTORY:
        return Path(path).name
    try:
        return Path(os.path.relpath(path, directory.resolve())).as_posix()
    except ValueError:  # They are on different Windows drives.
        return str(path)


def _serialize_path(path: str, info: SerializationInfo) -> str:
    return format_path(path, (info.context or {}).get("directory"))


def _serialize_code_name(name: str, info: SerializationInfo) -> str:
    parts = split_file_type(name)
    return f"{_serialize_path(str(parts[0]), info)}:{parts[1]}" if parts else name


RecipePath = Annotated[
    str, Field(min_length=1), AfterValidator(_resolve_path), PlainSerializer(_serialize_path)
]
"""A path written relative to its recipe file, and stored as an absolute path."""

CodeName = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(_resolve_code_name),
    PlainSerializer(_serialize_code_name),
]
"""A plain name, or "MODULE:member". MODULE is a file next to the recipe, or else a module."""

StoredCodeName = Annotated[str, PlainSerializer(_serialize_code_name)]
"""A resolved `CodeName` that only training imports, so a saved run needs no permission for it."""


def import_code(module: str) -> ModuleType:
    """Import `module`, the MODULE part of a `CodeName`: a .py path or a dotted module name."""
    return import_file(Path(module)) if module.casefold().endswith(".py") else import_module(module)
