"""The state of a student that acts in parallel envs during training."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.actions import create_zero_actions
from ..data.batch import Batch
from ..inference.env_states import EnvStates, create_full_masks
from ..inference.observation_pipeline import State
from ..interfaces.world import Rows
from ..nn.devices import get_training_device
from ..nn.state import Stateful
from ..rollout.loop import Observations
from .student import StudentNetwork


class StudentActor(Stateful):
    """Runs `network` in `env_count` envs, on one of `subsets` that `rng` draws for each episode.

    Unlike a `PolicyActor`, it exposes the network's inputs and outputs, and detects no faults.
    """

    state_attributes = ("_states", "_rng")

    def __init__(
        self,
        network: StudentNetwork,
        subsets: Sequence[Collection[str]],
        env_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._network, self._rng, self._device = network, rng, get_training_device()
        self._names = names = sorted({name for subset in subsets for name in subset})
        self.sensors = set(network.perception.get_sensor_names(names).values())
        self._masks = torch.tensor([[x in subset for x in names] for subset in subsets])
        state = network.perception.create_initial_state(env_count, names) | {
            "subset": torch.ones(env_count, len(names), dtype=torch.bool),
            "action": create_zero_actions(network.student.actions, env_count),
            "start": torch.ones(env_count, dtype=torch.bool),
            "memory": torch.zeros(env_count, network.memory.size if network.memory else 0),
        }
        self._states = EnvStates(state, self._device)

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Push `observations` onto the frame stacks of `env_indices`, which restart if `first`."""
        state = self._states.get(env_indices, first)
        if first:
            draws = self._rng.integers(len(self._masks), size=len(env_indices))
            state["subset"] = self._masks[draws].to(self._device)
        observations = {name: observations[name].to(self._device) for name in self.sensors}
        state = self._network.perception.observe(
            observations, create_full_masks(observations), state
        )
        self._states.set(env_indices, state)

    def get_inputs(self, env_indices: Rows) -> State:
        """Return a copy of the inputs of `env_indices`, as tensors [batch, 1, ...]."""
        return {key: value[:, None] for key, value in self._states.get(env_indices).items()}

    def compute_features(self, inputs: State) -> Tensor:
        """Return the actor's inputs [batch, time, size] for consecutive `inputs`."""
        frames = {name: inputs[f"frames/{name}"] for name in self._names}
        present = dict(zip(self._names, inputs["subset"].unbind(-1), strict=True))
        batch = Batch(frames, present, inputs["action"], inputs["start"])
        return self._network.forward(batch, inputs["memory"][:, 0])

    def advance_step(self, env_indices: Rows, features: Tensor, actions: Tensor) -> None:
        """End the agent step of `env_indices`, with `features` [batch, size] and `actions`."""
        state = {"action": actions.to(self._device)}
        state["start"] = features.new_zeros(len(features), dtype=torch.bool)
        self._states.set(
            env_indices, state | {"memory": features} if self._network.memory else state
        )
