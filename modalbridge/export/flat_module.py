"""The interface that conversion and verification require of an exportable module."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from ..config.specs import SensorSpec
from ..inference.observation_pipeline import ObservationPipeline

FORMAT_VERSION = 1


class FlatModule(nn.Module, ABC):
    """One env step as a function between flat dicts of tensors, whose axis 0 is the batch.

    Attributes:
        kind: What is exported, for error messages.
        docstring: The ONNX model's description of its inputs and outputs.
        sensors: The spec of each sensor that has inputs.
    """

    kind: str
    docstring: str
    sensors: dict[str, SensorSpec]

    @property
    @abstractmethod
    def pipeline(self) -> ObservationPipeline:
        """The pipeline whose modalities read `sensors`."""

    @property
    def frames_per_second(self) -> float:
        """The number of env steps per unit of the timestamp inputs, if there are any."""
        return 1.0

    def create_initial_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """Return inputs [batch_size, ...] for the start of an episode, with all sensors absent."""
        inputs = {}
        for sensor, spec in self.sensors.items():
            dtype = getattr(torch, spec.dtype)
            inputs[f"reading/{sensor}"] = torch.zeros(batch_size, *spec.shape, dtype=dtype)
            inputs[f"present/{sensor}"] = torch.zeros(batch_size, dtype=torch.bool)
        return inputs

    def build_metadata(self) -> dict[str, Any]:
        """Return the JSON-serializable value of the model's "modalbridge" metadata entry."""
        sensors = {sensor: spec.model_dump() for sensor, spec in self.sensors.items()}
        return {"format": FORMAT_VERSION, "kind": self.kind, "sensors": sensors}
