"""Agent training, on the latent of a frozen encoder or on raw observations."""

from collections.abc import Callable, Collection
from contextlib import nullcontext

import numpy as np
from torch import Tensor

from ..artifacts.results import Episode
from ..config.models import Dropout
from ..data.rewards import RewardNormalizer
from ..inference.observation_pipeline import RawSenses
from ..inference.perception import Perception
from ..inference.policy import Policy
from ..interfaces.agent import Agent
from ..interfaces.memory import Memory
from ..interfaces.world import Rows, World
from ..monitoring.metrics import Callback, MetricAverager
from ..monitoring.monitor import SILENT, Monitor
from ..nn.devices import use_training_device
from ..nn.freezing import set_training_mode
from ..nn.layers import use_torch_seed
from ..nn.matmul import has_large_layers, select_matmul_backend
from ..nn.state import Stateful
from ..nn.threads import BackgroundTask, SubmitFunction, create_background_executor
from ..rollout.loop import Observations, Rollout, Step
from ..utils.errors import InputError, check_finite_losses
from ..utils.seeds import SeedPurpose, derive_seed, get_episode_seeds
from .collectors import Collector, DropoutCollector, FrameCollector, LatentCollector
from .continuation import TrainingState, UpdateRamp
from .unseen_values import copy_if_maskable, list_maskable_scalers, mask_unseen_values

LOG_POINTS = 100


