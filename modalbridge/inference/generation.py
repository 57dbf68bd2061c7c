"""Cross-modal generation: predict one modality from observations of others."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.observations import validate_observation
from ..data.pairs import Pairs
from ..interfaces.modality import Modality
from ..utils.errors import InputError
from ..utils.files import write_atomically
from .perception import Perception
from .policy import Policy

Recording = Mapping[str, Sequence[Any] | NDArray[Any]]
"""Consecutive raw observations of one episode, by sensor."""


@dataclass(frozen=True)
class Frames:
    """A sequence of one modality's features. `values` is [frames, *feature], unscaled."""

    modality: Modality
    values: NDArray[np.float32]

    def to_file(self) -> tuple[str, bytes]:
        """Serialize `values` in the modality's file format, as (suffix, content)."""
        return self.modality.to_file(torch.from_numpy(self.values))

    def save(self, path: str | Path) -> Path:
        """Write to `path` plus the modality's suffix, such as .png, and return the full path."""
        suffix, content = self.to_file()
        output_path = Path(f"{str(path).removesuffix(suffix)}{suffix}").expanduser()
        write_atomically(output_path, content)
        return output_path


@torch.no_grad()
def generate(
    policy: Policy, readings: Recording, target: str, *, given: Collection[str] | None = None
) -> Frames:
    """Generate one frame of the modality `target` for each env step in `readings`.

    Args:
        policy: A policy that has an encoder.
        readings: Consecutive raw observations of one episode, by sensor.
        target: The name of the modality to generate.
        given: The input modalities. By default, all whose sensors are in `readings`.
    """
    perception = policy.controller.perception
    if not isinstance(perception, Perception):
        raise InputError("`policy` has no shared latent to generate from. Train an encoder.")
    perception.get_sensor_names([target])
    policy.require_known(readings)
    if given is None:
        sensors = perception.get_sensor_names(perception.modalities.names)
        given = [name for name, sensor in sensors.items() if sensor in readings]
    names = perception.get_sensor_names(given)
    features = {name: _compute_features(policy, readings, name) for name in names}
    if len(lengths := {len(array) for array in features.values()}) > 1:
        raise InputError(f"Sensors in `readings` must have equal lengths, got {sorted(lengths)}.")
    frames = np.arange(lengths.pop())
    present = dict.fromkeys(features, frames >= 0)
    pairs = Pairs(features, present, np.zeros_like(frames), frames == 0)
    stacks = {name: perception.stacks[name] for name in features}
    batches = pairs.iter_batches(frames, stacks)
    latest = [perception.generate(batch, target)[:, 0, -1] for batch in batches]
    return Frames(perception.modalities[target], torch.cat(latest).numpy())


def extract_observed_frames(policy: Policy, recording: Recording, name: str) -> Frames:
    """Return the features of modality `name` in `recording`, to compare with generated ones."""
    values = _compute_features(policy, recording, name).astype(np.float32)
    return Frames(policy.controller.perception.modalities[name], values)


def _compute_features(policy: Policy, recording: Recording, name: str) -> NDArray[Any]:
    sensor = policy.controller.perception.get_sensor_names([name])[name]
    spec, observations = policy.spec.sensors[sensor], recording.get(sensor, [])
    if not (len(observations) and np.shape(observations[0]) == spec.shape):
        raise InputError(f"readings[{sensor!r}] must be a non-empty list of {spec} observations.")
    modality = policy.controller.perception.modalities[name]
    raw = np.stack([validate_observation(sensor, spec, x) for x in observations])
    part = modality.part_of(torch.from_numpy(raw))
    if not modality.is_finite(part).all():
        raise InputError(f"Modality {name!r} contains NaN or infinity. Remove those observations.")
    part = part.to(modality.raw_dtype)
    modality.check(part)
    return modality.features(part).numpy()
