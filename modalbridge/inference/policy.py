"""The deployment interface of a trained policy: raw observations in, one action out."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..config.action_converter import ActionConverter
from ..config.faults import FallbackConfig
from ..config.registry import Registry
from ..config.specs import WorldSpec, to_action_space
from ..config.tables import parse_table
from ..data.observations import to_observation_batch
from ..interfaces.agent import Agent
from ..interfaces.memory import Memory
from ..utils.errors import InputError
from ..utils.files import write_atomically
from .controller import Controller, predict_chunk
from .observation_pipeline import ObservationPipeline
from .policy_batch import PolicyBatch, get_ages
from .policy_files import POLICY_FILENAME, dump_policy, read_policy
from .policy_inputs import check_sensor_names, parse_timestamp


class Policy:
    """Runs scaling, frame stacking, fallback, memory, action repeat and action mapping.

    After each `act`, `status` maps every modality to "used", or to the reason that it was masked,
    such as "absent", "blank" or "stuck".
    """

    def __init__(
        self,
        perception: ObservationPipeline,
        agent: Agent,
        spec: WorldSpec,
        action_repeat: int = 1,
        fallback: FallbackConfig | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.agent, self.spec, fallback = agent, spec, fallback or FallbackConfig()
        self.controller = Controller(perception, agent.actor, spec, action_repeat, fallback, memory)
        self.modalities = perception.input_modalities
        self.sensors = sorted(set(perception.get_sensor_names(self.modalities.names).values()))
        self._action_converter = ActionConverter(spec.action_space)
        is_unencoded = spec.action_space == to_action_space(spec.actions)
        self._is_flat_box = is_unencoded and spec.action_space.kind == "box"
        self._present = torch.ones(1, dtype=torch.bool)
        self._initial_state = self.controller.create_initial_state(1, self.modalities.names)
        self.reset()

    @classmethod
    def load(cls, folder: str | Path, *, registry: Registry | None = None) -> Policy:
        """Load the policy in the directory `folder`.

        `registry` (by default, the installed plugins) must have its modality, encoder, memory and
        agent plugins. The world plugin and Tianshou are not required.
        """
        return cls(*read_policy(Path(folder).expanduser(), registry or Registry.installed()))

    def save(self, folder: str | Path, *, registry: Registry | None = None) -> None:
        """Write the policy to the directory `folder`, atomically replacing any existing one."""
        write_atomically(Path(folder, POLICY_FILENAME).expanduser(), self.to_bytes(registry))

    def to_bytes(self, registry: Registry | None = None) -> bytes:
        """Serialize to the content of a policy file. `registry` supplies the plugin names."""
        return dump_policy(self.controller, self.agent, self.spec, registry or Registry.installed())

    def with_fallback(self, **settings: Any) -> Policy:
        """Return a policy that shares these networks, with `settings` overriding `[fallback]`."""
        base = self.controller
        fallback = parse_table(FallbackConfig, base.fallback.model_dump() | settings)
        args = base.perception, self.agent, self.spec, base.action_repeat
        return Policy(*args, fallback, base.memory)

    def can_act_on(self, modalities: Collection[str]) -> bool:
        """Return whether valid observations of only `modalities` suffice for an action."""
        pipeline = self.controller.perception
        return pipeline.required_inputs.is_met_by(
            modalities and pipeline.get_sensor_names(modalities)
        )

    def create_batch(self, size: int) -> PolicyBatch:
        """Return a batch of `size` robots that share these networks, each with its own state."""
        return PolicyBatch(self.controller, self.spec, size)

    def reset(self) -> None:
        """Clear the frame stacks, memory and sensor status. Call before each episode."""
        self.status: dict[str, str] = {}
        self._state = self._initial_state

    @property
    def ages(self) -> dict[str, int]:
        """The age in env steps of each present modality's last observation, by its timestamp."""
        return get_ages(self._state, self.status, 0)

    @torch.inference_mode()
    def act(
        self,
        readings: Mapping[str, ArrayLike | None],
        timestamps: Mapping[str, float | None] | None = None,
        now: float | None = None,
    ) -> Any:
        """Return the action for one env step, as an element of the env's own action space.

        Args:
            readings: One raw observation per sensor. Omit a failed sensor, or pass None for it.
            timestamps: The capture time of each observation, in seconds on one clock. If the
                world has no frame rate, only `int` env step counts are accepted.
            now: The current time on that clock. By default, the newest timestamp of `readings`.

        Raises:
            InputError: If a sensor name, an observation or a timestamp is invalid.
            NoUsableSensorError: If required inputs are missing and there is no safe action.
        """
        self.require_known(readings)
        self.require_known(timestamps := {} if timestamps is None else timestamps, "timestamps")
        raw = {
            sensor: to_observation_batch(sensor, self.spec.sensors[sensor], observation)
            for sensor in self.sensors
            if (observation := readings.get(sensor)) is not None
        }
        times = {
            sensor: self._to_time_batch(time)
            for sensor, time in timestamps.items()
            if sensor in raw
        }
        current_time = None if now is None else self._to_time_batch(now)
        masks = dict.fromkeys(raw, self._present)
        action, state = self.controller.forward(raw, masks, self._state, times, current_time)
        self._state, self.status = state, self.controller.health.get_status(state)
        self.controller.require_action(state)
        if self._is_flat_box:  # Skipping the conversion saves 3% of a small policy's step.
            return action.numpy()[0]
        return self._action_converter.to_env_actions(action.numpy())[0]

    @torch.inference_mode()
    def predict_chunk(self) -> list[Any]:
        """Return the env actions that the latest `act` planned: its own, and then the later ones.

        There is one per agent step: `agent.chunk` for a cloned policy, and otherwise one.
        """
        if not (self.status and self._state["has_input"][0]):
            raise InputError("There is no planned action. Call act with usable observations first.")
        chunk = predict_chunk(self.agent, self._state)
        return self._action_converter.to_env_actions(chunk[0].numpy())

    def require_known(self, by_sensor: Mapping[str, object], what: str = "readings") -> None:
        """Raise InputError unless `by_sensor` is keyed by known sensors. `what` is its name."""
        check_sensor_names(by_sensor, what, self.spec, self.sensors)

    def _to_time_batch(self, value: object) -> Tensor:
        return torch.from_numpy(np.array([parse_timestamp(value, self.spec.frames_per_second)]))
