"""Generalized advantage estimation and PopArt value normalization."""

import torch
from torch import Tensor, nn

SCALE_RANGE = 1e-4, 1e6


def compute_gae(td_errors: Tensor, ended: Tensor, decay: float) -> Tensor:
    """Compute GAE (Schulman et al., 2016): A_t = delta_t + decay A_{t+1} within an episode.

    Args:
        td_errors: One-step TD errors delta, [batch, time].
        ended: Whether the episode ended at each step, [batch, time].
        decay: The discount factor times lambda.
    """
    advantages, gae = torch.zeros_like(td_errors), torch.zeros_like(td_errors[:, 0])
    for t in reversed(range(td_errors.shape[1])):
        gae = advantages[:, t] = td_errors[:, t] + decay * gae * ~ended[:, t]
    return advantages


class PopArt(nn.Module):
    """A PopArt value head: V_i = s_i (w_i . x + b_i) + mu_i for task i (Hessel et al., AAAI 2019).

    Args:
        width: Number of input features.
        tasks: Number of tasks.
        rate: Step size of the moving averages of the first and second moments.
    """

    mean: Tensor
    square: Tensor

    def __init__(self, width: int, tasks: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.output = nn.Linear(width, tasks)
        # In float32, a large mean would cancel the variance in E[x^2] - E[x]^2.
        self.register_buffer("mean", torch.zeros(tasks, dtype=torch.float64))
        self.register_buffer("square", torch.ones(tasks, dtype=torch.float64))

    @property
    def scale(self) -> Tensor:
        """The standard deviation s of each task's targets, clamped to `SCALE_RANGE`."""
        low, high = SCALE_RANGE
        return (self.square - self.mean.square()).clamp(low**2, high**2).sqrt()

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        """Return the normalized values w_i . x + b_i of `features` [..., width] for each `task`."""
        outputs: Tensor = self.output(features)
        return outputs.gather(-1, task[..., None])[..., 0]

    def denormalize(self, values: Tensor, task: Tensor) -> Tensor:
        """Convert normalized `values` to reward units with the statistics of each `task`."""
        return (values * self.scale[task] + self.mean[task]).float()

    def normalize(self, values: Tensor, task: Tensor) -> Tensor:
        """Convert `values` in reward units to normalized units with the statistics of `task`."""
        return ((values - self.mean[task]) / self.scale[task]).float()

    @torch.no_grad()
    def update_statistics(self, targets: Tensor, task: Tensor) -> None:
        """Update the statistics of each `task` from `targets`, preserving every value V_i."""
        mean, scale = self.mean.clone(), self.scale
        targets, task = targets.double().flatten(), task.flatten()
        for old, new in ((self.mean, targets), (self.square, targets.square())):
            old.lerp_(old.scatter_reduce(0, task, new, "mean", include_self=False), self.rate)
        self.output.weight.mul_((scale / self.scale)[:, None])
        self.output.bias.copy_((scale * self.output.bias + mean - self.mean) / self.scale)
