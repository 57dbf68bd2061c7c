"""Rollout actors that do not learn: a fixed policy and a uniform random one."""

from collections.abc import Collection
from typing import ClassVar

import numpy as np
from torch import Tensor

from ..config.specs import ActionSpec
from ..data.actions import random_actions, to_world_actions
from ..inference.controller import Controller
from ..inference.env_states import EnvStates, create_full_masks
from ..inference.observation_pipeline import State
from ..interfaces.world import Rows
from ..nn.state import Stateful
from .loop import Observations


class PolicyActor(Stateful):
    """Runs `controller` on `modalities` in `worlds` parallel environments.

    `agent_actions` holds each environment's latest action in the agent's action space.
    Where the health model would make `Policy.act` raise, it acts on the rejected observations and
    counts the env step in `rejected_count`.
    """

    state_attributes: ClassVar[tuple[str, ...]] = (
        "_actions",
        "agent_actions",
        "_states",
        "rejected_count",
    )

    def __init__(self, controller: Controller, modalities: Collection[str], worlds: int) -> None:
        self._controller = controller
        state = controller.create_initial_state(worlds, modalities)
        self._actions, self.agent_actions = state["action"].clone(), state["action"].clone()
        state["skip_masking"].fill_(controller.fallback.safe_action is None)
        self._states, self.rejected_count = EnvStates(state), 0

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Step the controller on `observations` of `env_indices`, from a new state if `first`."""
        previous, present = self._states.get(env_indices, first), create_full_masks(observations)
        self._store_outputs(env_indices, *self._controller.forward(observations, present, previous))

    def _store_outputs(self, env_indices: Rows, actions: Tensor, state: State) -> None:
        self._controller.require_action(state)
        is_rejected = state["rejected_steps"] >= self._controller.health.rejection_limit
        self.rejected_count += int(is_rejected.sum())
        self._actions[env_indices], self.agent_actions[env_indices] = actions, state["action"]
        self._states.set(env_indices, state)

    def act(self, env_indices: Rows) -> Tensor:
        """Return the latest actions of `env_indices`, in the world's action space."""
        return self._actions[env_indices]

    def override_actions(self, env_indices: Rows, agent_actions: Tensor) -> None:
        """Pass the executed `agent_actions` to any memory. They repeat for one agent step."""
        if self._controller.memory is not None:
            self._states.set(env_indices, {"action": agent_actions})


class RandomActor(Stateful):
    """Samples actions uniformly from the space `actions` with `rng`."""

    state_attributes = ("_rng",)

    def __init__(self, actions: ActionSpec, rng: np.random.Generator) -> None:
        self._spec, self._rng = actions, rng

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Ignore `observations`."""

    def act(self, env_indices: Rows) -> Tensor:
        """Return a random action for each of `env_indices`, in the world's action space."""
        actions = random_actions(self._spec, len(env_indices), self._rng)
        return to_world_actions(self._spec, actions)
