"""Merges recipe files and overrides into one unvalidated table, tracking each key's origin."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.references import parse_path
from ..config.teacher import expand_shorthand, to_teacher_value
from ..utils.errors import RecipeError, suggest_name
from .toml_parsing import DEPTH_MESSAGE, MAX_DEPTH, parse_toml

MAX_BYTES = 1_000_000
MAX_EXTENDS_DEPTH = 32

Key = tuple[str, ...]
Overrides = Mapping[str, Any]
"""Recipe values by dotted key."""

# A table that sets one of these keys names a new source, so it inherits no settings.
_SOURCE_KEYS = {("encoder",): {"from"}, ("protocol", "teacher"): {"path", "function"}}


@dataclass
class Draft:
    """An unvalidated recipe: its merged `values`, and the file or override that set each key."""

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    _origins: dict[Key, str] = field(default_factory=dict)
    _directories: dict[str, Path] = field(default_factory=dict)

    def merge(self, values: Mapping[str, Any], origin: str, directory: Path = Path()) -> None:
        """Merge `values` from `origin` recursively. Their paths are relative to `directory`.

        A table is replaced instead if its `type` changes, or if it names a new source.
        """
        for name, value in values.items():
            if _exceeds_depth(value, MAX_DEPTH):
                raise RecipeError(f"{origin}: {name}: {DEPTH_MESSAGE}")
        self._directories[origin] = directory
        self._merge_table(self.values, values, (), origin)

    def _merge_table(
        self, target: dict[str, Any], new: Mapping[str, Any], prefix: Key, origin: str
    ) -> None:
        for name, value in new.items():
            key, old = (*prefix, name), target.get(name)
            if key == ("protocol", "teacher"):
                value = to_teacher_value(value)  # noqa: PLW2901
                if isinstance(value, Mapping) and isinstance(old, str):
                    old = target[name] = expand_shorthand(old)
            if not _is_mergeable(key, old, value):
                self._remove_origins(key, old)
                self._origins[key] = origin
                target[name] = {} if isinstance(value, Mapping) else deepcopy(value)
            if isinstance(value, Mapping):
                self._merge_table(target[name], value, key, origin)

    def _remove_origins(self, key: Key, value: Any) -> None:
        self._origins.pop(key, None)
        for name, inner in value.items() if isinstance(value, dict) else ():
            self._remove_origins((*key, name), inner)

    def apply_overrides(self, overrides: Overrides) -> None:
        """Apply `overrides` by dotted key, starting with the keys that replace their table."""
        sources = {".".join((*key, name)) for key, names in _SOURCE_KEYS.items() for name in names}
        for key in sorted(
            overrides,
            key=lambda k: (k != "protocol.type", k not in sources, not k.endswith(".type")),
        ):
            table = overrides[key]
            for name in reversed(split_key(key, self.values)):
                table = {name: table}
            self.merge(table, f"{self.name} (override)")

    def get_origin(self, key: Key) -> str:
        """Return the file or override that set `key`, or else its nearest enclosing table."""
        while key and key not in self._origins:
            key = key[:-1]
        return self._origins.get(key, self.name)

    def get_directory(self, key: Key) -> Path:
        """Return the directory that a path stored at `key` is relative to."""
        return self._directories.get(self.get_origin(key), Path())


def split_key(key: str, values: Mapping[str, Any]) -> list[str]:
    """Split the dotted `key`, except within quotes or within a name that `values` already has."""
    parts = re.findall(r"""(?:^|\.)("[^"]*"(?=\.|$)|'[^']*'(?=\.|$)|[^.]*)""", key)
    parts = [x[1:-1] if re.fullmatch(r"""(["']).*\1""", x) else x for x in parts]
    names: list[str] = []
    table: Any = values
    while parts:
        known = table if isinstance(table, Mapping) else {}
        sizes = range(min(len(parts), MAX_DEPTH), 1, -1)
        size = next((size for size in sizes if ".".join(parts[:size]) in known), 1)
        names.append(".".join(parts[:size]))
        table, parts = known.get(names[-1]), parts[size:]
    return names


def _exceeds_depth(value: Any, max_depth: int) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return False
    children = value.values() if isinstance(value, Mapping) else value
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)


