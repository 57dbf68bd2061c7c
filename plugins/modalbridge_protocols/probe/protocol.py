"""The glass-box probe of Guo et al. (2020)."""

import json
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

from ..observation_pipeline import train_observation_pipeline
from . import ProbeConfig

BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY, VALIDATION_INTERVAL = 256, 3e-3, 0.3, 200
LOSSES_FILE = "losses.json"


def fit_decoder(
    config: ProbeConfig,
    train: tuple[Tensor, Tensor],
    validation: tuple[Tensor, Tensor],
    cell_count: int,
    monitor: mb.Monitor,
) -> nn.Module:
    """Train an MLP from detached memory states to the logits of `cell_count` cells.

    `train` and `validation` are (states [batch, size], cell indices [batch]). Returns the frozen
    decoder with the lowest validation loss, since it can overfit to the training episodes.
    """
    (states, cells), scaler = train, mb.Scaler(train[0].shape[1:])
    scaler.fit(states := states.detach(), floor=0.01)
    decoder = nn.Sequential(scaler, mb.MLP(states.shape[1], config.hidden, cell_count))
    optimizer = mb.Adam(decoder.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    best, progress = deepcopy(decoder), SimpleNamespace(steps=0, best_loss=torch.inf)
    working = decoder, optimizer, progress
    for _ in monitor.resumable(lambda: progress.steps < config.steps, made=best, working=working):
        step, progress.steps = progress.steps, progress.steps + 1
        optimizer.rate = LEARNING_RATE * (1 - step / config.steps)
        indices = torch.randint(len(states), (BATCH_SIZE,))
        optimizer.zero_grad()
        F.cross_entropy(decoder(states[indices]), cells[indices]).backward()
        optimizer.step()
        if (config.steps - step) % VALIDATION_INTERVAL == 1:
            with torch.no_grad():
                loss = F.cross_entropy(decoder(validation[0]), validation[1]).item()
            if loss < progress.best_loss:
                progress.best_loss = loss
                best.load_state_dict(decoder.state_dict())
    return best.requires_grad_(False)


class Probe(mb.TransferProtocol):
    """Measures how long a frozen memory retains the position of an occluded object."""

    config: ProbeConfig

    def run(self, trial: mb.Trial) -> None:
        """Pretrain the memory, train the decoder, and report its test loss by occlusion length."""
        config, train = self.config, self.config.train
        trial.check_disk_space("protocol.pairs", config.pairs)
        pipeline = train_observation_pipeline(trial, train)
        if isinstance(pipeline.value, mb.Perception):
            trial.save_encoder(mb.Stored(pipeline.value, pipeline.key))
        memory = trial.train_memory(pipeline, train)
        pairs = trial.collect_test_pairs(train, config.sensor, config.pairs)

        def write_losses(directory: Path, monitor: mb.Monitor) -> None:
            states = mb.compute_hidden_states(memory.value, pipeline.value, pairs.value, train)
            with mb.use_torch_seed(trial.seed):
                losses = self._compute_test_losses(states, pairs.value, monitor)
            (directory / LOSSES_FILE).write_text(json.dumps(losses))

        inputs = {"of": [memory.key, pairs.key], **config.model_dump()}
        stored = trial.stage("probe", inputs, write_losses)
        losses = json.loads((stored.value / LOSSES_FILE).read_text())
        points = list(zip(config.unseen, losses, strict=True))
        trial.add_curve("Probe's loss (nats)", "frames since the object was seen", points)

    def _compute_test_losses(
        self, states: Tensor, pairs: mb.Pairs, monitor: mb.Monitor
    ) -> list[float | None]:
        """Return the test cross-entropy in nats for each of `config.unseen`, or None if no data."""
        cells, unseen = torch.tensor(pairs.state).long().T
        fold, seen = torch.from_numpy(np.cumsum(pairs.starts)) % 5, unseen >= 0
        train, validation, test = (mask & seen for mask in (fold > 1, fold == 1, fold == 0))
        if not (train.any() and validation.any()):
            raise mb.SettingError("protocol.pairs", "too few steps show the object. Increase it.")
        splits = [(states[mask], cells[mask]) for mask in (train, validation)]
        decoder = fit_decoder(self.config, splits[0], splits[1], int(cells.max()) + 1, monitor)
        losses = F.cross_entropy(decoder(states), cells, reduction="none")
        groups = [losses[test & (unseen == steps)] for steps in self.config.unseen]
        return [group.mean().item() if len(group) else None for group in groups]
