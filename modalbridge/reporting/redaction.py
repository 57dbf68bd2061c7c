"""Removes absolute paths and `world.kwargs` values from report.html, which users share."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import tomli_w

from ..artifacts.study_results import StudyResult

PLACEHOLDER = "[redacted]"
# Shorter values occur in messages by chance, so they are redacted only after their key.
_MIN_VALUE_LENGTH = 4

# A saved recipe's "../" paths can spell out an absolute path too.
_ROOT = r"(?:\w+:/{3,}|[A-Za-z]:[\\/]+|\\\\+|(?:\.\.[\\/]+)+|~?/)"
_WORD = r"""[^\s\\/"<>|:;=,]+"""
# A directory name can have up to three words.
_PATH = re.compile(
    rf"(?<![\w/\\<.…)\]}}%*]){_ROOT}(?:{_WORD}(?: {_WORD}){{0,2}}[\\/]+)*(?P<name>{_WORD})"
)
_PATH_VALUE = re.compile(rf"{_ROOT}(?:.*[\\/])?(?P<name>[^\\/]+)[\\/]*")
_SHORT_PATH = r"…/\g<name>"


def shorten_paths(text: str) -> str:
    """Replace each absolute path in `text` with its last component."""
    return _PATH.sub(_SHORT_PATH, text)


def _iter_leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each scalar in the TOML `value`, with the table keys that lead to it."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _iter_leaves(child, (*keys, key))
    elif isinstance(value, list):
        for child in value:
            yield from _iter_leaves(child, keys)
    else:
        yield keys, value


def _is_kwarg(keys: tuple[str, ...]) -> bool:
    """Whether `keys` lead into the `kwargs` of the world or of a task."""
    return keys[:2] == ("world", "kwargs") or (keys[:1], keys[2:3]) == (("tasks",), ("kwargs",))


class Redactor:
    """Redacts the `kwargs` values of the recipes in `studies`."""

    def __init__(self, studies: Iterable[StudyResult]) -> None:
        leaves, values = [], set[str]()
        for study in studies:
            for name, run in study.runs.items():
                with suppress(OSError, ValueError):  # The page reports a corrupt recipe.
                    text = (run.folder / "recipe.toml").read_text("utf-8")
                    leaves += list(_iter_leaves(tomllib.loads(text)))
                if not run.has_finished_seeds:  # Its recipe.toml may be an earlier run's.
                    errors = study.failed.get(name, {}).values()
                    values |= {error.partition(": ")[2] for error in errors}
        kwargs = [(keys[-1], str(value)) for keys, value in leaves if _is_kwarg(keys)]
        values |= {value for _, value in kwargs}
        values |= {repr(value)[1:-1] for value in values}
        # A value such as "image" stays wherever it is a name that the recipe shows anyway.
        values -= {key for keys, _ in leaves if not _is_kwarg(keys) for key in keys}
        values -= {value for keys, value in leaves if keys[-1] in ("type", "sensor")}
        patterns = [
            re.escape(value)
            for value in sorted(values, key=len, reverse=True)
            if len(value) >= _MIN_VALUE_LENGTH
        ]
        patterns += [
            rf"""{re.escape(key)}['"]? ?[=:] ?['"]?{re.escape(value)}['"]?"""
            for key, value in kwargs
        ]
        pattern = rf"(?<![^\W_])(?:{'|'.join(patterns)})(?![^\W_])"
        self._pattern = re.compile(pattern) if patterns else None

    def redact_text(self, text: str) -> str:
        """Replace the `kwargs` values in the message `text` with `PLACEHOLDER`."""
        return self._pattern.sub(PLACEHOLDER, text) if self._pattern else text

    def redact_recipe(self, text: str) -> str:
        """Return the recipe TOML `text` without `kwargs` values, directories or comments."""
        return tomli_w.dumps(self._redact_value(tomllib.loads(text), ()))

    def _redact_value(self, value: Any, keys: tuple[str, ...]) -> Any:
        if _is_kwarg(keys[:-1]):
            return PLACEHOLDER
        if isinstance(value, Mapping):
            return {key: self._redact_value(child, (*keys, key)) for key, child in value.items()}
        if isinstance(value, list):
            return [self._redact_value(child, keys) for child in value]
        if not isinstance(value, str):
            return value
        value = self.redact_text(value)
        return match.expand(_SHORT_PATH) if (match := _PATH_VALUE.fullmatch(value)) else value
