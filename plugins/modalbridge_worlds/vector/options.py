"""The description of a vector env. It imports no Gymnasium."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

VectorFactory = Callable[[int], Any]


@dataclass(frozen=True)
class VectorOptions:
    """A vector env's factory and options. `VectorEnvConfig` describes the fields that it shares."""

    label: str
    make_env: VectorFactory
    observation: str = "observation"
    concatenate: bool = False
    render: str | None = None
    win: str | None = None
    max_frames: int | None = None
    autoreset_mode: str | None = None
    action_repeat: int = 1
    skip: int = 1
    is_instance: bool = False
    """Whether `make_env` always returns the caller's env, which the inspection must leave open."""


@dataclass
class VectorTraits:
    """What the inspection observed about a vector env.

    Attributes:
        modules: The modules that define it, its wrappers and its sub-envs.
        uses_global_generators: Whether it drew from `random` or `np.random`.
    """

    modules: set[str] = field(default_factory=set)
    uses_global_generators: bool = False
