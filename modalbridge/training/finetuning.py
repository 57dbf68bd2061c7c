"""PPO fine-tuning of a student with an asymmetric critic (after Pinto et al., RSS 2018)."""

from collections.abc import Collection, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from ..config.finetuning import FinetuneConfig
from ..config.specs import DiscreteActions
from ..data.actions import to_world_actions
from ..inference.env_states import EnvStates, create_full_masks
from ..inference.observation_pipeline import ObservationPipeline, State
from ..inference.policy import Policy
from ..interfaces.inputs import Inputs
from ..interfaces.world import Rows, World
from ..monitoring.metrics import MetricAverager
from ..monitoring.monitor import Monitor
from ..nn.devices import get_training_device
from ..nn.layers import MLP
from ..nn.matmul import has_large_layers, select_matmul_backend
from ..nn.optimizers import Adam, Group
from ..nn.state import Stateful
from ..nn.values import PopArt, compute_gae
from ..rollout.loop import Observations, Rollout, Step
from ..teachers.base import Teacher
from ..utils.errors import check_finite_losses
from .agent import LOG_POINTS
from .labeling import LabelConverter
from .student import StudentNetwork, copy_policy
from .student_actor import StudentActor
from .supervised import use_training_context

POPART_RATE = 0.03


class AsymmetricCritic(nn.Module):
    """A value network on privileged `inputs` and on `student_size` features of the student.

    The student's features are necessary, because its future actions depend on its memory.
    """

    def __init__(self, inputs: Inputs, student_size: int, hidden: list[int], tasks: int) -> None:
        super().__init__()
        self.trunk, width = inputs.trunk()
        self.network = MLP(width + student_size, hidden)
        self.head = PopArt(self.network.width, tasks, POPART_RATE)

    def forward(self, privileged: Tensor, features: Tensor, task: Tensor) -> Tensor:
        """Return normalized values [batch] for the task indices `task`."""
        joined = torch.cat([self.trunk(privileged), features], dim=1)
        values: Tensor = self.head(self.network(joined), task)
        return values


