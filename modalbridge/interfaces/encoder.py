"""The base class of encoder plugins."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ..config.models import EncoderConfig
from ..data.batch import Batch, where_present
from ..nn.layers import Named
from .modality import Modality


class MultimodalEncoder(nn.Module, ABC):
    """Maps any non-empty subset of modalities to one shared latent.

    It is stateless, and must not depend on the names or types of its modalities. A batch may omit
    modalities, and each sample may lack different ones. The core owns the training loop.
    """

    progress = 1.0
    """The completed fraction of training, 0 to 1. The trainer sets it, for loss schedules."""

    def __init__(self, config: EncoderConfig, modalities: Mapping[str, Modality]) -> None:
        super().__init__()
        config.check(list(modalities))
        self.config = config
        self.modalities = Named(modalities)

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted scalar losses on `batch`, by name. The trainer minimizes their sum.

        This may run under bfloat16 autocast: call `.float()` on network outputs.
        """

    @abstractmethod
    def latent(self, batch: Batch) -> Tensor:
        """Encode the present modalities deterministically, as [batch, time, latent_dim]."""

    def decode(self, name: str, latent: Tensor) -> Tensor:
        """Return the decoder output of modality `name` for `latent` [batch, latent_dim].

        Optional. Without an override, the core fits decoders on the frozen latent.
        """
        raise NotImplementedError

    @property
    def decodes(self) -> bool:
        """Whether the subclass overrides `decode`."""
        return type(self).decode is not MultimodalEncoder.decode

    @property
    def steady(self) -> bool:
        """Whether `losses` no longer depends on `progress`, so that updates may be traced."""
        return False

    @property
    def stacks(self) -> dict[str, int]:
        """The frame stack size of each modality."""
        return {name: modality.config.stack for name, modality in self.modalities.items()}

    @property
    def opening(self) -> int:
        """The minimum number of frames from its episode's start to a training sample, inclusive."""
        return max(self.stacks.values()) if self.config.full_stacks else 1

    def single_latents(self, batch: Batch) -> dict[str, Tensor]:
        """Encode each modality of a complete `batch` alone, as [batch * time, latent_dim]."""
        return {name: self.latent(batch.only(name)).flatten(0, 1) for name in batch.names}

    def through(self, network: Callable[[Tensor], Tensor], name: str, batch: Batch) -> Tensor:
        """Apply `network` to the scaled frames of modality `name`.

        `network` receives [samples, ...], with batch and time flattened. The result is float32
        [batch, time, ...], and 0 where the modality is absent.
        """

        def apply_network(frames: Tensor) -> Tensor:
            return network(self.modalities[name].scale(frames)).float()

        return self.on_present(apply_network, batch.present[name], batch.readings[name])

    def on_present(
        self, function: Callable[..., Tensor], present: Tensor, *inputs: Tensor
    ) -> Tensor:
        """Apply `function` to the samples where `present` is True, and return 0 elsewhere.

        Each of `inputs`, and the result, starts with the axes of `present`, usually [batch, time].
        `function` receives them flattened into one axis. In training mode, absent samples are
        removed, so that they affect no batch statistics. In eval mode they are zeroed, so that a
        traced graph needs no branch.
        """
        samples, mask = [x.flatten(0, present.ndim - 1) for x in inputs], present.flatten()
        if not torch.compiler.is_exporting() and mask.all():
            result = function(*samples)
        elif not self.training:
            result = where_present(mask, function(*(where_present(mask, x) for x in samples)))
        else:
            # Boolean indexing synchronizes with the GPU, so compute the indices once.
            indices = mask.nonzero(as_tuple=True)
            outputs = function(*(x[indices] for x in samples))
            result = outputs.new_zeros(len(mask), *outputs.shape[1:]).index_put(indices, outputs)
        return result.reshape(present.shape + result.shape[1:])
