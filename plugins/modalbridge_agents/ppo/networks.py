"""PPO's actor and critic."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Beta, Categorical, Distribution, Independent

import modalbridge as mb

from ..networks import build_mlp
from . import PPOConfig

EPSILON = 1e-6
# The exploration noise has a standard deviation of 0.1, and an action of 1 becomes 0.97.
CLONED_CONCENTRATION = 50


class StochasticActor(nn.Module):
    """A categorical policy, or a Beta policy whose continuous actions need no clipping."""

    def __init__(self, config: PPOConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__()
        self.discrete = isinstance(actions, mb.DiscreteActions)
        size = actions.count if isinstance(actions, mb.DiscreteActions) else 2 * len(actions.low)
        self.trunk, width = inputs.trunk()
        self.network = build_mlp(config, width, size)
        with torch.no_grad():
            for weights in self.network[-1].parameters():
                weights.mul_(0.01)  # Start with a near-zero output, which favors no action.

    def compute_params(self, latents: Tensor) -> Tensor:
        """Return logits [batch, actions], or Beta concentrations [batch, 2 * action_dim]."""
        output: Tensor = self.network(self.trunk(latents)).float()
        return output if self.discrete else 1 + F.softplus(output)

    def forward(self, latents: Tensor) -> Tensor:
        """Return the most probable discrete action, or the mean continuous action in [-1, 1]."""
        if self.discrete:
            return self.compute_params(latents).argmax(dim=1)
        alpha, beta = self.compute_params(latents).chunk(2, dim=1)
        return (alpha - beta) / (alpha + beta)

    def sample_actions(self, latents: Tensor, rng: np.random.Generator) -> Tensor:
        """Sample one action for each of `latents` with `rng`, and return them on the CPU."""
        params = self.compute_params(latents).cpu().numpy()
        if self.discrete:
            return torch.from_numpy((params + rng.gumbel(size=params.shape)).argmax(axis=1))
        return torch.from_numpy(2 * rng.beta(*np.split(params, 2, axis=1)) - 1).float()

    def convert_cloned_weights(self, weights: dict[str, Tensor], chunk: int) -> dict[str, Tensor]:
        """Convert the `weights` of an MLP that outputs a `chunk` of logits or of actions a.

        The Beta's concentrations become c (1 + a) and c (1 - a), so that its mean is the first a.
        """
        prefix, scale = f"network.{len(self.network) - 1}", CLONED_CONCENTRATION
        weight, bias = (weights[f"{prefix}.{x}"].chunk(chunk)[0] for x in ("weight", "bias"))
        if not self.discrete:
            weight = scale * torch.cat([weight, -weight])
            bias = scale * torch.cat([1 + bias, 1 - bias]) - 1
        return weights | {f"{prefix}.weight": weight, f"{prefix}.bias": bias}

    def build_distribution(self, params: Tensor) -> Distribution:
        """Build the action distribution from `params`, the output of `compute_params`."""
        if self.discrete:
            return Categorical(logits=params, validate_args=False)
        alpha, beta = params.chunk(2, dim=1)
        return Independent(Beta(alpha, beta, validate_args=False), 1)

    def to_support(self, actions: Tensor) -> Tensor:
        """Map continuous `actions` from [-1, 1] to the Beta support (0, 1); keep discrete ones."""
        return actions if self.discrete else ((actions + 1) / 2).clamp(EPSILON, 1 - EPSILON)


class TaskCritic(nn.Module):
    """A value network with one output per task. The actor never receives the task index."""

    def __init__(self, config: PPOConfig, inputs: mb.Inputs, task_count: int) -> None:
        super().__init__()
        self.precision = config.precision
        self.trunk, width = inputs.trunk()
        self.network = build_mlp(config, width, None)
        self.head = mb.PopArt(self.network.width, task_count, config.popart_rate)

    def forward(self, latents: Tensor, task: Tensor) -> Tensor:
        """Return normalized values [batch] for `latents` and task indices `task` [batch]."""
        with mb.autocast(self.precision):
            features = self.network(self.trunk(latents))
        values: Tensor = self.head(features.float(), task)
        return values
