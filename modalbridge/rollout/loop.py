"""The environment loop shared by data collection, training and evaluation."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..artifacts.results import Episode
from ..interfaces.world import Outcome, Rows, World
from ..monitoring.monitor import SILENT, Monitor
from ..nn.state import Stateful
from ..utils.errors import InputError, PluginError, suggest_name

Observations = Mapping[str, Tensor]
Mask = NDArray[np.bool_]


class RolloutActor(Protocol):
    """Selects actions from observations, with no access to rewards, the world or other sensors."""

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Receive one env step's `observations` by sensor, each [len(env_indices), ...].

        `first` is True after a reset. The tensors may be overwritten after the call.
        """

    def act(self, env_indices: Rows) -> Tensor:
        """Return an action for each of `env_indices`, in the world's action space."""


@dataclass(frozen=True)
class Step:
    """The outcome of one agent step, as arrays [env_count], and the episodes that it ended."""

    reward: NDArray[np.float64]
    terminated: Mask
    truncated: Mask
    episodes: list[Episode] = field(default_factory=list)
    env_indices: list[int] = field(default_factory=list)
    """The environment index of each of `episodes`."""
    sources: Rows | None = None
    """In training, if some environments were idle: whose transition each one stores."""


class Rollout(Stateful):
    """Runs one episode per seed, and yields a `Step` after each agent step.

    It yields before any reset, so `actor` still holds the final observation of an ended episode.

    Args:
        world: The vectorized environment.
        actor: Receives observations and selects actions.
        sensors: The only sensors that are read.
        seeds: One reset seed per episode.
        action_repeat: Env steps per agent step.
        discount: Discount factor per env step, regardless of `action_repeat`.
        max_steps: Env steps after which an episode is truncated.
        reset_period: Agent steps between resets, which synchronizes the environments for an
            actor that runs its networks only that often.
        on_reset: Called before each reset with the env indices and their indices in `seeds`.
    """

    state_attributes = (
        "_world",
        "_actor",
        "_phase",
        "_started_count",
        "_running",
        "episode_indices",
        "_lengths",
        "_returns",
        "_discounted_returns",
    )

    def __init__(
        self,
        world: World,
        actor: RolloutActor,
        sensors: Collection[str],
        seeds: Sequence[int],
        *,
        action_repeat: int = 1,
        discount: float = 1.0,
        max_steps: int | None = None,
        reset_period: int = 1,
        on_reset: Callable[[Rows, Rows], None] | None = None,
    ) -> None:
        for sensor in sensors:
            if sensor not in world.spec.sensors:
                hint = suggest_name(sensor, world.spec.sensors)
                raise InputError(f"The world has no sensor {sensor!r}. {hint}")
        self._world, self._actor, self._sensors, self.seeds = world, actor, sensors, seeds
        self._action_repeat, self._discount = action_repeat, discount
        self._max_steps, self._on_reset = max_steps, on_reset
        self._reset_period, self._phase, self._started_count = reset_period, 0, 0
        self._running, self._is_seeded = np.zeros(world.count, bool), True
        self.episode_indices, self._lengths = np.zeros((2, world.count), np.int64)
        self._returns, self._discounted_returns = np.zeros((2, world.count))

    @property
    def world(self) -> World:
        """The vectorized environment."""
        return self._world

    def __iter__(self) -> Iterator[Step]:
        return self.iter_steps(SILENT)

    def iter_steps(
        self,
        monitor: Monitor,
        *,
        until: Callable[[], bool] | None = None,
        outputs: object = None,
        on_restart: Callable[[], None] = lambda: None,
    ) -> Iterator[Step]:
        """Yield steps until the seeds run out or `until()` is true, with checkpoints by `monitor`.

        `outputs` is `made` in `Monitor.resumable`. The world and the actor are checkpointed too.
        If the world has no snapshot, resuming calls `on_restart` and resets the active episodes.

        Raises:
            PluginError: If an episode does not end, and neither `until` nor `max_steps` is set.
        """

        self._is_seeded = until is None

        def is_unfinished() -> bool:
            has_seeds = self._started_count < len(self.seeds)
            return not (until and until()) and (has_seeds or bool(self._running.any()))

        def reset_envs() -> None:
            env_indices = np.flatnonzero(self._running)
            if len(env_indices) and monitor.checkpoints and self._world.snapshot() is None:
                monitor.checkpoints.add_warning(
                    f"{_get_world_name(self._world)} cannot save its state or repeat its episodes, "
                    "so the active ones restarted on resume. Results may differ from an "
                    "uninterrupted run's."
                )
                on_restart()
                seeds = [self.seeds[i] for i in self.episode_indices[env_indices].tolist()]
                self._reset_envs(env_indices, np.array(seeds, np.int64))

        for _ in monitor.resumable(is_unfinished, made=outputs, working=self, on_resume=reset_envs):
            yield self._run_agent_step()
            if not (until or self._max_steps):
                self._check_episode_lengths()

    def _check_episode_lengths(self) -> None:
        limit = self._world.config.endless_episode_steps
        if (self._running & (self._lengths >= limit)).any():
            raise PluginError(
                f"An episode of {_get_world_name(self._world)} did not end within {limit:,} env "
                "steps. Set `truncated` in step() at a time limit, or if episodes are that long, "
                "raise `endless_episode_steps` in the world's config class."
            )

    def _reset_envs(self, env_indices: Rows, seeds: NDArray[np.int64]) -> None:
        self._running[env_indices] = True
        self._lengths[env_indices] = 0
        self._returns[env_indices] = self._discounted_returns[env_indices] = 0
        if self._on_reset:
            self._on_reset(env_indices, self.episode_indices[env_indices])
        self._world.reset(env_indices, seeds)
        self._send_observations(env_indices, first=True)

    def _send_observations(self, env_indices: Rows, first: bool) -> None:
        observations = {x: _read_sensor(self._world, x, env_indices) for x in self._sensors}
        self._actor.observe(env_indices, observations, first)

    def reset_idle_envs(self) -> None:
        """Start episodes in the idle environments now, instead of at the next agent step."""
        idle, start = np.flatnonzero(~self._running), self._started_count
        if not len(idle):
            return
        seeds = np.array(self.seeds[start : start + len(idle)], np.int64)
        env_indices = self._world.prepare_reset(idle, seeds, self._is_seeded or not start)
        if len(env_indices):
            self.episode_indices[env_indices] = start + np.arange(len(env_indices))
            self._started_count += len(env_indices)
            self._reset_envs(env_indices, seeds[: len(env_indices)])

    def _run_agent_step(self) -> Step:
        world, running, lengths = self._world, self._running, self._lengths
        self._phase = (self._phase + 1) % self._reset_period if running.any() else 0
        if not self._phase:
            self.reset_idle_envs()
        env_indices = np.flatnonzero(running)
        actions = self._actor.act(env_indices).numpy()
        is_full = self._is_seeded or len(env_indices) == world.count
        sources = None if is_full else _select_source_envs(running, world.tasks)
        flags = np.zeros_like(running), np.zeros_like(running)
        step = Step(np.zeros(world.count), *flags, sources=sources)
        for _ in range(self._action_repeat):
            outcome = world.step(env_indices, actions)
            if np.ndim(outcome.reward) > 1:
                raise PluginError(
                    f"{_get_world_name(world)}.step() returned a vector reward, of shape "
                    f"{list(np.shape(outcome.reward))}. Return one number per env."
                )
            if not np.isfinite(outcome.reward).all():
                raise PluginError(f"{_get_world_name(world)}.step() returned a non-finite reward.")
            self._send_observations(env_indices, first=False)
            step.reward[env_indices] += outcome.reward
            self._returns[env_indices] += outcome.reward
            discount = self._discount ** lengths[env_indices]
            self._discounted_returns[env_indices] += discount * outcome.reward
            lengths[env_indices] += 1
            ended = outcome.terminated | outcome.truncated
            if self._max_steps:
                ended |= lengths[env_indices] == self._max_steps
            if ended.any():
                self._end_episodes(step, env_indices, ended, outcome)
                env_indices, actions = env_indices[~ended], actions[~ended]
                if not len(env_indices):
                    break
        return step

    def _end_episodes(self, step: Step, env_indices: Rows, ended: Mask, outcome: Outcome) -> None:
        # Termination takes precedence over a time limit on the same env step.
        step.terminated[env_indices] = outcome.terminated
        step.truncated[env_indices] = ended & ~outcome.terminated
        for i in np.flatnonzero(ended):
            env_index, won = env_indices[i], None if outcome.won is None else bool(outcome.won[i])
            seed = int(self.seeds[self.episode_indices[env_index]])
            returns = float(self._returns[env_index]), float(self._discounted_returns[env_index])
            step.episodes.append(Episode(seed, int(self._lengths[env_index]), *returns, won))
            step.env_indices.append(int(env_index))
        self._running[env_indices[ended]] = False


def _select_source_envs(is_active: Mask, tasks: Rows) -> Rows:
    """Map each active env to itself, and each idle one to the next active env of its task."""
    sources = np.arange(len(tasks))
    for task in np.unique(tasks[~is_active]):
        active, idle = (np.flatnonzero((tasks == task) & x) for x in (is_active, ~is_active))
        sources[idle] = active[np.searchsorted(active, idle) % len(active)]
    return sources


def _get_world_name(world: World) -> str:
    return world.config.label or type(world).__name__


def _read_sensor(world: World, sensor: str, env_indices: Rows) -> Tensor:
    spec, observations = world.spec.sensors[sensor], world.read(sensor, env_indices)
    if observations.shape != (len(env_indices), *spec.shape) or observations.dtype != spec.dtype:
        raise PluginError(
            f"{type(world).__name__} declares {sensor!r} as {spec}, but read() returned "
            f"{observations.dtype} {list(observations.shape)} for {len(env_indices)} env(s)."
        )
    return torch.from_numpy(np.require(observations, requirements=["C", "W"]))
