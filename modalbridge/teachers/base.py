"""The interface of every teacher."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..config.specs import WorldSpec
from ..data.actions import to_world_actions
from ..interfaces.world import Rows
from ..nn.state import Stateful
from ..rollout.loop import Observations


@dataclass(frozen=True)
class Labels:
    """A teacher's outputs for a batch of envs.

    Attributes:
        actions: Agent actions: int64 indices from 0, or float32 [batch, action_dim] in [-1, 1].
        probabilities: Its distribution [batch, action_count] over discrete actions, or None.
        values: Its Q-values [batch, action_count], on its own reward scale, or None.
    """

    actions: Tensor
    probabilities: Tensor | None = None
    values: Tensor | None = None


class Teacher(ABC):
    """A fixed policy that labels observations of `sensors`. Use `load_teacher` to get one."""

    def __init__(self, spec: WorldSpec, sensors: Iterable[str]) -> None:
        self.spec, self.sensors = spec, sorted(set(sensors))

    @abstractmethod
    def create_actor(self, env_count: int) -> TeacherActor:
        """Return an actor with the state of `env_count` envs."""


class TeacherActor(Stateful, ABC):
    """A teacher's state in each env. It is also a `RolloutActor` that plays as the teacher.

    Call `observe` at every env step, and `label` or `act` at every agent step. Env indices must be
    in ascending order.
    """

    def __init__(self, teacher: Teacher) -> None:
        self._spec = teacher.spec

    @abstractmethod
    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Receive one env step, by sensor. `first` starts an episode. Other sensors are ignored."""

    @abstractmethod
    def label(self, env_indices: Rows) -> Labels:
        """Return the labels of the latest observations. Repeated calls return the same ones.

        Raises:
            InputError: If the teacher fails, or returns an invalid action.
        """

    def override_actions(self, env_indices: Rows, agent_actions: Tensor) -> None:
        """Receive the executed `agent_actions`, which a policy's memory takes as an input."""

    def act(self, env_indices: Rows) -> Tensor:
        """Return the teacher's actions in the world's action space."""
        return to_world_actions(self._spec.actions, self.label(env_indices).actions)


class LazyActor(TeacherActor):
    """Calls the teacher once per agent step, and never on an episode's final observation."""

    state_attributes: ClassVar[tuple[str, ...]] = (
        "_observations",
        "_is_first",
        "_is_pending",
        "_outputs",
    )

    def __init__(self, teacher: Teacher, env_count: int) -> None:
        super().__init__(teacher)
        specs = {name: teacher.spec.sensors[name] for name in teacher.sensors}
        self._observations = {k: np.zeros((env_count, *x.shape), x.dtype) for k, x in specs.items()}
        self._is_first, self._is_pending = np.ones(env_count, bool), np.ones(env_count, bool)
        self._outputs: dict[str, Tensor] = {}

    @abstractmethod
    def compute_labels(
        self, env_indices: Rows, observations: dict[str, np.ndarray], is_first: np.ndarray
    ) -> Labels:
        """Advance `env_indices` by one agent step. `is_first` marks the new episodes."""

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Store `observations` until `label` needs them."""
        for name, stored in self._observations.items():
            stored[env_indices] = observations[name].numpy()
        self._is_pending[env_indices] = True
        self._is_first[env_indices] |= first

    @torch.no_grad()
    def label(self, env_indices: Rows) -> Labels:
        """Compute the labels of the envs that have a new observation, and return all of them."""
        if len(pending := env_indices[self._is_pending[env_indices]]):
            observations = {name: x[pending] for name, x in self._observations.items()}
            labels = self.compute_labels(pending, observations, self._is_first[pending])
            self._is_pending[pending] = self._is_first[pending] = False
            for key, value in vars(labels).items():
                if value is not None:
                    if key not in self._outputs:
                        self._outputs[key] = value.new_zeros(len(self._is_first), *value.shape[1:])
                    self._outputs[key][pending] = value
        return Labels(**{key: value[env_indices] for key, value in self._outputs.items()})
