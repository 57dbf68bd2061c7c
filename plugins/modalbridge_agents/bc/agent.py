"""Behavior cloning with an MLP actor."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

from . import BCConfig


def _compute_loss_weights(config: BCConfig, actions: mb.ActionSpec) -> Tensor:
    """Return the weight of each error in a chunk, flattened from [chunk, errors]. They sum to 1."""
    scales = torch.ones(1, dtype=torch.float64)
    if isinstance(actions, mb.ContinuousActions):
        ranges = torch.tensor(actions.high, dtype=torch.float64) - scales.new_tensor(actions.low)
        scales = torch.ones_like(ranges) if config.normalize_errors else ranges.square()
    weights = torch.outer(config.chunk_decay ** torch.arange(config.chunk).double(), scales)
    return (weights / weights.sum().clamp(min=1e-300)).flatten().float()


class CloningActor(nn.Module):
    """An MLP whose output is action logits, or a continuous action."""

    loss_weights: Tensor

    def __init__(self, config: BCConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__()
        self.discrete = isinstance(actions, mb.DiscreteActions)
        size = actions.count if isinstance(actions, mb.DiscreteActions) else len(actions.low)
        self.output_shape, size = (config.chunk, size), config.chunk * size
        self.trunk, width = inputs.trunk()
        self.network = mb.MLP(
            width, config.hidden, size, norm=config.norm, activation=config.activation
        )
        self.register_buffer("loss_weights", _compute_loss_weights(config, actions), False)
        with torch.no_grad():
            for weights in self.network[-1].parameters():
                weights.mul_(0.1)  # Small first gradients preserve a pretrained encoder.

    def predict(self, latents: Tensor) -> Tensor:
        """Return logits or unclamped actions, [batch, chunk, action_count or action_dim]."""
        output: Tensor = self.network(self.trunk(latents)).float()
        return torch.unflatten(output, 1, self.output_shape)

    def to_actions(self, output: Tensor) -> Tensor:
        """Return the most probable discrete actions of `output`, or its actions in [-1, 1]."""
        return output.argmax(dim=-1) if self.discrete else output.clamp(-1, 1)

    def forward(self, latents: Tensor) -> Tensor:
        """Return the first action of each chunk."""
        return self.to_actions(self.predict(latents)[:, 0])


class BC(mb.Student):
    """Minimizes the cross-entropy of discrete actions, or the squared error of continuous ones."""

    config: BCConfig
    actor: CloningActor

    def __init__(self, config: BCConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.actor = CloningActor(config, inputs, actions)

    def predict(self, latents: Tensor) -> Tensor:
        """Return the actor's logits or unclamped actions for `latents`."""
        return self.actor.predict(latents)[:, 0]

    def predict_chunk(self, latents: Tensor) -> Tensor:
        """Return the actions of the next `chunk` agent steps for `latents`."""
        return self.actor.to_actions(self.actor.predict(latents))

    def compute_losses(self, latents: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of each of `latents` against `labels`, [batch]."""
        output, chunk = self.actor.predict(latents).flatten(0, 1), self.config.chunk
        labels = labels.flatten(0, 1) if chunk > 1 else labels
        if self.actor.discrete:
            errors = F.cross_entropy(output, labels, reduction="none")
        else:
            # The actor clamps its output, so exceeding a label that is at a bound is no error.
            is_saturated = (labels.abs() >= 1) & (output * labels > 1)
            errors = (output - labels).masked_fill(is_saturated, 0).square()
        return (errors.view(len(latents), -1) * self.actor.loss_weights).sum(dim=1)

    def action_probabilities(self, latents: Tensor) -> Tensor | None:
        """Return probabilities [batch, actions] for `latents`, or None for continuous actions."""
        return self.predict(latents).softmax(dim=1) if self.actor.discrete else None
