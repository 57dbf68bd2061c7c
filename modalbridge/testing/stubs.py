"""Minimal stub plugins of each kind, used as collaborators of the plugin under test."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import modalbridge as mb

# a and b have the same shape, so swapping them raises no shape error.
SENSORS = {
    name: mb.SensorSpec(shape=shape, dtype="float32")
    for name, shape in {"a": (4,), "b": (4,), "c": (2, 3)}.items()
}
ACTIONS = mb.DiscreteActions(count=3)
# The probe target: a cell index, and the env steps since the object was last visible.
PROBE_SENSOR = {"object": mb.SensorSpec(shape=(2,), dtype="int64")}
EPISODE_STEPS = 8
TRUNK_WIDTH = 9


class StubWorldConfig(mb.WorldConfig):
    """Config of the stub world."""

    def spec(self) -> mb.WorldSpec:
        """Return three vector sensors, the probe sensor and three discrete actions."""
        return mb.WorldSpec(sensors=SENSORS | PROBE_SENSOR, actions=ACTIONS)


class StubWorld(mb.World):
    """Actions rotate an angle, each sensor encodes it differently, and the reward is its cosine."""

    def __init__(self, config: mb.WorldConfig, count: int) -> None:
        super().__init__(config, count)
        self.angle, self.step_count = np.zeros((2, count))

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Sample the initial angle of each env in `rows` from its seed."""
        self.angle[rows] = [np.random.default_rng(seed).uniform(-3, 3) for seed in seeds]
        self.step_count[rows] = 0

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Rotate the angles by `actions`, and truncate after `EPISODE_STEPS` env steps."""
        self.angle[rows] += 0.3 * actions - 0.2
        self.step_count[rows] += 1
        truncated = self.step_count[rows] >= EPISODE_STEPS
        return mb.Outcome(np.cos(self.angle[rows]), np.zeros_like(truncated), truncated)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Return the observations of `sensor`, [len(rows), *shape]."""
        if sensor in PROBE_SENSOR:
            target = np.stack([self.angle[rows] % 3, self.step_count[rows] % 4], axis=1)
            return target.astype(np.int64)
        shape = SENSORS[sensor].shape
        phases: NDArray[Any] = self.angle[rows, None] + np.arange(math.prod(shape)) + ord(sensor)
        return np.asarray(np.sin(phases), np.float32).reshape(-1, *shape)


class StubModality(mb.Modality):
    """Standardized features with MLP networks and a squared reconstruction error."""

    def __init__(self, config: mb.ModalityConfig, sensor: mb.SensorSpec) -> None:
        super().__init__(config, sensor)
        self.scaler = mb.Scaler(sensor.shape)
        self.shape = torch.Size([config.stack, *sensor.shape])

    def features(self, raw: Tensor) -> Tensor:
        """Cast `raw` to float32."""
        return raw.float()

    def fit(self, features: Tensor) -> None:
        """Fit the mean and standard deviation of `features`."""
        self.scaler.fit(features)

    def scale(self, frames: Tensor) -> Tensor:
        """Standardize `frames`, [batch, stack, *feature]."""
        return self.scaler.forward(frames)

    def trunk(self) -> tuple[nn.Module, int]:
        """Build an MLP over the flattened frames, and return it with its output width."""
        return self.dense_trunk(self.shape.numel())

    def decoder(self, latent_dim: int) -> nn.Module:
        """Build an MLP from [batch, latent_dim] to flattened, standardized frames."""
        return self.dense_decoder(latent_dim, self.shape.numel())

    def error(self, prediction: Tensor, frames: Tensor) -> Tensor:
        """Return the summed squared error of `prediction` against scaled `frames`, [batch]."""
        return (prediction.float() - self.scale(frames).flatten(1)).square().sum(dim=1)

    def expected(self, prediction: Tensor) -> Tensor:
        """Convert `prediction` to unscaled frames, [batch, stack, *feature]."""
        scaled = torch.unflatten(prediction.float(), 1, self.shape)
        return scaled * self.scaler.spread + self.scaler.shift


