"""The package's exception classes, and helpers that build their messages."""

import math
from collections.abc import Iterable, Mapping
from difflib import get_close_matches


class ModalbridgeError(Exception):
    """Base class of expected failures. The CLI prints the message without a traceback."""


class InputError(ModalbridgeError, ValueError):
    """An argument, file or setting from the user is invalid. The CLI exits with status 2."""


class NoUsableSensorError(InputError):
    """No sensor is usable at this step and `fallback.safe_action` is unset.

    The policy remains valid, so the caller may catch this and call `act` again.
    """


class SettingError(InputError):
    """One config value is invalid.

    Args:
        key: Dotted path of the value, relative to the table being validated.
        problem: The cause and the fix, printed after `key`.
    """

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}" if self.key else self.problem


class RecipeError(InputError):
    """A recipe failed validation. Each line names the file, the key, the cause and the fix."""


class PluginError(ModalbridgeError):
    """A plugin failed to load or violated its interface contract."""


class RunStopped(ModalbridgeError):
    """A callback returned False. Finished stages stay cached, so a rerun continues from them."""


class TrainingError(ModalbridgeError):
    """Training failed, for example because a loss became NaN or infinite."""


def suggest_name(wrong: str, choices: Iterable[str]) -> str:
    """Return a hint with the closest match to `wrong` in `choices`, or else all of them."""
    names = {name.casefold(): name for name in sorted(choices)}
    if matches := get_close_matches(wrong.casefold(), names, n=1):
        return f"Did you mean {names[matches[0]]!r}?"
    return f"Choose from: {', '.join(names.values())}." if names else "None are defined."


def check_finite_losses(values: Mapping[str, float], table: str, step: int) -> None:
    """Raise `TrainingError` if a loss term in `values` is NaN or infinite.

    The message names the recipe `table` being trained and the gradient `step`.
    """
    for name, value in values.items():
        if not math.isfinite(value):
            raise TrainingError(
                f"The {table}'s loss term {name!r} became {value} at step {step:,}. "
                f"Lower {table}.learning_rate, or that term's weight."
            )
