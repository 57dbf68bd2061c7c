"""Feature extraction and frame stacking, from raw observations to an agent's input."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import and_, or_
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..config.required_inputs import RequiredInputs
from ..data.batch import where_present
from ..interfaces.inputs import Inputs
from ..interfaces.modality import Modality
from ..nn.layers import Named
from ..utils.errors import InputError, suggest_name
from .arrays import is_surely_all
from .health_model import HealthModel

NamedTensors = Mapping[str, Tensor]
State = dict[str, Tensor]
"""The state carried between env steps. The first axis of every tensor indexes the envs."""


class ObservationPipeline(nn.Module, ABC):
    """Maps raw observations to an agent's input. It is frozen, and the caller holds its state."""

    health_model: HealthModel | None
    """The statistics that detect faulty observations, once `fit_health_model` has set them."""

    ignored: Sequence[str] = ()
    """The modalities that a policy does not read, because its student never trained on them."""

    def __init__(self) -> None:
        super().__init__()
        self.health_model = None
        self.register_load_state_dict_pre_hook(_create_saved_health_model)  # type: ignore[no-untyped-call]

    @property
    @abstractmethod
    def modalities(self) -> Named[Modality]:
        """The modalities, by name."""

    @property
    def input_modalities(self) -> Named[Modality]:
        """The modalities that are not `ignored`, by name."""
        return Named({name: x for name, x in self.modalities.items() if name not in self.ignored})

    @property
    @abstractmethod
    def inputs(self) -> Inputs:
        """The input specification for building an agent or a memory."""

    @abstractmethod
    def forward(self, state: State) -> Tensor:
        """Return the agent's input, [batch, inputs.size], from the frame stacks in `state`."""

    @property
    @abstractmethod
    def required_inputs(self) -> RequiredInputs:
        """The sets of modalities that suffice for `forward`."""

    def has_required_inputs(self, state: State) -> Tensor:
        """Return a mask [batch] of the envs whose present modalities meet `required_inputs`."""
        required = self.required_inputs
        present = {x: state[f"present/{x}"] for x in self.list_active_modalities(state)}
        if not required.is_met_by(present):
            return torch.zeros_like(next(iter(present.values())))
        masks = [present[name] for name in required.all_of]
        if alternatives := [present[name] for name in required.any_of if name in present]:
            masks.append(reduce(or_, alternatives))
        return reduce(and_, masks)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, even when a parent module is set to training mode."""
        return super().train(False)

    def get_sensor_names(self, modalities: Collection[str]) -> dict[str, str]:
        """Validate the names in `modalities`, and map each to the name of its sensor."""
        known = self.modalities.names
        if isinstance(modalities, str) or not modalities:
            raise InputError(f"Expected a list of one or more modalities, such as {known[:1]}.")
        for name in modalities:
            if name not in known:
                raise InputError(f"There is no modality {name!r}. {suggest_name(name, known)}")
        return {name: self.modalities[name].sensor_name(name) for name in modalities}

    def create_initial_state(self, env_count: int, modalities: Collection[str]) -> State:
        """Return empty frame stacks for `env_count` envs. Only `modalities` will be read."""
        state = {}
        for name in self.get_sensor_names(modalities):
            modality = self.modalities[name]
            feature, stack = modality.blank_feature(), modality.config.stack
            state[f"frames/{name}"] = feature.new_zeros(env_count, stack, *feature.shape)
            state[f"present/{name}"] = torch.zeros(env_count, dtype=torch.bool)
        return state

    def observe(self, readings: NamedTensors, present: NamedTensors, state: State) -> State:
        """Slice and `push` `readings` with no fault detection. `present` is also by sensor."""
        parts = self.slice_observations(readings, state)
        for name, part in parts.items():
            self.modalities[name].require_finite(part, name)
        masks = {name: present[self.modalities[name].sensor_name(name)] for name in parts}
        return self.push(parts, masks, state)

    def slice_observations(self, readings: NamedTensors, state: State) -> dict[str, Tensor]:
        """Map each active modality to its slice of `readings`, which is keyed by sensor."""
        return {
            name: modality.part_of(readings[sensor])
            for name, modality in self.modalities.items()
            if f"frames/{name}" in state and (sensor := modality.sensor_name(name)) in readings
        }

    def push(self, parts: NamedTensors, present: NamedTensors, state: State) -> State:
        """Append one raw observation to each modality's frame stack, and return the new state.

        A modality that `parts` omits is absent in every env. A stack never spans a gap: after a
        reset or an absence, it is filled with the first frame.
        """
        state, modalities = dict(state), self.modalities
        for name in self.list_active_modalities(state):
            was_present = state[f"present/{name}"]
            if name not in parts:
                state[f"present/{name}"] = torch.zeros_like(was_present)
                continue
            frame = modalities[name].features(parts[name]).unsqueeze(1)
            previous = state[f"frames/{name}"][:, 1:]
            if not is_surely_all(was_present):
                previous = where_present(was_present, previous, frame)
            state[f"frames/{name}"] = torch.cat([previous, frame], dim=1)
            state[f"present/{name}"] = present[name]
        return state

    def list_active_modalities(self, state: State) -> list[str]:
        """Return the names of the modalities that have a frame stack in `state`."""
        return [name for name in self.modalities.names if f"frames/{name}" in state]

    def select_sensors(self, state: State, sensors: Collection[str]) -> State:
        """Return `state` with only the frame stacks of `sensors`, so `forward` skips the rest."""
        unused = [name for name, x in self.modalities.items() if x.sensor_name(name) not in sensors]
        selected = dict(state)
        for name in unused:
            selected.pop(f"frames/{name}", None)
        return selected


def _create_saved_health_model(
    pipeline: ObservationPipeline, weights: NamedTensors, prefix: str, *_: Any
) -> None:
    """Give `pipeline` a health model to load into if `weights` has one, and otherwise none."""
    is_saved = any(key.startswith(f"{prefix}health_model.") for key in weights)
    pipeline.health_model = HealthModel(dict(pipeline.modalities.items())) if is_saved else None


class RawSenses(ObservationPipeline):
    """A pipeline with no encoder: the agent gets scaled frame stacks and trains the trunks."""

    def __init__(self, modalities: Mapping[str, Modality]) -> None:
        super().__init__()
        self.readers = Named(modalities)
        self._shapes = {name: x.compute_scaled_shape() for name, x in self.readers.items()}
        self.eval()

    @property
    def modalities(self) -> Named[Modality]:
        """The modalities, by name."""
        return self.readers

    @property
    def inputs(self) -> Inputs:
        """The total size of the scaled frame stacks, and a factory for their trunks."""
        size = sum(shape.numel() for shape in self._shapes.values())
        return Inputs(size, self._build_trunk, dict(self.readers.items()))

    def _build_trunk(self) -> tuple[nn.Module, int]:
        trunks, widths = zip(*(reader.trunk() for _, reader in self.readers.items()), strict=True)
        return _ParallelTrunks(trunks, list(self._shapes.values())), sum(widths)

    @property
    def required_inputs(self) -> RequiredInputs:
        """All modalities."""
        return RequiredInputs(self.readers.names)

    def forward(self, state: State) -> Tensor:
        """Return the concatenated scaled frame stacks, [batch, inputs.size]."""
        for name in self.readers:
            if f"frames/{name}" not in state:
                raise InputError(
                    f"This policy has no shared latent, so it cannot act without {name!r}. "
                    "Pass every sensor that it was trained on."
                )
        return self.join({name: state[f"frames/{name}"] for name in self.readers})

    def join(self, frames: NamedTensors) -> Tensor:
        """Scale, flatten and concatenate each modality's `frames` into [batch, inputs.size]."""
        parts = [reader.scale(frames[name]).flatten(1) for name, reader in self.readers.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class _ParallelTrunks(nn.Module):
    """Splits the output of `RawSenses.join`, and applies each modality's trunk to its part."""

    def __init__(self, trunks: Sequence[nn.Module], shapes: Sequence[torch.Size]) -> None:
        super().__init__()
        self.trunks, self.shapes = nn.ModuleList(trunks), shapes

    def forward(self, joined: Tensor) -> Tensor:
        parts = joined.split([shape.numel() for shape in self.shapes], dim=1)
        branches = zip(self.trunks, parts, self.shapes, strict=True)
        return torch.cat([trunk(x.unflatten(1, shape)) for trunk, x, shape in branches], dim=1)
