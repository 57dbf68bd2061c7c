"""The viewer's episode loop, with actions from the policy or the keyboard."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from itertools import count, cycle

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..config.specs import ActionSpec, DiscreteActions
from ..data.actions import to_world_actions
from ..data.observations import to_observation_batch
from ..interfaces.world import Controls, World
from ..recipes.recipe import Recipe
from ..utils.errors import InputError, PluginError
from ..utils.seeds import evaluation_seeds
from .policy_inspector import PolicyInspector

DEFAULT_FRAMES_PER_SECOND = 10
# A simulation's time step can be microseconds or hours, which cannot be shown in real time.
MIN_FRAMES_PER_SECOND, MAX_FRAMES_PER_SECOND = 1, 1000
SECONDS_BETWEEN_EPISODES = 0.8
BLACKOUT_KEY = "b"

_ENV_INDICES = np.zeros(1, np.int64)


class RenderUnavailableError(InputError):
    """`World.render` returned None."""


@dataclass(frozen=True)
class EpisodeResult:
    """The outcome of a finished episode. `won` is None if the env defines no win condition."""

    is_manual: bool
    episode_return: float
    won: bool | None


class Game:
    """Runs the evaluation episodes of `seed` in order, cycling through the tasks in `worlds`.

    Attributes:
        result: Set while the last frame of a finished episode is displayed, otherwise None.
        image: The env's latest render, [height, width, 3].
        is_manual: Whether actions come from the keyboard instead of the policy.
        force_render: Whether to display `image` even when the image modalities are disabled.
        has_new_observation: Whether the last `step` produced new observations.
    """

    result: EpisodeResult | None
    image: NDArray[np.uint8]

    def __init__(
        self, recipe: Recipe, worlds: Mapping[str, World], inspector: PolicyInspector, seed: int
    ) -> None:
        self.recipe, self.inspector, self.spec = recipe, inspector, inspector.policy.spec
        config = next(iter(worlds.values())).config
        rate = config.frames_per_second or self.spec.frames_per_second or config.playback_rate
        rate = max(rate or DEFAULT_FRAMES_PER_SECOND, MIN_FRAMES_PER_SECOND)
        self.frames_per_second = min(rate, MAX_FRAMES_PER_SECOND)
        self.is_manual = self.force_render = self.is_paused = False
        self.results: list[EpisodeResult] = []
        self._pressed_keys: Set[str] = set()
        self._tasks, self._seeds = cycle(worlds.items()), count(evaluation_seeds(seed, 1)[0])
        self.start_episode()

    def start_episode(self) -> None:
        """Reset the next task's env with the next evaluation seed."""
        self.task, self._world = next(self._tasks)
        self._world.reset(_ENV_INDICES, np.array([next(self._seeds)]))
        self.result, self.env_step, self.episode_return, self._idle_frames = None, 0, 0.0, 0
        self._observe_world()
        self.controls, actions = self._world.controls(0), self.spec.actions
        expected = actions.count if isinstance(actions, DiscreteActions) else len(actions.low)
        if len(self.controls) != expected:
            raise PluginError(
                f"World.controls() of {self.task} returned {len(self.controls)} entries for "
                f"{expected} actions. Return one entry per action."
            )

    def step(self, pressed_keys: Set[str] = frozenset()) -> None:
        """Advance one frame with `pressed_keys` down. The env steps only if there is an action."""
        self.has_new_observation, self._pressed_keys = False, pressed_keys
        if self.is_paused:
            return
        if self.result:
            self._idle_frames += 1
            if self._idle_frames > SECONDS_BETWEEN_EPISODES * self.frames_per_second:
                self.start_episode()
        elif (action := self._select_env_action()) is not None:
            outcome = self._world.step(_ENV_INDICES, action.numpy())
            self.env_step += 1
            self.episode_return += float(outcome.reward[0])
            self._observe_world()
            if outcome.terminated[0] or outcome.truncated[0]:
                won = None if outcome.won is None else bool(outcome.won[0])
                self.result = EpisodeResult(self.is_manual, self.episode_return, won)
                self.results.append(self.result)

    @property
    def is_render_hidden(self) -> bool:
        """Whether every image modality (or every modality, if none is an image) is off or black."""
        inspector = self.inspector
        visible = set(inspector.enabled) - set(inspector.blacked_out)
        visual = inspector.image_modalities or inspector.modalities
        return not (self.force_render or visible & set(visual))

    @property
    def has_blackout_key(self) -> bool:
        """Whether there is a camera, and manual control does not use `BLACKOUT_KEY`."""
        is_bound = self.is_manual and any(BLACKOUT_KEY in keys for keys in self.controls.values())
        return bool(self.inspector.image_modalities) and not is_bound

    @property
    def agent_action(self) -> Tensor | None:
        """The action in agent space. If the policy has no action, that of no pressed keys."""
        if not self.is_manual and self.inspector.env_action is not None:
            return self.inspector.agent_action if self.inspector.has_input else None
        keys = self._pressed_keys if self.is_manual else set()
        return map_keys_to_action(keys, self.controls, self.spec.actions)

    def _select_env_action(self) -> Tensor | None:
        if not self.is_manual and self.inspector.env_action is not None:
            return self.inspector.env_action
        if (action := self.agent_action) is None:
            return None
        self.inspector.agent_action = action
        return to_world_actions(self.spec.actions, action)

    def _observe_world(self) -> None:
        if (image := self._world.render(0)) is None:
            raise RenderUnavailableError(
                f"Cannot display {self.task}: World.render() returned None. Implement it, or for "
                "a Gymnasium env pass --set world.kwargs.render_mode=rgb_array."
            )
        specs = self.spec.sensors
        observations = {
            name: to_observation_batch(name, specs[name], self._world.read(name, _ENV_INDICES)[0])
            for name in self.inspector.policy.sensors
        }
        self.image, self.has_new_observation = image, True
        self.inspector.step(observations, episode_start=self.env_step == 0)


def map_keys_to_action(pressed: Set[str], controls: Controls, actions: ActionSpec) -> Tensor | None:
    """Return the agent-space action [1] or [1, action_size] for the `pressed` keys.

    For discrete `actions`, select the longest fully pressed binding, or None if there is none.
    """
    bindings = controls.values()
    if not isinstance(actions, DiscreteActions):
        return torch.tensor([[float(up in pressed) - (down in pressed) for down, up in bindings]])
    matches = {index: len(keys) for index, keys in enumerate(bindings) if pressed >= {*keys}}
    return torch.tensor([max(matches, key=matches.__getitem__)]) if matches else None
