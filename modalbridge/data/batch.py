"""The input batch of encoders, in both training and inference."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..utils.errors import InputError


@dataclass(frozen=True)
class Batch:
    """Frame stacks with presence masks. Every tensor starts with [batch, time].

    Attributes:
        readings: Frames [batch, time, stack, *feature], by modality. Modalities may be omitted.
        present: Boolean masks, by modality. Where False, the frames may hold any value, even NaN.
        previous_actions: The action that led to each step, or None if there is no history.
        starts: True at the first step of an episode, or None if there is no history.
        task: The task index of each step, or None.
    """

    readings: Mapping[str, Tensor]
    present: Mapping[str, Tensor]
    previous_actions: Tensor | None = None
    starts: Tensor | None = None
    task: Tensor | None = None

    def __post_init__(self) -> None:
        if self.readings.keys() != self.present.keys():
            raise InputError(
                f"A batch has readings for {sorted(self.readings)} but masks for "
                f"{sorted(self.present)}. Both must have the same keys."
            )
        if torch.compiler.is_exporting():
            return  # A traced graph cannot branch on its data.
        shapes = {x.shape for x in self.present.values()}
        shapes |= {x.shape[:2] for x in self.readings.values()}
        if len(shapes) > 1:
            raise InputError(
                "A batch's `present` and `readings` must start with the same [batch, time], got "
                f"{sorted(map(list, shapes))}."
            )
        masks = list(self.present.values())
        # One complete mask, the usual case, settles it with fewer operations.
        if not masks or not (masks[0].all() or torch.stack(masks).any(dim=0).all()):
            raise InputError("A sample in the batch has no modality present. Remove that sample.")

    @classmethod
    def complete(cls, readings: Mapping[str, Tensor]) -> Batch:
        """Build a batch in which every modality in `readings` is present in every sample."""
        masks = {name: x.new_ones(x.shape[:2], dtype=torch.bool) for name, x in readings.items()}
        return cls(readings, masks)

    @property
    def names(self) -> list[str]:
        """The modality names, sorted so that dict order never affects a result."""
        return sorted(self.readings)

    @property
    def mask(self) -> Tensor:
        """The presence masks [modalities, batch, time], in the order of `names`."""
        return torch.stack([self.present[name] for name in self.names])

    def has_all(self, names: Collection[str]) -> Tensor:
        """Return a mask [batch, time] of the samples in which all of `names` are present."""
        absent = torch.zeros_like(self.present[self.names[0]])
        return torch.stack([self.present.get(name, absent) for name in names]).all(dim=0)

    def drop_random_modalities(self, chance: float) -> Batch:
        """Mask each modality with probability `chance`, keeping at least one per sample."""
        draws = torch.rand(self.mask.shape, device=self.mask.device)
        masks = drop_modalities(self.mask, draws, chance)
        return replace(self, present=dict(zip(self.names, masks, strict=True)))

    def only(self, *names: str) -> Batch:
        """Return a batch with only the modalities `names`."""
        frames = {name: self.readings[name] for name in names}
        present = {name: self.present[name] for name in names}
        return Batch(frames, present, self.previous_actions, self.starts, self.task)


def drop_modalities(mask: Tensor, draws: Tensor, probability: float) -> Tensor:
    """Clear `mask` [modalities, ...] where the uniform `draws` are below `probability`.

    The present modality with the highest draw is always kept.
    """
    draws = torch.where(mask, draws, -1)
    return (draws >= probability) | (mask & (draws == draws.amax(dim=0)))


def where_present(present: Tensor, value: Tensor, otherwise: Tensor | int = 0) -> Tensor:
    """Select `value` where `present`, a mask over its leading axes, and `otherwise` elsewhere.

    Unlike multiplication by the mask, this does not propagate NaN from masked entries.
    """
    mask = present.reshape(present.shape + (1,) * (value.ndim - present.ndim))
    return torch.where(mask, value, otherwise)