def train_agent(
    agent: Agent,
    world: World,
    perception: Perception | RawSenses,
    modalities: Collection[str],
    *,
    memory: Memory | None = None,
    jointly: bool = False,
    dropout: Dropout | None = None,
    state: TrainingState | None = None,
    device: str = "auto",
    seed: int = 0,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> Policy:
    """Train `agent` in place on every environment of `world`.

    Args:
        agent: The agent. With a `memory`, build it for `Inputs(memory.size)`.
        world: The vectorized environment.
        perception: A frozen encoder, or `RawSenses` to train on raw observations.
        modalities: The only modalities that the agent observes.
        memory: A recurrent network between `perception` and `agent`.
        jointly: Whether to train `memory` with the agent. Otherwise it is frozen.
        dropout: Settings for randomly dropping modalities during collection.
        state: Receives the final critics and reward scale. If its `source_steps` is set, `agent`
            has a trained actor, and training continues from it.
        device: Training device: "auto", "cpu" or a CUDA device.
        seed: Seed of all random draws.
        monitor: Receives progress and metrics, and saves checkpoints.
        callback: Receives each `MetricsEvent`, and stops the stage by returning False.

    Returns:
        The policy after the last step. There is no checkpoint selection.
    """
    monitor = monitor.with_callback(callback, "agent", seed)
    if jointly and not (memory and agent.config.trains_jointly):
        raise InputError("jointly=True requires a memory and agent.config.trains_jointly.")
    if dropout and isinstance(perception, RawSenses):
        raise InputError("dropout requires a shared latent. Pass a Perception, not RawSenses.")
    if isinstance(perception, Perception) and perception.check and perception.check.warning:
        monitor.warn(perception.check.warning)
    agent_seed, repeat = derive_seed(seed, SeedPurpose.AGENT), world.config.action_repeat
    rng = np.random.default_rng(agent_seed)
    pipeline, storage = copy_if_maskable(perception), None
    with use_training_device(device, agent, perception, memory), use_torch_seed(agent_seed):
        collector: Collector
        if isinstance(perception, RawSenses):
            collector = FrameCollector(agent, perception, modalities, world, rng)
            storage = collector.storage
        else:
            args = agent, perception, modalities, world, rng
            collector = DropoutCollector(*args, dropout) if dropout else LatentCollector(*args)
        if memory:
            collector = collector.with_memory(set_training_mode(memory, jointly), jointly)
        collector.replay.tasks = world.tasks
        if agent.config.normalize_rewards:
            collector.replay.normalizer = RewardNormalizer(world.tasks)
        set_training_mode(agent.actor)
        state, ramp = state or TrainingState(), None
        agent.is_continued = state.source_steps is not None
        agent.begin(collector.replay)
        if state.source_steps is not None:
            has_critic = state.restore(agent, collector.replay.normalizer)
            ramp = UpdateRamp.create(
                agent, memory if jointly else None, state.source_steps, has_critic
            )
            agent.actor_start = ramp.delay / agent.config.steps
            if agent.actor_start >= 1:
                warn = monitor.checkpoints.add_warning if monitor.checkpoints else monitor.warn
                warn(
                    f"Only the critic trained, because its warm-up takes {ramp.delay:,} agent "
                    "steps. Raise agent.steps, or lower agent.critic_warm_up."
                )
        # Background updates would race with collection on a FrameStorage or a trainable memory.
        thread_safe = isinstance(perception, Perception) and not jointly
        background = thread_safe and agent.config.learns_meanwhile
        executor = create_background_executor(sequential=world.uses_torch_generator)
        with executor if background else nullcontext() as submit:
            trainer = AgentTrainer(collector, seed, submit, ramp)
            sensors = sorted(set(perception.get_sensor_names(modalities).values()))
            seeds, limit = get_episode_seeds(seed, SeedPurpose.AGENT), agent.config.episode_frames
            rollout = Rollout(world, trainer, sensors, seeds, action_repeat=repeat, max_steps=limit)
            scalers = [scaler for _, scaler in list_maskable_scalers(pipeline)]
            steps = rollout.iter_steps(
                monitor,
                until=lambda: collector.progress == 1,
                outputs=[agent.actor, memory, state, *scalers],
                on_restart=collector.replay.truncate_episodes,
            )
            with (
                select_matmul_backend(large=has_large_layers(agent.actor, memory)),
                monitor.show_progress("agent", agent.config.steps) as update_progress,
            ):
                for step in steps:
                    trainer.process_step(step, rollout.reset_idle_envs, monitor)
                    # In the loop, because the final checkpoint has the outputs but no frames.
                    if collector.progress == 1:
                        state.capture(agent, collector.replay.normalizer)
                        if storage and not agent.is_continued:
                            mask_unseen_values(pipeline, storage)
                    update_progress(collector.replay.added)
    return Policy(pipeline, agent, world.spec, repeat, memory=memory)


class AgentTrainer(Stateful):
    """A `RolloutActor` that acts through `collector` and updates its agent after each agent step.

    With `submit`, one step's updates run in the background during the next environment step.
    """

    state_attributes = "agent", "collector", "replay", "_rng", "_metrics", "_log_index", "_progress"

    def __init__(
        self,
        collector: Collector,
        seed: int,
        submit: SubmitFunction | None,
        ramp: UpdateRamp | None = None,
    ) -> None:
        self.agent, self.collector, self.replay = collector.agent, collector, collector.replay
        self._rng = np.random.default_rng([derive_seed(seed, SeedPurpose.AGENT), 1])
        self._submit, self._metrics, self._log_index = submit, MetricAverager(), 0
        self._ramp = ramp
        self._progress = 0.0  # Training progress before the latest stored agent step.
        self._wait_for_update: BackgroundTask | None = None

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Forward `observations` of `env_indices` to the collector."""
        self.collector.observe(env_indices, observations, first)

    def act(self, env_indices: Rows) -> Tensor:
        """Return exploration actions for `env_indices`, and submit any background update."""
        # The collector acts in every environment, including any that is waiting for its autoreset.
        actions = self.collector.act(np.arange(self.replay.worlds))
        actions = actions if len(actions) == len(env_indices) else actions[env_indices]
        if self._submit and self.replay.added:
            self._wait_for_update = self._submit(self._update_agent)
        return actions

    def process_step(self, step: Step, reset_envs: Callable[[], None], monitor: Monitor) -> None:
        """Store the transitions of `step`, update the agent and log metrics to `monitor`.

        The collector may call `reset_envs` to start new episodes before the update finishes.
        """
        collector, replay = self.collector, self.replay
        collector.encode_step(step, reset_envs)
        if self._wait_for_update:
            self._wait_for_update()
            self._wait_for_update = None
        collector.store_transitions(step)
        self._progress = collector.progress
        collector.progress = min(replay.added / self.agent.config.steps, 1)
        if not self._submit or collector.progress == 1:
            self._update_agent()
        for episode, env_index in zip(step.episodes, step.env_indices, strict=True):
            self._record_episode(episode, env_index)
        if (log_index := int(collector.progress * LOG_POINTS)) > self._log_index:
            self._log_index = log_index
            metrics = self._metrics.pop_means()
            if metrics and replay.normalizer:
                metrics["reward_unit"] = replay.reward_unit
            monitor.log(replay.added, metrics)

    def _update_agent(self) -> None:
        with self._ramp.scale_updates(self.replay.added) if self._ramp else nullcontext():
            metrics = self.agent.learn(self.replay, self._progress, self._rng)
        if trainer := self.collector.memory_trainer:
            check_finite_losses(losses := trainer.metrics.pop_means(), "memory", self.replay.added)
            self._metrics.add(losses)
            trainer.progress = self._progress
        check_finite_losses(metrics, "agent", self.replay.added)
        self._metrics.add(metrics)

    def _record_episode(self, episode: Episode, env_index: int) -> None:
        metrics = {"return": episode.total_reward, "frames": episode.frames}
        if (world := self.collector.world).task_names:
            metrics[f"return/{world.task_names[world.tasks[env_index]]}"] = episode.total_reward
        self._metrics.add(metrics | ({} if episode.won is None else {"win_rate": episode.won}))
