"""The observation pipeline that encodes raw observations into a shared latent."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from operator import and_, or_
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..artifacts.latent_report import LatentCheck, Range
from ..config.required_inputs import RequiredInputs
from ..config.specs import SensorSpec
from ..data.batch import Batch, where_present
from ..interfaces.encoder import MultimodalEncoder
from ..interfaces.inputs import Inputs
from ..interfaces.modality import Modality
from ..nn.affine import Projection, Whitening
from ..nn.freezing import disable_gradients
from ..nn.layers import Named, to_attribute_name
from ..utils.errors import InputError
from .arrays import is_surely_all
from .observation_pipeline import NamedTensors, ObservationPipeline, State

EXAMPLE_COUNT = 4096


class Perception(ObservationPipeline):
    """Frame stacks, a frozen encoder and whitening: maps observations to the agent's input.

    That is the shared latent, then the features of each `context` modality, then the features and
    a presence flag of each `private` one.

    Attributes:
        context: The modalities that bypass the encoder, and that every action requires.
        shared_modalities: The other modalities, from any of which the latent is computed.
        private: The modalities whose own features the agent also receives where they are present.
        anchors: The shared modalities that the agent trains on, if `with_private_features` set
            them. Where all are present, the other shared modalities are masked.
        projections: A map from scaled frames to features, for each modality that is context or
            has features that another modality does not predict.
    """

    examples: Tensor
    """Whitened unimodal latents of paired training samples: [modalities, samples, latent_dim]."""

    check: LatentCheck | None = None
    """The alignment diagnostics that `train_encoder` computed."""

    is_aligned: bool = True
    """False after a student trained the encoder, which outdates its alignment and decoders."""

    ranges: dict[str, list[Range]]
    """The ranges of the training features, by modality."""

    sensor_specs: dict[str, SensorSpec]
    """The specs of the sensors before slicing. Set by a run or by the file loader."""

    def __init__(self, encoder: MultimodalEncoder, context: Mapping[str, Modality] = {}) -> None:
        super().__init__()
        self.encoder, self.projections = encoder, Named[Projection]({})
        self.private: list[str] = []
        self.anchors: list[str] = []
        self.set_context(context)
        self.register_load_state_dict_pre_hook(_create_saved_projections)  # type: ignore[no-untyped-call]
        self.ranges, self.sensor_specs = {}, {}
        size = encoder.config.latent_dim
        self.whitening = Whitening(size)
        undecoded = [] if encoder.decodes else encoder.modalities.items()
        self.decoders = Named({name: modality.decoder(size) for name, modality in undecoded})
        examples = torch.zeros(len(encoder.modalities.names), EXAMPLE_COUNT, size)
        self.register_buffer("examples", examples)
        disable_gradients(encoder)
        disable_gradients(self.decoders)
        self.eval()

    @cached_property
    def modalities(self) -> Named[Modality]:
        """The encoder's modalities and the context, by name."""
        return Named(dict([*self.encoder.modalities.items(), *self.unencoded.items()]))

    @property
    def required_inputs(self) -> RequiredInputs:
        """All context modalities, and any other one."""
        return RequiredInputs(
            self.context, [x for x in self.shared_modalities if x not in self.ignored]
        )

    def set_context(self, context: Mapping[str, Modality]) -> None:
        """Make `context` bypass the encoder, which keeps its own instance of any such modality."""
        encoded = self.encoder.modalities.names
        self.context = sorted(context)
        self.shared_modalities = [name for name in encoded if name not in context]
        self.unencoded = Named({x: y for x, y in context.items() if x not in encoded})
        vars(self).pop("modalities", None)
        self.create_projections(self.projections.names)

    def create_projections(self, names: Collection[str]) -> None:
        """Keep only the projections of `names` and the context, and add unfitted missing ones."""
        existing = dict(self.projections.items())
        self.projections = Named(
            {
                name: existing.get(name) or Projection(modality.compute_scaled_shape().numel())
                for name, modality in self.modalities.items()
                if name in names or name in self.context
            }
        )

    def with_private_features(self, modalities: Collection[str]) -> Self:
        """Return a pipeline for an agent that trains on `modalities`, with their private features.

        Those exist if training the encoder found information in one of `modalities` that another
        modality lacks. Pass an empty list for a pipeline without any.
        """
        private = [x for x in self.projections if x in modalities and x not in self.context]
        return self.with_anchors(modalities, private)

    def with_anchors(self, modalities: Collection[str], private: Collection[str]) -> Self:
        """Return a pipeline with the shared `modalities` as its anchors, and with `private`."""
        anchors = [name for name in self.shared_modalities if name in modalities]
        if (sorted(private), anchors) == (self.private, self.anchors):
            return self
        perception = deepcopy(self)
        perception.private, perception.anchors = sorted(private), anchors
        return perception

    def list_private_columns(self) -> list[slice]:
        """Return the slice of the output for each `private` modality. It ends with the flag."""
        start = self.encoder.config.latent_dim
        start += sum(self.projections[name].output_size for name in self.context)
        sizes = (self.projections[name].output_size + 1 for name in self.private)
        return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=start))]

    @property
    def inputs(self) -> Inputs:
        """The input specification of the latent, the context and the private features."""
        sizes = [self.projections[name].output_size for name in [*self.context, *self.private]]
        return Inputs(self.encoder.config.latent_dim + sum(sizes) + len(self.private))

    @property
    def stacks(self) -> dict[str, int]:
        """The frame stack size of each modality."""
        return {name: modality.config.stack for name, modality in self.modalities.items()}

    def fit(self, latents: Tensor) -> None:
        """Fit the whitening and `examples` to shuffled `latents` [modalities, samples, dim]."""
        if self.encoder.config.whiten:
            self.whitening.fit(latents[self._list_shared_indices()])
        indices = torch.arange(EXAMPLE_COUNT) % latents.shape[1]
        self.examples.copy_(self.whitening(latents[:, indices]))

    @property
    def shared_examples(self) -> Tensor:
        """The `examples` of `shared_modalities`."""
        return self.examples[self._list_shared_indices()]

    def _list_shared_indices(self) -> list[int]:
        return list(map(self.encoder.modalities.names.index, self.shared_modalities))

    def fit_unpaired(self, latents: Tensor) -> None:
        """Fit the whitening to `latents` pooled over modalities, ignoring their pairing."""
        if self.encoder.config.whiten:
            self.whitening.fit(latents.flatten(0, 1)[None])

    def compute_latent_residuals(self, modalities: Collection[str]) -> Tensor:
        """Return the other modalities' `examples` minus the mean of those of `modalities`.

        The result is [samples, inputs.size], and 0 outside the latent. If `modalities` lists them
        all, it is the deviation of each from their mean.
        """
        examples = self.shared_examples
        selected = torch.tensor([name in modalities for name in self.shared_modalities])
        others = examples if selected.all() else examples[~selected]
        residuals = (others - examples[selected].mean(dim=0)).flatten(0, 1)
        return F.pad(residuals, (0, self.inputs.size - residuals.shape[1]))

    def decode(self, name: str, latents: Tensor) -> Tensor:
        """Decode unwhitened `latents` into frames of modality `name`, [batch, stack, *feature]."""
        if self.encoder.decodes:
            return self.modalities[name].expected(self.encoder.decode(name, latents))
        return self.modalities[name].expected(self.decoders[name](latents))

    def generate(self, batch: Batch, name: str) -> Tensor:
        """Generate frames of modality `name` from `batch`, as [batch, time, stack, *feature]."""
        if not self.is_aligned:
            raise InputError("A student trained this encoder, so its latent cannot be decoded.")
        if name in self.context:
            raise InputError(f"{name!r} is context, so the latent cannot generate it.")
        latents = self.encoder.latent(self._select_inputs(batch.readings, batch.present))
        frames = self.decode(name, latents.flatten(0, 1))
        return frames.reshape(latents.shape[:2] + frames.shape[1:])

    def forward(self, state: State) -> Tensor:
        """Return each env's input for the agent, [batch, inputs.size]."""
        names = self.list_active_modalities(state)
        frames = {name: state[f"frames/{name}"].unsqueeze(1) for name in names}
        masks = {name: state[f"present/{name}"].unsqueeze(1) for name in names}
        return self._encode_frames(frames, masks).squeeze(1)

    def encode(self, batch: Batch) -> Tensor:
        """Return the agent's input for `batch`, [batch, time, inputs.size], with gradients."""
        return self._encode_frames(batch.readings, batch.present)

    def _encode_frames(self, frames: NamedTensors, present: NamedTensors) -> Tensor:
        shared = self._select_inputs(frames, present)
        latents: Tensor = self.whitening(self.encoder.latent(shared))
        parts = [latents]
        for name in [*self.context, *self.private]:
            projection, has_flag = self.projections[name], name not in self.context
            if (mask := (shared.present if has_flag else present).get(name)) is None:
                size = projection.output_size + has_flag
                parts.append(torch.zeros_like(latents[..., :1]).expand(-1, -1, size))
                continue
            scaled = self.modalities[name].scale(where_present(mask, frames[name]).flatten(0, 1))
            features = projection(scaled.flatten(1)).reshape(*mask.shape, projection.output_size)
            parts += [where_present(mask, features), *[mask[..., None].float()] * has_flag]
        return latents if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _select_inputs(self, frames: NamedTensors, present: NamedTensors) -> Batch:
        """Return the batch from which the encoder computes the shared latent."""
        masks = {name: present[name] for name in self.shared_modalities if name in frames}
        if not masks:
            raise InputError(f"The latent needs one of {self.shared_modalities}, got {[*frames]}.")
        if self.anchors and masks.keys() > set(self.anchors):
            # Other modalities could only move the latent away from the one that the agent knows.
            has_anchors = reduce(and_, [masks[name] for name in self.anchors])
            masks = {x: y if x in self.anchors else y & ~has_anchors for x, y in masks.items()}
            if is_surely_all(has_anchors):
                masks = {name: masks[name] for name in self.anchors}
        # Encoders require a modality in every sample, so a sample with none gets a dummy latent.
        if not any(map(is_surely_all, masks.values())):
            is_empty = ~reduce(or_, masks.values())
            masks = {name: mask | is_empty for name, mask in masks.items()}
        return Batch({name: frames[name] for name in masks}, masks)


def _create_saved_projections(
    perception: Perception, weights: NamedTensors, prefix: str, *_: Any
) -> None:
    """Give `perception` the projections that `weights` has, which depend on the training pairs."""
    keys = {x: f"{prefix}projections.{to_attribute_name(x)}.matrix" for x in perception.modalities}
    names = [name for name, key in keys.items() if key in weights]
    perception.create_projections([*names, *perception.private])
