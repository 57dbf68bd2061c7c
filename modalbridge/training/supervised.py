"""The supervised training loop shared by encoders, decoders, memories and refitting."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..config.models import SupervisedConfig
from ..data.batch import Batch
from ..data.pairs import Pairs
from ..interfaces.encoder import MultimodalEncoder
from ..monitoring.metrics import MetricAverager
from ..monitoring.monitor import Monitor
from ..nn.devices import use_training_device
from ..nn.layers import autocast, use_torch_seed
from ..nn.matmul import has_large_layers, select_matmul_backend
from ..nn.optimizers import Adam, Group
from ..nn.tape import can_tape, taped
from ..utils.errors import check_finite_losses
from ..utils.seeds import SeedPurpose, derive_seed

LOG_EVERY = 100
WARM_UP_STEPS = 200
DECAY_FRACTION = 2 / 3

type BatchLoss = Callable[[Batch], dict[str, Tensor]]


@contextmanager
def use_training_context(
    device: str, seed: int, stream: int, *modules: nn.Module
) -> Iterator[tuple[torch.device, np.random.Generator]]:
    """Move `modules` to `device`, enable gradients, and seed torch from `seed`.

    Yields the device, and a generator for `seed` that is independent for each `stream`.
    """
    seed = derive_seed(seed, SeedPurpose.ENCODER)
    with use_training_device(device, *modules) as target, use_torch_seed(seed), torch.enable_grad():
        yield target, np.random.default_rng([seed, stream])


class Objective(NamedTuple):
    """A batch sampler and a loss. They may mutate only what is checkpointed: network and `rng`."""

    sample_batch: Callable[[float], tuple[Any, bool]]
    """Maps training progress in [0, 1] to a batch, and whether its losses may be taped."""
    compute_losses: Callable[[Any], dict[str, Tensor]]
    rng: np.random.Generator
    encoder: nn.Module | None = None
    """A network that the loss reads, which may differ from the trained one."""


def build_pair_objective(
    loss_fn: BatchLoss, encoder: MultimodalEncoder, pairs: Pairs, rng: np.random.Generator
) -> Objective:
    """Return an objective that applies `loss_fn` to batches of the training `pairs`.

    `encoder` sets the batch size and frame stacks, and `rng` draws the sample indices.
    """
    tapeable = can_tape(encoder)

    def sample_batch(progress: float) -> tuple[dict[str, Any], bool]:
        encoder.progress = progress
        indices = rng.integers(len(pairs.training), size=encoder.config.batch_size)
        indices = pairs.skip_partial_stacks(indices, encoder.opening)
        fields = vars(pairs.batch(indices[:, None], encoder.stacks))
        if tapeable and encoder.steady and pairs.has_all(indices, encoder.stacks).all():
            return fields | {"present": None}, True
        return fields, False

    def compute_losses(fields: dict[str, Any]) -> dict[str, Tensor]:
        # All-true masks are built here as constants, so that a tape can branch on them.
        present = fields["present"] or Batch.complete(fields["readings"]).present
        fields = fields | {"present": present}
        return loss_fn(Batch(**fields))

    return Objective(sample_batch, compute_losses, rng, encoder)


@dataclass(frozen=True)
class SupervisedTrainer:
    """Minimizes a sum of named losses over the parameter `groups` of `network`.

    Attributes:
        name: Label of the progress bar.
        total_metric: Metric name for the sum of the differentiable losses.
        table: Recipe table that an error about a non-finite loss names.
        max_grad_norm: Maximum L2 norm for gradient clipping, or None for no clipping.
    """

    name: str
    network: nn.Module
    groups: Sequence[Group]
    config: SupervisedConfig
    total_metric: str = "loss"
    table: str = "encoder"
    max_grad_norm: float | None = None

    def train(self, objective: Objective, monitor: Monitor) -> None:
        """Run `config.steps` gradient steps on `objective`, and log mean losses to `monitor`."""
        config, network = self.config, self.network
        averager = MetricAverager()
        options = {"beta2": config.adam_beta2, "weight_decay": config.weight_decay}
        optimizer = Adam(self.groups, 0, max_gradient=self.max_grad_norm, **options)

        def compute_gradients(data: Any) -> tuple[dict[str, bool], Tensor | None, list[Any]]:
            """Return each loss's `requires_grad`, the stacked losses, and their sum's gradients."""
            optimizer.zero_grad()
            with autocast(config.precision):
                losses = objective.compute_losses(data)
            # On samples that lack a modality, an encoder may have no differentiable loss.
            if differentiable := [loss for loss in losses.values() if loss.requires_grad]:
                torch.stack(differentiable).sum().backward()
            terms = {term: loss.requires_grad for term, loss in losses.items()}
            stacked = torch.stack(list(losses.values())).detach() if losses else None
            return terms, stacked, [p.grad for p in optimizer.parameters]

        watch = network, objective.encoder
        taped_fn = taped(compute_gradients, config.steps, watch=watch, ignore=["progress"])
        state, steps = SimpleNamespace(step=0), config.steps
        working = state, optimizer, averager, objective.rng
        with (
            select_matmul_backend(large=has_large_layers(network)),
            monitor.show_progress(self.name, config.steps) as update_progress,
        ):
            for _ in monitor.resumable(lambda: state.step < steps, made=network, working=working):
                state.step = step = state.step + 1
                data, tapeable = objective.sample_batch(step / config.steps)
                gradient_fn = taped_fn if tapeable else compute_gradients
                terms, stacked, gradients = gradient_fn(data)
                values = dict(zip(terms, [] if stacked is None else stacked.tolist(), strict=True))
                check_finite_losses(values, self.table, step)
                for parameter, gradient in zip(optimizer.parameters, gradients, strict=True):
                    parameter.grad = gradient
                optimizer.rate = compute_learning_rate(config, step)
                optimizer.step()
                total = sum(values[term] for term in terms if terms[term])
                averager.add({self.total_metric: total, **values})
                if step % LOG_EVERY == 0 or step == config.steps:
                    monitor.log(step, averager.pop_means())
                update_progress(step)
        optimizer.zero_grad()


def compute_learning_rate(config: SupervisedConfig, step: int) -> float:
    """Return the learning rate at `step`, from 1: constant, or with linear warm-up and decay."""
    if config.schedule == "constant":
        return config.learning_rate
    warm_up = step / min(WARM_UP_STEPS, config.steps / 10)
    decay = (config.steps - step + 1) / (config.steps * DECAY_FRACTION)
    return config.learning_rate * min(warm_up, 1, decay)