def _is_mergeable(key: Key, old: Any, new: Any) -> bool:
    are_tables = isinstance(old, dict) and isinstance(new, Mapping)
    return are_tables and has_same_type(old, new) and _SOURCE_KEYS.get(key, set()).isdisjoint(new)


def has_same_type(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Return False only if the tables `old` and `new` both set `type`, to different plugins."""
    if "type" not in old or "type" not in new:
        return True
    return str(old["type"]).casefold() == str(new["type"]).casefold()


def list_bundled_recipes() -> dict[str, Path]:
    """Return the path of each bundled recipe, keyed by a name such as "studies/table1"."""
    package = Path(__file__).parents[1]
    # Recipes are inside the package in a wheel, and next to it in a checkout.
    root = package / "_recipes" if (package / "_recipes").is_dir() else package.parent / "recipes"
    paths = sorted(root.rglob("*.toml"))
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in paths}


def find_recipe(name: str | Path, base_directory: Path = Path()) -> Path:
    """Resolve `name` as a path relative to `base_directory`, or else as a bundled recipe."""
    bundled = list_bundled_recipes()
    try:
        path = base_directory / parse_path(str(name))
        if path.is_file():
            return path
    except (OSError, ValueError) as error:
        raise RecipeError(f"{str(name)!r} is not a valid path: {error}.") from None
    if str(name) in bundled:
        return bundled[str(name)]
    hint = suggest_name(path.stem, bundled)
    raise RecipeError(f"{str(path)!r} is neither a file nor a bundled recipe. {hint}")


def read_draft(path: Path) -> Draft:
    """Read the recipe at `path`, merged over the chain of recipes that it extends."""
    chain = [(path, _read_toml(path, MAX_BYTES))]
    while (parent := chain[-1][1].pop("extends", None)) is not None:
        child = chain[-1][0]
        if not isinstance(parent, str):
            raise RecipeError(f'{child}: extends: must be one path, as in extends = "base.toml".')
        try:
            parent_path = find_recipe(parent, child.parent)
        except RecipeError as error:
            raise RecipeError(f"{child}: extends: {error}") from None
        if any(parent_path.samefile(file) for file, _ in chain):
            raise RecipeError(f"{child}: extends: {parent_path} creates a cycle. Remove the key.")
        if len(chain) > MAX_EXTENDS_DEPTH:
            problem = f"the chain is over {MAX_EXTENDS_DEPTH} files deep. Flatten it."
            raise RecipeError(f"{path}: extends: {problem}")
        max_bytes = MAX_BYTES - sum(file.stat().st_size for file, _ in chain)
        chain.append((parent_path, _read_toml(parent_path, max_bytes)))
    draft = Draft(str(path))
    for file, values in reversed(chain):
        draft.merge(values, str(file), file.parent)
    return draft


def _read_toml(path: Path, max_bytes: int) -> dict[str, Any]:
    if path.stat().st_size > max_bytes:
        problem = f"the `extends` chain exceeds the recipe size limit of {MAX_BYTES:,} bytes"
        raise RecipeError(f"{path}: {problem}. Check the path.")
    try:
        return parse_toml(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise RecipeError(f"{path}: not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except ValueError as error:
        raise RecipeError(f"{path}: {error}") from None
    except OSError as error:
        raise RecipeError(f"{path}: cannot be read: {error.strerror}.") from None


def parse_override(text: str) -> tuple[str, Any]:
    """Parse `text` as `key=value`, where the value is TOML or else an unquoted string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise RecipeError(f"--set {text}: write it as key=value, as in --set agent.steps=50000.")
    try:
        return key, parse_toml(f"value = {value}")["value"]
    except ValueError:
        return key, value


def parse_fault(text: str) -> dict[str, Any]:
    """Parse `text`, as `KIND[:SENSOR][,key=value]...`, into a `[[faults]]` table."""
    head, _, settings = text.partition(",")
    kind, _, sensor = (part.strip() for part in head.partition(":"))
    try:
        table: dict[str, Any] = parse_toml(f"fault = {{{settings}}}")["fault"]
    except ValueError:
        raise RecipeError(
            f"--fault {text}: write it as KIND:SENSOR,key=value, with strings quoted, as in "
            """--fault 'noisy:sound,severity=[0.5,1],slice="0:2"'."""
        ) from None
    return {"kind": kind, **({"sensor": sensor} if sensor else {}), **table}
