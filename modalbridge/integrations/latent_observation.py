"""A trained encoder as a Gymnasium wrapper, for other RL libraries."""

import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from numpy.typing import NDArray

from ..config.faults import FallbackConfig
from ..config.specs import SensorSpec
from ..data.observations import to_observation_batch
from ..inference.encoding import resolve_perception
from ..inference.env_states import create_full_masks
from ..inference.health import SensorHealthMonitor
from ..inference.perception import Perception
from ..inference.policy import Policy
from ..interfaces.modality import Modality
from ..utils.errors import InputError, NoUsableSensorError, SettingError, suggest_name
from .spaces import Keys, flatten_space

Latent = NDArray[np.float32]


class LatentObservation(gymnasium.ObservationWrapper[Latent, Any, Any], RecordConstructorArgs):
    """Replaces a Dict observation with the latent of `modalities`. No other sensor is read.

    After each step, `status` is as in `Policy.status`.

    Args:
        env: An env whose observations contain the sensors of `modalities`.
        encoder: A `Perception`, a `Policy`, or the directory of a run, a seed or a policy.
        modalities: The names of the modalities to encode.
        noise: The noise scale, as an agent's `latent_noise`: 1 to train, 0 to evaluate.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        encoder: Perception | Policy | str | Path,
        modalities: Collection[str],
        *,
        noise: float = 0.0,
    ) -> None:
        RecordConstructorArgs.__init__(
            self, encoder=encoder, modalities=modalities, noise=noise, _disable_deepcopy=True
        )
        super().__init__(env)
        if not 0 <= noise < math.inf:
            raise InputError(f"noise must be finite and non-negative, got {noise}.")
        # The wrapped agent would come to depend on private features, which other sensors lack.
        self._perception = perception = resolve_perception(encoder).with_private_features([])
        self._sensors = {
            sensor: _find_sensor(env.observation_space, sensor, perception.modalities[name])
            for name, sensor in perception.get_sensor_names(modalities).items()
        }
        # The health model is off, because an agent in training explores beyond the pairs.
        fallback = FallbackConfig(health_model=False)
        self._health = SensorHealthMonitor(perception, fallback, frames_per_second=1)
        self._initial_state = perception.create_initial_state(1, modalities)
        self._initial_state |= self._health.create_initial_state(1, modalities)
        self._state = self._initial_state
        self._noise = noise * perception.compute_latent_residuals(modalities).numpy()
        self._rng = np.random.default_rng()
        self.status: dict[str, str] = {}
        limit = np.finfo(np.float32).max
        self.observation_space = spaces.Box(-limit, limit, (perception.inputs.size,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Latent, dict[str, Any]]:
        """Clear the frame stacks and reset the env. `seed` also seeds the latent noise."""
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # Independent of the env's RNG.
        self._state = self._initial_state
        return super().reset(seed=seed, options=options)

    @torch.inference_mode()
    def observation(self, observation: Any) -> Latent:
        """Push `observation` onto the frame stacks, and return the latent [latent_dim]."""
        raw = {
            sensor: to_observation_batch(sensor, spec, value)
            for sensor, (keys, spec) in self._sensors.items()
            if (value := _get_nested_value(observation, keys)) is not None
        }
        self._state = self._health.observe(raw, create_full_masks(raw), self._state)
        self.status = self._health.get_status(self._state)
        if not self._perception.has_required_inputs(self._state):
            problem = "No sensor is usable"
            if "used" in self.status.values():
                problem = f"The encoder requires {self._perception.required_inputs}"
            raise NoUsableSensorError(f"{problem}: {self.status}. Check the env.")
        latent = self._perception(self._state)[0].numpy()
        return np.asarray(latent + self._rng.choice(self._noise), np.float32)


def _get_nested_value(observation: Any, keys: Keys) -> Any:
    for key in keys:
        if observation is not None:
            observation = observation[key] if isinstance(key, int) else observation.get(key)
    return observation


def _find_sensor(
    space: spaces.Space[Any], sensor: str, modality: Modality
) -> tuple[Keys, SensorSpec]:
    """Return the key path in `space` of a `sensor` such as "arm/angles", and its unsliced spec.

    Raises `InputError` if it is missing, or does not match `modality` after slicing.
    """
    if "" in (leaves := flatten_space(space)):
        raise InputError(
            f"The observation space is {space}. Use a Dict with the key {sensor!r}, as "
            'mb.make_env("gymnasium", id=...) does with `observation` and `render`.'
        )
    if sensor not in leaves:
        raise InputError(f"The env has no sensor {sensor!r}. {suggest_name(sensor, leaves)}")
    keys, leaf = leaves[sensor]
    if modality.sensor.text and leaf.shape is None:
        return keys, modality.sensor
    spec = modality.sensor.model_copy(update={"shape": leaf.shape or ()})
    with suppress(SettingError):
        if modality.config.part_of(spec) == modality.sensor:
            return keys, spec
    raise InputError(
        f"Sensor {sensor!r} has the space {leaf}, but the encoder expects {modality.sensor} "
        "from it. Use the env settings that the encoder was trained with."
    )
