"""One policy for several robots or envs, with one forward pass per env step."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..config.action_converter import ActionConverter
from ..config.specs import WorldSpec
from ..data.batch import where_present
from ..data.observations import validate_observation
from ..utils.errors import InputError
from .controller import Controller
from .policy_inputs import check_sensor_names, parse_timestamp

type Timestamps = ArrayLike | Sequence[float | None] | None


class PolicyBatch:
    """Acts for `size` robots, as `size` separate policies would. Use `Policy.create_batch`."""

    def __init__(self, controller: Controller, spec: WorldSpec, size: int) -> None:
        if not isinstance(size, int | np.integer) or size < 1:
            raise InputError(f"A batch's size must be an integer of at least 1, got {size!r}.")
        self.size, self._controller, self._spec = int(size), controller, spec
        names = controller.perception.input_modalities.names
        self._sensors = sorted(set(controller.perception.get_sensor_names(names).values()))
        self._action_converter = ActionConverter(spec.action_space)
        self._state = self._initial_state = controller.create_initial_state(self.size, names)
        self._has_acted = np.zeros(self.size, bool)

    @torch.inference_mode()
    def reset(self, indices: ArrayLike | None = None) -> None:
        """Start a new episode for `indices`: an index, a list of them, or a mask. Default: all."""
        mask = np.ones(self.size, bool) if indices is None else self._to_mask(indices)
        is_reset = torch.from_numpy(mask)
        self._state = {
            key: where_present(is_reset, initial, self._state[key])
            for key, initial in self._initial_state.items()
        }
        self._has_acted &= ~mask

    @property
    def status(self) -> list[dict[str, str]]:
        """Each robot's `Policy.status`."""
        return [
            self._controller.health.get_status(self._state, index) if has_acted else {}
            for index, has_acted in enumerate(self._has_acted)
        ]

    @property
    def ages(self) -> list[dict[str, int]]:
        """Each robot's `Policy.ages`."""
        return [get_ages(self._state, status, index) for index, status in enumerate(self.status)]

    @property
    def usable(self) -> list[bool]:
        """Whether each robot had enough usable sensors at the last `act`."""
        return list(self._state["has_input"].tolist())

    @torch.inference_mode()
    def act(
        self,
        observations: Mapping[str, ArrayLike | Sequence[ArrayLike | None] | None],
        timestamps: Mapping[str, Timestamps] | None = None,
        now: Timestamps = None,
    ) -> list[Any]:
        """Return each robot's action. With no usable sensor, it is the safe action or else None.

        Args:
            observations: By sensor, an array [size, *shape] or a list of `size` raw observations,
                with None for each robot that has none.
            timestamps: By sensor, the capture time for all robots or for each, as in `Policy.act`.
            now: The current time, for all robots or for each.

        Raises:
            InputError: If a sensor name, an observation or a timestamp is invalid. No robot
                advances.
        """
        timestamps = {} if timestamps is None else timestamps
        check_sensor_names(observations, "observations", self._spec, self._sensors)
        check_sensor_names(timestamps, "timestamps", self._spec, self._sensors)
        raw, present = {}, {}
        for sensor in self._sensors:
            if batch := self._stack_observations(sensor, observations.get(sensor)):
                raw[sensor], present[sensor] = batch
        times = {
            sensor: self._stack_timestamps(values, f"timestamps[{sensor!r}]")
            for sensor, values in timestamps.items()
            if sensor in raw
        }
        current_time = None if now is None else self._stack_timestamps(now, "now")
        actions, self._state = self._controller(raw, present, self._state, times, current_time)
        self._has_acted[:] = True
        has_action = self._state["has_input"] | (self._controller.fallback.safe_action is not None)
        env_actions = iter(self._action_converter.to_env_actions(actions[has_action].numpy()))
        return [next(env_actions) if is_set else None for is_set in has_action.tolist()]

    def _stack_observations(self, sensor: str, values: Any) -> tuple[Tensor, Tensor] | None:
        """Return the observations [size, *shape] and their presence mask, or None if all absent."""
        if values is None:
            return None
        self._check_length(values, f"observations[{sensor!r}]")
        arrays, spec = {}, self._spec.sensors[sensor]
        for index, value in enumerate(values):
            try:
                if value is not None:
                    arrays[index] = validate_observation(sensor, spec, value, allow_overflow=True)
            except InputError as error:
                raise InputError(f"At batch index {index}: {error}") from None
        if not arrays:
            return None
        placeholder = next(iter(arrays.values()))
        batch = np.stack([arrays.get(index, placeholder) for index in range(self.size)])
        return torch.from_numpy(batch), torch.tensor([i in arrays for i in range(self.size)])

    def _stack_timestamps(self, values: Any, parameter: str) -> Tensor:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple):
            values = [values] * self.size
        self._check_length(values, parameter)
        timestamps = [parse_timestamp(value, self._spec.frames_per_second) for value in values]
        return torch.tensor(timestamps, dtype=torch.float64)

    def _check_length(self, values: Any, parameter: str) -> None:
        is_sequence = isinstance(values, Sized) and not isinstance(values, str | bytes | Mapping)
        is_scalar_array = getattr(values, "shape", None) == ()
        length = len(values) if is_sequence and not is_scalar_array else None
        if length != self.size:
            actual = f"a {type(values).__name__}" if length is None else length
            raise InputError(
                f"`{parameter}` must have {self.size} entries, one per robot, got {actual}."
            )

    def _to_mask(self, indices: ArrayLike) -> NDArray[np.bool_]:
        array = np.asarray(indices)
        if array.dtype == bool and array.shape == (self.size,):
            return array.copy()
        is_integer = array.dtype.kind in "iu" or not array.size
        if not is_integer or ((array < 0) | (array >= self.size)).any():
            raise InputError(
                f"`indices` must be integers in [0, {self.size}) or a boolean mask of length "
                f"{self.size}, got {indices!r}."
            )
        return np.isin(np.arange(self.size), array)


def get_ages(state: Mapping[str, Tensor], status: Mapping[str, str], index: int) -> dict[str, int]:
    """Return the age in `state` of each modality of env `index` whose `status` is not absent."""
    return {name: int(state[f"age/{name}"][index]) for name in status if status[name] != "absent"}
