"""Collection of a teacher's labels: on the states that a student visits, or on stored pairs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.models import DataConfig
from ..config.specs import ActionSpec, DiscreteActions
from ..data.actions import create_zero_actions, random_actions, to_world_actions
from ..data.batch import where_present
from ..data.demonstrations import Demonstrations
from ..data.pairs import CHUNK_SIZE, Pairs
from ..inference.policy import Policy
from ..interfaces.modality import Modality
from ..interfaces.world import Rows, World
from ..monitoring.monitor import Monitor
from ..nn.matmul import select_matmul_backend
from ..rollout.loop import Observations, Rollout
from ..teachers.base import Labels, Teacher
from ..utils.files import preallocate_file
from .disk_space import compute_pair_bytes, prepare_pair_storage
from .pair_collection import PairRecorder
from .student import StudentNetwork
from .student_actor import StudentActor


@dataclass
class LabelConverter:
    """Converts a teacher's outputs to a student's labels for `actions`.

    Discrete labels are probabilities: the teacher's own, or a softmax of its Q-values at
    `temperature` times their mean spread. They are one-hot if it has neither, or at temperature 0.
    """

    actions: ActionSpec
    temperature: float
    has_values: bool = False

    def select_outputs(self, labels: Labels) -> Tensor:
        """Return the output in `labels` that `convert_outputs` takes, as float32 [batch, size]."""
        if not isinstance(self.actions, DiscreteActions):
            return labels.actions
        if self.temperature and labels.probabilities is not None:
            return labels.probabilities
        if self.temperature and labels.values is not None:
            self.has_values = True
            return labels.values
        return F.one_hot(labels.actions, self.actions.count).float()

    def convert_outputs(self, outputs: Tensor) -> Tensor:
        """Return the labels of `outputs` [..., size], which should span many states."""
        if not self.has_values:
            return outputs
        # One scale for all states leaves the label flat where the action does not matter.
        advantages = outputs - outputs.amax(dim=-1, keepdim=True)
        spread = (-advantages).nan_to_num(posinf=0).mean().clamp(min=1e-12)
        return (advantages / (self.temperature * spread)).softmax(dim=-1)


@dataclass(frozen=True)
class LabelingSettings:
    """How `collect_demonstrations` acts and labels.

    Attributes:
        frames: The number of env steps to record.
        subsets: The modality subsets, of which the student observes one in each episode.
        random_share: The probability of a uniform random action at each agent step.
        temperature: As in `LabelConverter`.
    """

    frames: int
    subsets: Sequence[Sequence[str]]
    random_share: float
    temperature: float


class _LabelRecorder(PairRecorder):
    """Records pairs, and the teacher's output at each agent step, while it or a student acts."""

    state_attributes = (
        *PairRecorder.state_attributes,
        *("converter", "_teacher", "_student", "_is_recorded"),
    )

    def start_labeling(
        self,
        teacher: Teacher,
        student: Policy | None,
        settings: LabelingSettings,
        outputs: np.ndarray,
    ) -> None:
        """Write to `outputs` [pairs, 1 + size]: a flag for labeled steps, then the output."""
        count, self._outputs, self._settings = self.world.count, outputs, settings
        self.converter = LabelConverter(self._action_spec, settings.temperature)
        self._teacher, self._is_recorded = teacher.create_actor(count), np.zeros(count, bool)
        self._network = network = student and StudentNetwork(student)
        self._student = network and StudentActor(network, settings.subsets, count, self.rng)

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        self._is_recorded[env_indices] = self._cursor[env_indices] < self._end[env_indices]
        super().observe(env_indices, observations, first)
        self._teacher.observe(env_indices, observations, first)
        if self._student:
            self._student.observe(env_indices, observations, first)

    def act(self, env_indices: Rows) -> Tensor:
        labels, is_recorded = self._teacher.label(env_indices), self._is_recorded[env_indices]
        indices = self._cursor[env_indices[is_recorded]] - 1
        self._outputs[indices, 0] = 1
        self._outputs[indices, 1:] = self.converter.select_outputs(labels).numpy()[is_recorded]
        actions, count = labels.actions, len(env_indices)
        if self._student and self._network:
            features = self._student.compute_features(self._student.get_inputs(env_indices))[:, 0]
            actions = self._network.actor(features)
        explores = torch.from_numpy(self.rng.random(count) < self._settings.random_share)
        sampled = random_actions(self._action_spec, count, self.rng)
        self._action[env_indices] = actions = where_present(explores, sampled, actions)
        self._teacher.override_actions(env_indices, actions)
        if self._student:
            self._student.advance_step(env_indices, features, actions)
        return to_world_actions(self._action_spec, actions)