def compute_clipped_losses(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's loss per sample (Schulman et al., 2017): -min(r A, clamp(r, 1 - clip, 1 + clip) A)."""
    ratios = log_ratios.exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


class _Finetuner(Stateful):
    """A `RolloutActor` that samples the student's actions, and updates it after each rollout."""

    state_attributes = (
        *("rollout_index", "metrics", "_actor", "_teacher", "_converter", "_privileged", "_steps"),
        *("_critic", "_critic_optimizer", "_optimizer", "_rng"),
    )

    def __init__(
        self,
        config: FinetuneConfig,
        network: StudentNetwork,
        groups: list[Group],
        subsets: Sequence[Collection[str]],
        teacher: Teacher,
        converter: LabelConverter,
        pipeline: ObservationPipeline,
        modalities: Collection[str],
        world: World,
        rng: np.random.Generator,
    ) -> None:
        self._config, self._network, self._pipeline, self._rng = config, network, pipeline, rng
        self._device, self._actions = get_training_device(), world.spec.actions
        self._actor = StudentActor(network, subsets, world.count, rng)
        self._teacher, self._converter = teacher.create_actor(world.count), converter
        initial_state = pipeline.create_initial_state(world.count, modalities)
        self._privileged = EnvStates(initial_state, self._device)
        self._privileged_sensors = set(pipeline.get_sensor_names(modalities).values())
        self.sensors = self._actor.sensors | self._privileged_sensors
        self.sensors.update(teacher.sensors if config.imitation_weight else [])
        self._tasks = torch.as_tensor(world.tasks, dtype=torch.int64, device=self._device)
        size = network.student.inputs.size + len({x for subset in subsets for x in subset})
        arguments = pipeline.inputs, size, config.critic_hidden, int(world.tasks.max()) + 1
        self._critic = AsymmetricCritic(*arguments).to(self._device)
        max_norm = network.student.config.max_grad_norm
        self._optimizer = Adam(groups, config.learning_rate, max_gradient=max_norm)
        self._critic_optimizer = Adam(self._critic.parameters(), config.critic_learning_rate)
        self.rollout_index, self.metrics = 0, MetricAverager()
        self._steps: list[State] = []

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Pass `observations` to the student, the critic and the teacher."""
        self._actor.observe(env_indices, observations, first)
        readings = {x: observations[x].to(self._device) for x in self._privileged_sensors}
        state = self._privileged.get(env_indices, first)
        state = self._pipeline.observe(readings, create_full_masks(readings), state)
        self._privileged.set(env_indices, state)
        if self.rollout_index < self._config.labeled_rollout_count:
            self._teacher.observe(env_indices, observations, first)

    def _evaluate_envs(self, env_indices: Rows) -> State:
        """Return the student's inputs, the critic's inputs and the value, each [batch, 1, ...]."""
        step = self._actor.get_inputs(env_indices)
        step["features"] = self._actor.compute_features(step)
        step["privileged"] = self._pipeline(self._privileged.get(env_indices))[:, None]
        step["task"] = self._tasks[env_indices][:, None]
        values = self._critic.head.denormalize(self._compute_values(step), step["task"].flatten())
        return step | {"value": values[:, None]}

    def _compute_values(self, steps: State) -> Tensor:
        features = torch.cat([steps["features"], steps["subset"].float()], dim=-1).flatten(0, 1)
        privileged, task = steps["privileged"].flatten(0, 1), steps["task"].flatten()
        return self._critic.forward(privileged, features, task)

    def _build_distribution(self, output: Tensor) -> Distribution:
        if isinstance(self._actions, DiscreteActions):
            return Categorical(logits=output, validate_args=False)
        return Independent(Normal(output, self._config.noise, validate_args=False), 1)

    def _sample_actions(self, output: Tensor) -> Tensor:
        """Sample from `_build_distribution(output)` with `rng`, which no device affects."""
        if isinstance(self._actions, DiscreteActions):
            return (output + output.new_tensor(self._rng.gumbel(size=output.shape))).argmax(dim=1)
        return output + output.new_tensor(self._rng.normal(0, self._config.noise, output.shape))

    def act(self, env_indices: Rows) -> Tensor:
        """Sample and record an action for every env, and return those of `env_indices`."""
        active_indices, env_indices = env_indices, np.arange(len(self._tasks))
        step = self._evaluate_envs(env_indices)
        output = self._network.student.predict(features := step["features"][:, 0])
        distribution, sample = self._build_distribution(output), self._sample_actions(output)
        step["sample"], step["log_prob"] = sample[:, None], distribution.log_prob(sample)[:, None]
        actions = (sample.clamp(-1, 1) if sample.is_floating_point() else sample).cpu()
        self._actor.advance_step(env_indices, features, actions)
        if self.rollout_index < self._config.labeled_rollout_count:
            outputs = self._converter.select_outputs(self._teacher.label(env_indices))
            step["labels"] = outputs[:, None].to(self._device)
            self._teacher.override_actions(env_indices, actions)
        self._steps.append(step)
        return to_world_actions(self._actions, actions[active_indices])

    def process_step(self, outcome: Step) -> None:
        """Record `outcome`, and train if the rollout is complete."""
        config, step, device = self._config, self._steps[-1], self._device
        step["reward"] = torch.from_numpy(outcome.reward).float().to(device)[:, None]
        is_last = len(self._steps) == config.horizon
        ended = outcome.terminated | outcome.truncated | is_last
        step["ended"] = torch.from_numpy(ended).to(device)[:, None]
        # A sequence that stops without terminating bootstraps from its final observation.
        if len(indices := np.flatnonzero(ended & ~outcome.terminated)):
            step["reward"][indices] += config.discount * self._evaluate_envs(indices)["value"]
        if (sources := outcome.sources) is not None:  # Idle envs get an advantage of 0.
            idle = np.flatnonzero(sources != np.arange(len(sources)))
            step["reward"][idle], step["ended"][idle] = step["value"][idle].float(), True
        for episode in outcome.episodes:
            wins = {} if episode.won is None else {"win_rate": episode.won}
            self.metrics.add({"return": episode.total_reward, "frames": episode.frames, **wins})
        if is_last:
            self._train({key: torch.cat([x[key] for x in self._steps], dim=1) for key in step})
            self._steps.clear()
            self.rollout_index += 1

    def discard_steps(self) -> None:
        """Restart the current rollout, whose episodes cannot continue."""
        self._steps.clear()

    def _train(self, steps: State) -> None:
        config, head = self._config, self._critic.head
        next_values = steps["value"].roll(-1, dims=1) * ~steps["ended"]
        td_errors = steps["reward"] + config.discount * next_values - steps["value"]
        advantages = compute_gae(td_errors, steps["ended"], config.discount * config.gae_lambda)
        head.update_statistics(returns := advantages + steps["value"], steps["task"])
        steps["returns"] = head.normalize(returns, steps["task"])
        advantages = (advantages / head.scale[steps["task"]]).float()
        steps["advantages"] = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        if "labels" in steps:
            steps["labels"] = self._converter.convert_outputs(steps["labels"])
        if self._network.memory is None:
            steps = {key: value.flatten(0, 1)[:, None] for key, value in steps.items()}
        count = len(steps["value"])
        batch_count = min(max(config.rollout_size // config.batch_size, 1), count)
        for _ in range(config.epochs):
            for indices in np.array_split(self._rng.permutation(count), batch_count):
                self._update_networks({key: value[indices] for key, value in steps.items()})

    @torch.enable_grad()
    def _update_networks(self, steps: State) -> None:
        config, optimizers = self._config, [self._critic_optimizer]
        losses = {"value": (self._compute_values(steps) - steps["returns"].flatten()).square()}
        if (index := self.rollout_index - config.warm_up_count) >= 0:
            progress = index / (config.rollout_count - config.warm_up_count)
            self._optimizer.rate = config.learning_rate * (1 - progress)
            optimizers.append(self._optimizer)
            losses |= self._compute_student_losses(steps, progress)
        means = {name: loss.mean() for name, loss in losses.items()}
        metrics = {name: mean.item() for name, mean in means.items()}
        check_finite_losses(metrics, "protocol.finetune", self.rollout_index * config.rollout_size)
        self.metrics.add(metrics)
        torch.stack(list(means.values())).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def _compute_student_losses(self, steps: State, progress: float) -> dict[str, Tensor]:
        config, features = self._config, self._actor.compute_features(steps).flatten(0, 1)
        distribution = self._build_distribution(self._network.student.predict(features))
        log_ratios = (
            distribution.log_prob(steps["sample"].flatten(0, 1)) - steps["log_prob"].flatten()
        )
        advantages = steps["advantages"].flatten()
        losses = {"policy": compute_clipped_losses(log_ratios, advantages, config.clip)}
        if config.entropy:
            losses["entropy"] = -config.entropy * distribution.entropy()
        if "labels" in steps:
            weight = config.imitation_weight * (1 - progress / config.imitation_fraction)
            labels = steps["labels"].flatten(0, 1)
            losses["imitation"] = weight * self._network.student.compute_losses(features, labels)
        return losses


def finetune_student(
    policy: Policy,
    world: World,
    subsets: Sequence[Collection[str]],
    teacher: Teacher,
    critic_inputs: tuple[ObservationPipeline, Collection[str]],
    config: FinetuneConfig,
    *,
    temperature: float,
    seeds: Sequence[int],
    device: str,
    seed: int,
    monitor: Monitor,
) -> Policy:
    """Return a copy of the student `policy` after PPO in `world`, on one of `subsets` per episode.

    `critic_inputs` is the pipeline and the modalities of the critic's privileged observations. The
    labels of `teacher`, at `temperature`, enter a decaying imitation loss. Episodes use `seeds`.
    """
    network = StudentNetwork(policy := copy_policy(policy))
    pipeline, modalities = deepcopy(critic_inputs)  # The teacher's own stays on the CPU.
    with (
        use_training_context(device, seed, 5, network, pipeline) as (_, rng),
        network.use_training_mode() as groups,
        select_matmul_backend(large=has_large_layers(network)),
        monitor.show_progress("finetune", config.rollout_count) as update_progress,
        torch.no_grad(),
    ):
        network.eval()  # Probability ratios require the same function in rollouts and updates.
        converter = LabelConverter(world.spec.actions, temperature)
        arguments = subsets, teacher, converter, pipeline, modalities, world, rng
        tuner = _Finetuner(config, network, groups, *arguments)
        repeat, log_period = world.config.action_repeat, config.rollout_count // LOG_POINTS + 1
        rollout = Rollout(world, tuner, sorted(tuner.sensors), seeds, action_repeat=repeat)
        steps = rollout.iter_steps(
            monitor,
            until=lambda: tuner.rollout_index == config.rollout_count,
            outputs=network,
            on_restart=tuner.discard_steps,
        )
        for step in steps:
            previous_index = tuner.rollout_index
            tuner.process_step(step)
            if (index := tuner.rollout_index) > previous_index:
                if index % log_period == 0 or index == config.rollout_count:
                    monitor.log(index * config.rollout_size, tuner.metrics.pop_means())
                update_progress(index)
    return policy
