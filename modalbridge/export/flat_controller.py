"""A policy's ONNX interface: named inputs and outputs, docstring and metadata."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ..data.batch import where_present
from ..inference.controller import predict_chunk
from ..inference.observation_pipeline import ObservationPipeline
from ..inference.policy import Policy
from ..inference.statuses import REASONS
from .flat_module import FlatModule

MODEL_DOCSTRING = """\
A modalbridge policy. Run it once per environment step. Axis 0 of every tensor is the batch.

Inputs:
  reading/SENSOR    The raw observation. Ignored where present/SENSOR is false.
  present/SENSOR    Whether the sensor has an observation.
  timestamp/SENSOR  Capture time in seconds (env steps if "frames_per_second" is null), or NaN.
  now               Current time on the same clock, or NaN to use the newest timestamp.
  state/KEY         Zeros at the start of an episode, then the previous next_state/KEY.

Outputs:
  action            An index or a flat vector, as in "actions", that encodes an element of
                    "action_space".
  action_chunk      With agent.chunk > 1: that action, and those planned for the next agent steps.
  usable            If false, the usable modalities do not meet "required_modalities": action is
                    the safe action, or undefined.
  status/MODALITY   An index into "statuses": 0 if used, otherwise the reason for exclusion.
  next_state/KEY    Pass as state/KEY in the next call.

The metadata entry "modalbridge" describes the sensors, actions, action space and statuses, as JSON.
"""


class FlatController(FlatModule):
    """A policy's controller with flat tensor dicts as input and output; see `MODEL_DOCSTRING`."""

    kind, docstring = "policy", MODEL_DOCSTRING

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.controller, self._spec = policy.controller, policy.spec
        self._agent, self._has_chunk = policy.agent, getattr(policy.agent.config, "chunk", 1) > 1
        self.sensors = {sensor: policy.spec.sensors[sensor] for sensor in policy.sensors}
        self._initial_state = policy.controller.create_initial_state(1, policy.modalities.names)
        self.eval()

    @property
    def pipeline(self) -> ObservationPipeline:
        """The policy's observation pipeline."""
        return self.controller.perception

    @property
    def frames_per_second(self) -> float:
        """The number of env steps per unit of the timestamp inputs."""
        return self.controller.health.frames_per_second

    def create_initial_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """Return inputs [batch_size, ...] for the start of an episode, with all sensors absent."""
        inputs, shape = super().create_initial_inputs(batch_size), (batch_size,)
        for sensor in self.sensors:
            inputs[f"timestamp/{sensor}"] = torch.full(shape, torch.nan, dtype=torch.float64)
        inputs["now"] = torch.full(shape, torch.nan, dtype=torch.float64)
        inputs["state/running"] = torch.zeros(shape, dtype=torch.bool)
        for key, value in self._initial_state.items():
            inputs[f"state/{key}"] = value.new_zeros(batch_size, *value.shape[1:])
        return inputs

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run one env step on `inputs` [batch, ...] and return the outputs by name."""
        observations, present, timestamps = (
            {sensor: inputs[f"{prefix}/{sensor}"] for sensor in self.sensors}
            for prefix in ("reading", "present", "timestamp")
        )
        # The initial state is not all zeros, so the graph substitutes it for the caller's zeros.
        running = inputs["state/running"]
        state = {
            key: where_present(running, inputs[f"state/{key}"], initial)
            for key, initial in self._initial_state.items()
        }
        action, state = self.controller(observations, present, state, timestamps, inputs["now"])
        names = self.controller.perception.input_modalities.names
        return {
            "action": action,
            **({"action_chunk": predict_chunk(self._agent, state)} if self._has_chunk else {}),
            # Cloned because a graph value can have only one output name.
            "usable": state["has_input"].clone(),
            **{f"status/{name}": state[f"reason/{name}"].clone() for name in names},
            "next_state/running": torch.ones_like(running),
            **{f"next_state/{key}": state[key].clone() for key in self._initial_state},
        }

    def build_metadata(self) -> dict[str, Any]:
        """Return the JSON-serializable value of the model's "modalbridge" metadata entry."""
        controller, pipeline = self.controller, self.controller.perception
        return super().build_metadata() | {
            "ignored_sensors": sorted(self._spec.sensors.keys() - self.sensors.keys()),
            "modalities": pipeline.get_sensor_names(pipeline.input_modalities.names),
            "required_modalities": asdict(pipeline.required_inputs),
            "actions": controller.actions.model_dump(),
            "action_space": self._spec.action_space.model_dump(),
            "action_repeat": controller.action_repeat,
            "frames_per_second": self._spec.frames_per_second,
            "fallback": controller.fallback.model_dump(),
            "statuses": REASONS,
        }