@torch.no_grad()
@select_matmul_backend(large=True)
def collect_demonstrations(
    world: World,
    modalities: Mapping[str, Modality],
    teacher: Teacher,
    student: Policy | None,
    settings: LabelingSettings,
    seeds: Sequence[int],
    directory: Path,
    monitor: Monitor,
) -> Demonstrations:
    """Record `modalities` in `directory`, and label each agent step with `teacher`.

    `student` acts in the episodes of `seeds`, or else the teacher does. Only the sensors of
    `modalities` and of `teacher` are read.
    """
    count, actions = settings.frames, world.spec.actions
    width = 1 + (actions.count if isinstance(actions, DiscreteActions) else len(actions.low))
    size = count * (compute_pair_bytes(modalities) + 8 * width)
    prepare_pair_storage(directory, monitor, size, "protocol.frames", "the labeled frames")
    blanks = {name: modality.blank_feature() for name, modality in modalities.items()}
    pairs = Pairs.allocate(
        count, blanks, create_zero_actions(actions), 0, directory, monitor.resumes
    )
    mode: Literal["r+", "w+"] = "r+" if monitor.resumes else "w+"
    outputs = np.lib.format.open_memmap(directory / "outputs.npy", mode, np.float32, (count, width))
    preallocate_file(directory / "outputs.npy")
    recorder = _LabelRecorder(
        pairs, modalities, world, DataConfig(), np.random.default_rng(seeds[0]), None
    )
    recorder.start_labeling(teacher, student, settings, outputs)
    sensors = {*teacher.sensors, *(x.sensor_name(name) for name, x in modalities.items())}
    repeat = world.config.action_repeat
    rollout = Rollout(world, recorder, sorted(sensors), seeds, action_repeat=repeat)
    with monitor.show_progress("label", count) as update_progress:
        for _ in rollout.iter_steps(monitor, until=recorder.is_full):
            update_progress(recorder.pair_count)
    indices = np.flatnonzero(outputs[:, 0])
    labels = recorder.converter.convert_outputs(torch.from_numpy(np.asarray(outputs[indices, 1:])))
    return Demonstrations(pairs, indices, labels.numpy())


@torch.no_grad()
def label_pairs(
    teacher: Policy, modalities: Collection[str], pairs: Pairs, stride: int, temperature: float
) -> Demonstrations:
    """Label every `stride`-th of the `pairs` that have `modalities`, on which `teacher` acts.

    The teacher must have no memory.
    """
    agent, pipeline = teacher.agent, teacher.controller.perception
    indices = np.flatnonzero(pairs.has_all(slice(None), modalities))[::stride]
    stacks = {name: pipeline.modalities[name].config.stack for name in modalities}
    converter, outputs = LabelConverter(agent.actions, temperature), []
    for chunk in np.array_split(indices, len(indices) // CHUNK_SIZE + 1):
        state = {f"frames/{x}": pairs.gather_frames(chunk, x, stack) for x, stack in stacks.items()}
        state |= {f"present/{x}": torch.ones(len(chunk), dtype=torch.bool) for x in stacks}
        z = pipeline(state)
        labels = Labels(agent.actor(z), agent.action_probabilities(z), agent.action_values(z))
        outputs.append(converter.select_outputs(labels))
    return Demonstrations(pairs, indices, converter.convert_outputs(torch.cat(outputs)).numpy())
