"""Pixel control (Jaderberg et al., ICLR 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

from ..prediction import reduce_mean
from ..recurrent import Recurrent
from . import LEVELS, PixelControlConfig

CHANNELS, KERNEL = 16, 3
# The typical range of standardized pixels.
STANDARDIZED_RANGE = 8


def compute_cell_changes(images: Tensor, cell: int) -> Tensor:
    """Compute the pseudo-reward r_t = mean |O_{t+1} - O_t| in each square of side `cell`.

    `images` is [batch, time, channels, height, width] in [0, 1]. Returns [batch, time - 1, cell
    rows, cell columns].
    """
    changes = images.diff(dim=1).abs().mean(dim=2)
    # avg_pool2d allows only axis 0 to be empty, and the time axis is empty for a one-step window.
    return F.avg_pool2d(changes.transpose(0, 1), cell, ceil_mode=True).transpose(0, 1)


def compute_control_loss(
    q_values: Tensor, changes: Tensor, actions: Tensor, continues: Tensor, discount: float
) -> Tensor:
    """Compute the n-step Q-learning loss of the cell changes.

    L = mean_t sum_cells (Q_t(cell, A_t) - sg(G_t))^2 / 2,  G_t = r_t + discount G_{t+1}

    Args:
        q_values: [batch, time, actions, *cells]. G bootstraps from the last step's maximum.
        changes: The pseudo-rewards r, [batch, time - 1, *cells].
        actions: Action indices, [batch, time - 1].
        continues: [batch, time - 1]. Where false, the episode ended: G is 0 and the step is
            excluded.
        discount: Discount factor per step.
    """
    target, returns = q_values[:, -1].detach().amax(dim=1), torch.zeros_like(changes)
    for t in reversed(range(changes.shape[1])):
        target = returns[:, t] = (changes[:, t] + discount * target) * continues[:, t, None, None]
    batch, time = continues.nonzero(as_tuple=True)
    errors = q_values[batch, time, actions[batch, time]] - returns[batch, time]
    return reduce_mean(errors.square().sum(dim=(1, 2)) / 2)


class PixelControl(Recurrent):
    """A recurrent memory with one dueling Q-value head per modality in `config.images`."""

    config: PixelControlConfig

    def __init__(
        self, config: PixelControlConfig, inputs: mb.Inputs, actions: mb.ActionSpec
    ) -> None:
        super().__init__(config, inputs, actions)
        self.heads = mb.Named({name: self._build_head(name) for name in config.images})

    def _build_head(self, name: str) -> nn.Module:
        blank = self.inputs.modalities[name].blank_feature()
        preview = self.inputs.modalities[name].preview(blank.float())
        is_image = isinstance(preview, Tensor) and preview.dtype == torch.uint8
        if not (is_image and blank.ndim == 3 and blank.dtype != torch.int16):
            raise mb.SettingError(
                "memory.images", f"{name!r} is not an image modality. Set its type to 'image'."
            )
        cells = [-(-side // self.config.cell) for side in blank.shape[1:]]
        kernel = min(KERNEL, *cells)
        shape = CHANNELS, cells[0] - kernel + 1, cells[1] - kernel + 1
        return nn.Sequential(
            nn.Linear(self.config.size, shape[0] * shape[1] * shape[2]),
            nn.ReLU(),
            nn.Unflatten(1, shape),
            nn.ConvTranspose2d(CHANNELS, 1 + self.config.count_actions(self.actions), kernel),
        )

    def losses(self, history: mb.History, states: Tensor) -> dict[str, Tensor]:
        """Compute each image modality's pixel control loss from `history` and its `states`."""
        config, actions, terms = self.config, history.previous_actions[:, 1:], {}
        if isinstance(self.actions, mb.ContinuousActions):
            levels = ((actions + 1) / 2 * LEVELS).long().clamp(0, LEVELS - 1)
            radix = LEVELS ** torch.arange(self.action_size, device=actions.device)
            actions = (levels * radix).sum(dim=-1)
        for name, head in self.heads.items():
            beliefs = self.get_belief(states).flatten(0, 1)
            output = head(beliefs).float().unflatten(0, states.shape[:2])
            value, advantages = output[:, :, :1], output[:, :, 1:]
            values = value + advantages - advantages.mean(dim=2, keepdim=True)
            changes = compute_cell_changes(self._convert_to_pixels(name, history), config.cell)
            continues = ~history.starts[:, 1:]
            loss = compute_control_loss(values, changes, actions, continues, config.discount)
            terms[f"control/{name}"] = config.weight * loss
        return terms

    def _convert_to_pixels(self, name: str, history: mb.History) -> Tensor:
        """Return the newest frames of modality `name` in `history`, with a range of about 1."""
        frames = history.frames[name][:, :, -1]
        if frames.dtype == torch.uint8:
            return frames / 255
        scaled = self.inputs.modalities[name].scale(frames.flatten(0, 1)[:, None])
        return scaled.reshape(frames.shape) / STANDARDIZED_RANGE