class StubEncoder(mb.MultimodalEncoder):
    """An autoencoder whose latent is the mean of the per-modality latents."""

    def __init__(self, config: mb.EncoderConfig, modalities: Mapping[str, mb.Modality]) -> None:
        super().__init__(config, modalities)
        networks = {}
        for name, modality in self.modalities.items():
            trunk, width = modality.trunk()
            networks[name] = nn.Sequential(trunk, nn.Linear(width, config.latent_dim))
        decoders = {name: x.decoder(config.latent_dim) for name, x in self.modalities.items()}
        self.networks, self.decoders = mb.Named(networks), mb.Named(decoders)

    def latent(self, batch: mb.Batch) -> Tensor:
        """Average the latents of the modalities present in `batch`: [batch, time, latent_dim]."""
        latents = [self.through(self.networks[name], name, batch) for name in batch.names]
        return torch.stack(latents).sum(dim=0) / batch.mask.sum(dim=0)[..., None]

    def losses(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Return the reconstruction loss of each modality in `batch`."""
        latent, losses = self.latent(batch), {}
        for name in batch.names:
            mask = batch.present[name]
            prediction = self.decoders[name](latent[mask])
            errors = self.modalities[name].error(prediction, batch.readings[name][mask])
            losses[name] = errors.sum() / mask.numel()
        return losses

    def decode(self, name: str, latent: Tensor) -> Tensor:
        """Apply the decoder of modality `name` to `latent`, [batch, latent_dim]."""
        prediction: Tensor = self.decoders[name](latent)
        return prediction


class TrunkFactory:
    """A spy for `Inputs.new_trunk` that records each trunk's initial weights."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.initial_weights: dict[nn.Linear, Tensor] = {}

    def __call__(self) -> tuple[nn.Module, int]:
        trunk = nn.Linear(self.size, TRUNK_WIDTH)
        self.initial_weights[trunk] = trunk.weight.detach().clone()
        return trunk, TRUNK_WIDTH


class StubMemoryConfig(mb.MemoryConfig):
    """Config of the stub memory, which has an auxiliary loss."""

    has_losses: ClassVar[bool] = True


class StubMemory(mb.Memory):
    """An exponentially decaying sum of embedded inputs, trained to reconstruct the inputs."""

    def __init__(self, config: mb.MemoryConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.trunk, self.size = inputs.trunk()
        self.write = nn.Linear(self.size + self.action_size, self.size)
        self.read = nn.Linear(self.size, inputs.size)

    def embed_inputs(self, history: mb.History) -> Tensor:
        """Embed the inputs and previous actions of `history` as [batch, time, size]."""
        features = self.trunk(history.inputs.flatten(0, 1)).unflatten(0, history.starts.shape)
        combined = torch.cat([features.float(), self.action_codes(history)], dim=-1)
        return torch.tanh(self.write(combined).float())

    def reset_state(self, state: Tensor, starts: Tensor) -> Tensor:
        """Zero `state`, [batch, size], where the mask `starts`, [batch, 1], is true."""
        return state.masked_fill(starts, 0)

    def forward(self, history: mb.History, state: Tensor) -> Tensor:
        """Unroll `history` from `state`, and return the states, [batch, time, size]."""
        states = []
        for t, embedding in enumerate(self.embed_inputs(history).unbind(1)):
            state = embedding + self.reset_state(state, history.starts[:, t, None]) / 2
            states.append(state)
        return torch.stack(states, dim=1)

    def losses(self, history: mb.History, states: Tensor) -> dict[str, Tensor]:
        """Return the mean squared error of reconstructing `history.inputs` from `states`."""
        return {"inputs": (self.read(states).float() - history.inputs).square().mean()}


class GreedyActor(nn.Module):
    """An actor that selects the action with the highest predicted reward."""

    def __init__(self, inputs: mb.Inputs) -> None:
        super().__init__()
        trunk, width = inputs.trunk()
        self.rewards = nn.Sequential(trunk, nn.Linear(width, ACTIONS.count))

    def forward(self, latents: Tensor) -> Tensor:
        """Map `latents`, [batch, size], to action indices, [batch]."""
        return torch.argmax(self.rewards(latents), dim=1)


class StubAgentConfig(mb.AgentConfig):
    """Config of the stub agent, which supports joint training with a memory."""

    trains_jointly: ClassVar[bool] = True


class StubAgent(mb.Agent):
    """A contextual bandit that regresses each action's immediate reward."""

    actor: GreedyActor

    def __init__(self, config: mb.AgentConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.actor = GreedyActor(inputs)
        self.optimizer = torch.optim.SGD(self.actor.parameters(), lr=0.05)

    def explore(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Sample one uniformly random action per latent from `rng`."""
        return mb.random_actions(self.actions, len(latents), rng)

    def learn(
        self, replay: mb.Replay, progress: float, rng: np.random.Generator
    ) -> dict[str, float]:
        """Take one SGD step on 16 transitions from `replay`, and return the loss."""
        with replay.sampling(16, 1, 0.0, rng) as sample:
            predicted = self.actor.rewards(sample.latent).gather(1, sample.action[:, None])[:, 0]
            loss = (predicted - sample.reward).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return {"loss": loss.item()}
