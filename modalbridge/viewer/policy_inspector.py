"""A policy wrapper that exposes intermediate values and toggles modalities mid-episode."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config.slices import parse_index
from ..data.batch import Batch
from ..inference.env_states import create_full_masks
from ..inference.observation_pipeline import State
from ..inference.perception import Perception
from ..inference.policy import Policy

MAX_DETECTION_STEPS = 3

Preview = Tensor | str
"""The return type of `Modality.preview`."""


def is_image(preview: Preview) -> bool:
    """Return whether `preview` is a uint8 image, as opposed to bar heights or text."""
    return isinstance(preview, Tensor) and preview.dtype == torch.uint8


@dataclass(frozen=True)
class ActionScores:
    """The Q-value or probability of each discrete action."""

    values: list[float]
    are_probabilities: bool


class PolicyInspector:
    """Runs `policy` on one env and exposes its inputs, generated frames and action scores.

    Attributes:
        env_action: The action in the env's range. None with no usable sensor and no safe action.
        has_input: Whether enough modalities were usable for the policy to act.
        status: The status that the policy reports for each enabled modality.
        blacked_out: The modalities whose observations are replaced by zeros.
        active_modalities: The enabled modalities that passed the sensor health checks.
    """

    env_action: Tensor | None
    _state: State

    def __init__(self, policy: Policy) -> None:
        self.policy, self.modalities = policy, dict(policy.modalities.items())
        self.image_modalities = [
            name
            for name, modality in self.modalities.items()
            if is_image(modality.preview(modality.blank_feature().float()))
        ]
        pipeline = policy.controller.perception
        self.has_latent = isinstance(pipeline, Perception)
        self.can_generate = isinstance(pipeline, Perception) and pipeline.is_aligned
        self.enabled = list(self.modalities)
        self.blacked_out: list[str] = []

    def step(self, observations: Mapping[str, Tensor], episode_start: bool) -> None:
        """Compute the action for `observations` [1, ...]. `episode_start` resets the state."""
        self._world_observations = observations
        self._previous_state = {} if episode_start else self._state
        self._compute_action()

    def set_enabled(self, names: Collection[str]) -> None:
        """Enable only the modalities in `names`, and recompute the current step's action."""
        self.enabled = [name for name in self.modalities if name in names]
        self._compute_action()

    def set_blacked_out(self, names: Collection[str]) -> None:
        """Give the policy zeros for the modalities in `names`, and recompute the current action."""
        self.blacked_out = [name for name in self.modalities if name in names]
        self._compute_action()

    def detects_blackout(self, name: str) -> bool:
        """Return whether the policy would mask modality `name` if it went black at this step."""
        controller, observations = self.policy.controller, self._black_out([name])
        state = self._state
        for _ in range(MAX_DETECTION_STEPS):
            _, state = controller(observations, create_full_masks(observations), state)
        return controller.health.get_status(state).get(name) != "used"

    def _black_out(self, names: Collection[str]) -> dict[str, Tensor]:
        """Return the world's observations with zeros in the slices of the modalities `names`."""
        observations = dict(self._world_observations)
        for name in names:
            sensor, config = self.modalities[name].sensor_name(name), self.modalities[name].config
            observations[sensor] = observations[sensor].clone()
            observations[sensor][:, *parse_index(config.slice)] = 0
        return observations

    def _compute_action(self) -> None:
        self._observations = self._black_out(self.blacked_out)
        controller = self.policy.controller
        can_act = self.policy.can_act_on(self.enabled)
        # Presence masks are per sensor, which modalities can share, so omit the modality's state.
        initial = controller.create_initial_state(1, self.enabled if can_act else self.modalities)
        state = {key: self._previous_state.get(key, value) for key, value in initial.items()}
        observations = self._observations if can_act else {}
        action, self._state = controller(observations, create_full_masks(observations), state)
        self.has_input = bool(self._state["has_input"])
        self.env_action = action if self.has_input or controller.fallback.safe_action else None
        status = controller.health.get_status(self._state)
        self.status = {name: status[name] for name in self.enabled}
        self.active_modalities = [name for name in self.enabled if status[name] == "used"]

    @property
    def agent_action(self) -> Tensor:
        """The action in agent space. Assign the executed action, which is an input of a memory."""
        return self._state["action"]

    @agent_action.setter
    def agent_action(self, action: Tensor) -> None:
        self._state["action"] = action

    def get_observation(self, name: str) -> Tensor:
        """Return modality `name`'s slice of its sensor's current observation, [1, ...]."""
        modality = self.modalities[name]
        return modality.part_of(self._observations[modality.sensor_name(name)])

    def preview_input(self, name: str) -> Preview:
        """Return a preview of the current features of modality `name`."""
        modality = self.modalities[name]
        return modality.preview(modality.features(self.get_observation(name))[0].float())

    @property
    def target(self) -> str:
        """The modality to generate: preferably an unused one, then preferably an image."""
        images, active = self.image_modalities, self.active_modalities
        names = self.policy.controller.perception.required_inputs.any_of or self.modalities
        return min(names, key=lambda name: (name in active, name not in images))

    def generate_preview(self) -> Preview | None:
        """Generate `target` from the active modalities. Return None without an encoder or input."""
        perception = self.policy.controller.perception
        if not (isinstance(perception, Perception) and self.has_input):
            return None
        inputs = {name: self._state[f"frames/{name}"][:, None] for name in self.active_modalities}
        frames = perception.generate(Batch.complete(inputs), self.target)
        return self.modalities[self.target].preview(frames[0, 0, -1])

    def compute_action_scores(self) -> ActionScores | None:
        """Return the agent's Q-values or action probabilities, or None if it has neither."""
        if not self.has_input:
            return None
        agent, inputs = self.policy.agent, self._state.get("memory", self._state["latent"])
        if (values := agent.action_values(inputs)) is not None:
            return ActionScores(values[0].tolist(), are_probabilities=False)
        if (probabilities := agent.action_probabilities(inputs)) is not None:
            return ActionScores(probabilities[0].tolist(), are_probabilities=True)
        return None
