"""The ONNX interface of an encoder with no agent."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from ..data.batch import Batch, where_present
from ..inference.encoding import compute_shared_latent, get_encoder_sensor_specs
from ..inference.perception import Perception
from ..inference.validity import screen_observations
from .flat_module import FlatModule

MODEL_DOCSTRING = """\
A modalbridge encoder. Run it once per environment step. Axis 0 of every tensor is the batch.

Inputs:
  reading/SENSOR  The raw observation. Ignored where present/SENSOR is false.
  present/SENSOR  Whether the sensor has an observation.
  state/KEY       Zeros at the start of an episode, then the previous next_state/KEY.

Outputs:
  latent          The shared latent, or NaN where usable is false.
  usable          Whether any modality is used.
  used/MODALITY   False if the observation is absent, not finite or out of range.
  next_state/KEY  Pass as state/KEY in the next call.

The metadata entry "modalbridge" describes the sensors, modalities and latent size, as JSON.
"""


class FlatEncoder(FlatModule):
    """The frame stacks and shared latent of `perception`; see `MODEL_DOCSTRING`."""

    kind, docstring = "encoder", MODEL_DOCSTRING

    def __init__(self, perception: Perception) -> None:
        super().__init__()
        self.perception, self.sensors = perception, get_encoder_sensor_specs(perception)
        self._sensor_names = perception.get_sensor_names(perception.shared_modalities)
        self.eval()

    @property
    def pipeline(self) -> Perception:
        """The exported encoder."""
        return self.perception

    def create_initial_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """Return inputs [batch_size, ...] with all sensors absent and empty frame stacks."""
        state = self.perception.create_initial_state(batch_size, self._sensor_names)
        inputs = super().create_initial_inputs(batch_size)
        return inputs | {f"state/{key}": value for key, value in state.items()}

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run one env step on `inputs` [batch, ...] and return the outputs by name."""
        parts, used = {}, {}
        for name, sensor in self._sensor_names.items():
            modality, present = self.perception.modalities[name], inputs[f"present/{sensor}"]
            raw = modality.part_of(inputs[f"reading/{sensor}"])
            parts[name], faults = screen_observations(modality, raw)
            used[name] = ~reduce(or_, faults.values(), ~present)
        state = {x.removeprefix("state/"): inputs[x] for x in inputs if x.startswith("state/")}
        state = self.perception.push(parts, used, state)
        usable = reduce(or_, used.values())
        # A batch requires a modality in every sample, so an env with none gets a dummy latent.
        masks = {name: (mask | ~usable).unsqueeze(1) for name, mask in used.items()}
        frames = {name: state[f"frames/{name}"].unsqueeze(1) for name in used}
        latent = compute_shared_latent(self.perception, Batch(frames, masks))
        # Cloned because a graph value can have only one output name.
        return {
            "latent": where_present(usable, latent, torch.full_like(latent, torch.nan)),
            "usable": usable.clone(),
            **{f"used/{name}": mask.clone() for name, mask in used.items()},
            **{f"next_state/{key}": value.clone() for key, value in state.items()},
        }

    def build_metadata(self) -> dict[str, Any]:
        """Add each modality's sensor and the latent size to the common metadata."""
        size = self.perception.encoder.config.latent_dim
        return super().build_metadata() | {"modalities": self._sensor_names, "latent_dim": size}
