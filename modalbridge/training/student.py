"""Supervised training of a policy's encoder, memory and actor on action labels."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..data.batch import Batch, where_present
from ..data.demonstrations import Demonstrations
from ..inference.perception import Perception
from ..inference.policy import Policy
from ..interfaces.memory import History
from ..interfaces.student import Student
from ..monitoring.metrics import Callback
from ..monitoring.monitor import SILENT, Monitor
from ..nn.freezing import disable_gradients, restore_gradients, set_training_mode
from ..nn.optimizers import Group
from ..utils.errors import InputError
from .supervised import Objective, SupervisedTrainer, use_training_context

# A gradient step trains at most this many modality subsets, so that each gets a useful batch.
MAX_SUBSETS_PER_STEP = 4


class StudentNetwork(nn.Module):
    """The modules of `policy`, whose agent must be a `Student` on a `Perception`."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        perception, student = policy.controller.perception, policy.agent
        if not (isinstance(perception, Perception) and isinstance(student, Student)):
            raise InputError("A student policy requires a Perception and an agent such as `bc`.")
        self.perception, self.memory = perception, policy.controller.memory
        self.actor, self.student = student.actor, student

    @contextmanager
    def use_training_mode(self) -> Iterator[list[Group]]:
        """Unfreeze the modules inside the context, and yield their parameter groups."""
        encoder, lr_scale = self.perception.encoder, self.student.config.encoder_lr_scale
        groups = [Group(list(set_training_mode(self.actor).parameters()))]
        if lr_scale:
            groups.append(Group(list(restore_gradients(encoder)), lr_scale))
            set_training_mode(encoder)
        if self.memory:
            groups += set_training_mode(self.memory).groups()
        yield groups
        disable_gradients(encoder)
        self.eval()

    def invalidate_alignment(self) -> None:
        """Record that the student has trained, which changes the latent unless that is frozen."""
        self.perception.check = None
        self.perception.is_aligned &= not self.student.config.encoder_lr_scale

    def forward(self, batch: Batch, state: Tensor | None = None) -> Tensor:
        """Return the actor's inputs [batch, time, size]. A memory starts from `state`, or 0."""
        latents = self.perception.encode(batch)
        if self.memory is None:
            return latents
        assert batch.previous_actions is not None
        assert batch.starts is not None
        state = latents.new_zeros(len(latents), self.memory.size) if state is None else state
        states: Tensor = self.memory(History(latents, batch.previous_actions, batch.starts), state)
        return states


def copy_policy(policy: Policy) -> Policy:
    """Return a policy with its own copy of the networks of `policy`."""
    base = policy.controller
    perception, agent, memory = deepcopy((base.perception, policy.agent, base.memory))
    return Policy(perception, agent, policy.spec, base.action_repeat, base.fallback, memory)


