"""The base class of world plugins: vectorized environments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, combinations, cycle
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..config.models import WorldConfig
from ..config.specs import ActionSpec, DiscreteActions
from ..utils.errors import InputError

Rows = NDArray[np.int64]
"""Environment indices, each in [0, World.count)."""

Controls = Mapping[str, tuple[str, ...]]
"""Key bindings: each action's name, in action order, and its pygame key names.

For continuous actions: each dimension's name, and the keys that decrease and increase it.
"""

_LETTERS = "asdfghjklqwertyuiopzxcvbnm"


@dataclass(frozen=True)
class Outcome:
    """The result of one env step. Each array is [len(rows)].

    `won` is None if the world has no win condition.
    """

    reward: NDArray[np.floating[Any]]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    won: NDArray[np.bool_] | None = None


class World(ABC):
    """A vectorized environment: `count` independent simulations, addressed by env index.

    An env is reset, then stepped until it terminates or is truncated. There is no autoreset, so
    its final observation stays readable. Array arguments and results have one entry for each env
    index in `rows`, in the same order.
    """

    state_attributes: ClassVar[tuple[str, ...]] = ()
    """Empty, because checkpoints save a world only through `state_dict`."""

    state_arrays: ClassVar[tuple[str, ...]] = ()
    """Names of fixed-shape array attributes that hold the entire state, for `snapshot`."""

    uses_torch_generator = False
    """Whether its methods use torch's global generator, so that updates cannot run beside them."""

    has_independent_envs = True
    """Whether any env can be paused, or reset by seed, while others run. See `prepare_reset`."""

    def __init__(self, config: WorldConfig, count: int) -> None:
        if count < 1:
            raise InputError(f"A world's env count must be at least 1, got count={count}.")
        self.config = config
        self.count = count
        self.spec = config.resolve_spec()
        # Each env's task index. Only a multitask world sets `task_names`.
        self.tasks: Rows = np.zeros(count, np.int64)
        self.task_names: list[str] = []

    @abstractmethod
    def reset(self, rows: Rows, seeds: NDArray[np.int64]) -> None:
        """Start an episode in each env of `rows`. It must depend only on its seed and actions.

        `seeds` have up to 63 bits, which `np.random.default_rng` accepts but not `RandomState`.
        """

    @abstractmethod
    def step(self, rows: Rows, actions: NDArray[Any]) -> Outcome:
        """Advance the envs in `rows` by one env step. `actions` are in `spec.actions`."""

    @abstractmethod
    def read(self, sensor: str, rows: Rows) -> NDArray[Any]:
        """Return the current observations of `sensor`, [len(rows), *shape], with no side effect."""

    def prepare_reset(self, rows: Rows, seeds: NDArray[np.int64], seeded: bool) -> Rows:
        """Return the envs among the idle `rows` that can start the first of `seeds` now.

        `reset` follows if there are any. Only a world without independent envs returns fewer than
        `len(seeds)`, and never none if all envs are idle. `seeded` is false after the first reset
        of training or data collection: such a world may then ignore `seeds`.
        """
        return rows[: len(seeds)]

    def arrange(self, row: int, options: Mapping[str, Any]) -> None:
        """Apply Gymnasium's `reset(options=...)` to env `row`, immediately after its reset."""
        raise InputError(f"{type(self).__name__} does not support reset options. Omit `options`.")

    def render(self, row: int) -> NDArray[np.uint8] | None:
        """Return an RGB image of env `row`, [height, width, 3], or None if unsupported."""
        return None

    def controls(self, row: int) -> Controls:
        """Return the viewer's key bindings for env `row`, which must have been reset."""
        return _build_default_controls(self.spec.actions)

    def snapshot(self) -> dict[str, NDArray[Any]] | None:
        """Return a copy of the state of all envs for `restore`, or None if unsupported."""
        return {name: getattr(self, name).copy() for name in self.state_arrays} or None

    def restore(self, snapshot: Mapping[str, NDArray[Any]]) -> None:
        """Restore all envs from `snapshot`. By default, overwrite `state_arrays` in place."""
        if not self.state_arrays:
            raise NotImplementedError(f"{type(self).__name__} has no state_arrays to restore.")
        for name in self.state_arrays:
            getattr(self, name)[...] = snapshot[name]

    def state_dict(self) -> dict[str, Any]:
        """Return the state that checkpoints save, which is `snapshot()`."""
        return {"snapshot": self.snapshot()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the snapshot in `state`, if the world could make one."""
        if state["snapshot"] is not None:
            self.restore(state["snapshot"])

    def close(self) -> None:  # noqa: B027 (it is optional)
        """Release resources such as subprocesses and windows."""


def _build_default_controls(actions: ActionSpec) -> Controls:
    if not isinstance(actions, DiscreteActions):
        keys = cycle(["left", "right", "down", "up", *_LETTERS])
        return {f"action {index}": (next(keys), next(keys)) for index in range(len(actions.low))}
    key_names = ["left", "right"] if actions.count == 2 else _LETTERS
    key_sets = chain.from_iterable(combinations(key_names, n + 1) for n in range(len(key_names)))
    return {f"action {actions.start + index}": next(key_sets) for index in range(actions.count)}