def train_student(
    policy: Policy,
    demonstrations: Sequence[Demonstrations],
    subsets: Sequence[Collection[str]],
    *,
    device: str = "auto",
    seed: int = 0,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> Policy:
    """Return a copy of `policy` whose encoder, memory and actor are trained end to end to imitate.

    Args:
        policy: A `Perception`, an optional memory and a `Student`, whose config sets the optimizer.
            A memory trains on windows of `memory.config.length` that start from a zero state.
        demonstrations: The labeled frames, which are sampled uniformly.
        subsets: The modality subsets to learn. Each sample or window observes one of them.
        device: Training device: "auto", "cpu" or a CUDA device.
        seed: Seed of all random draws.
        monitor: Receives progress and metrics, and saves checkpoints.
        callback: Receives each `MetricsEvent`, and stops the stage by returning False.
    """
    monitor = monitor.with_callback(callback, "student", seed)
    network = StudentNetwork(policy := copy_policy(policy))
    student, perception = network.student, network.perception
    if not (subsets and (demonstrations := [x for x in demonstrations if len(x)])):
        raise InputError("train_student requires a modality subset and a labeled frame.")
    for subset in subsets:
        perception.get_sensor_names(subset)
        if missing := {m for x in demonstrations for m in subset if m not in x.pairs.features}:
            raise InputError(f"The demonstrations lack the modalities {sorted(missing)}.")
    length = min(network.memory.config.length, *map(len, demonstrations)) if network.memory else 1
    stacks = [{name: perception.stacks[name] for name in sorted(subset)} for subset in subsets]

    def compute_losses(parts: list[dict[str, Any]]) -> dict[str, Tensor]:
        losses = {}
        for part in parts:
            batch, valid = _build_batch(part)
            errors = student.compute_losses(network(batch).flatten(0, 1), part["labels"])
            errors = errors if valid is None else where_present(valid.flatten(), errors)
            losses[f"imitation/{'+'.join(batch.names)}"] = errors.mean() / len(parts)
        return losses

    config, stream = student.config, 5 + len(demonstrations)
    with (
        use_training_context(device, seed, stream, network) as (torch_device, rng),
        network.use_training_mode() as groups,
    ):
        sources = [replace(x, pairs=x.pairs.to(torch_device)) for x in demonstrations]
        sampler = _WindowSampler(sources, stacks, config.batch_size, length, rng)
        options: dict[str, Any] = {"table": "agent", "max_grad_norm": config.max_grad_norm}
        trainer = SupervisedTrainer("student", network, groups, config, **options)
        trainer.train(Objective(sampler.sample_parts, compute_losses, rng), monitor)
    network.invalidate_alignment()
    return policy


def _build_batch(part: Mapping[str, Any]) -> tuple[Batch, Tensor | None]:
    """Return the batch of a sampled `part`, and a mask of its steps that have any modality."""
    readings, present, valid = part["readings"], part["present"], None
    if present is None:  # All-true masks are built here as constants, which a tape can branch on.
        present = Batch.complete(readings).present
    else:
        # A batch requires a modality in every sample, so a step with none gets zero frames.
        valid = torch.stack(list(present.values())).any(dim=0)
        readings = {name: where_present(present[name], x) for name, x in readings.items()}
        present = {name: mask | ~valid for name, mask in present.items()}
    return Batch(readings, present, part["previous_actions"], part["starts"]), valid


@dataclass(frozen=True)
class _WindowSampler:
    """Samples windows of `length` agent steps, and divides `batch_size` among modality subsets."""

    sources: Sequence[Demonstrations]
    stacks: Sequence[Mapping[str, int]]
    batch_size: int
    length: int
    rng: np.random.Generator

    @cached_property
    def _window_starts(self) -> dict[tuple[str, ...], list[NDArray[np.int64]]]:
        """By subset and source, the windows whose first step has the whole subset, if any has."""
        starts = {}
        for names in map(tuple, self.stacks):
            firsts = [(x, x.indices[: len(x) - self.length + 1]) for x in self.sources]
            masks = [source.pairs.has_all(indices, names) for source, indices in firsts]
            is_absent = not any(mask.any() for mask in masks)
            starts[names] = [np.flatnonzero(mask | is_absent) for mask in masks]
        return starts

    def sample_parts(self, progress: float) -> tuple[list[dict[str, Any]], bool]:
        """Return one part of a batch per sampled subset, and whether their loss may be taped."""
        stacks, rng = self.stacks, self.rng
        if len(stacks) > MAX_SUBSETS_PER_STEP:
            stacks = [stacks[i] for i in rng.permutation(len(stacks))[:MAX_SUBSETS_PER_STEP]]
        window_count = max(self.batch_size // (len(stacks) * self.length), 1)
        parts = [self._sample_part(subset, window_count) for subset in stacks]
        is_static = stacks is self.stacks and self.length == 1
        return parts, is_static and all(part["present"] is None for part in parts)

    def _sample_part(self, stacks: Mapping[str, int], window_count: int) -> dict[str, Any]:
        candidates = self._window_starts[tuple(stacks)]
        sizes = np.array(list(map(len, candidates)))
        counts = self.rng.multinomial(window_count, sizes / sizes.sum())
        windows = []
        for source, starts, count in zip(self.sources, candidates, counts, strict=True):
            steps = self.rng.choice(starts, (count, 1)) + np.arange(self.length)
            windows += [(source, steps, source.indices[steps])] if count else []

        def concatenate_arrays(arrays: list[NDArray[Any]]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(self.sources[0].pairs.device)

        readings, present = {}, {}
        for name, stack in stacks.items():
            frames = [x.pairs.gather_frames(indices, name, stack) for x, _, indices in windows]
            readings[name] = torch.cat(frames)
            present[name] = concatenate_arrays([x.pairs.present[name][i] for x, _, i in windows])
        actions = [x.pairs.previous_actions[indices] for x, _, indices in windows]
        labels = concatenate_arrays([x.labels[steps] for x, steps, _ in windows])
        return {
            "readings": readings,
            "present": None if all(mask.all() for mask in present.values()) else present,
            "previous_actions": concatenate_arrays(actions),
            "starts": concatenate_arrays([x.starts[steps] for x, steps, _ in windows]),
            "labels": labels.flatten(0, 1),
        }
