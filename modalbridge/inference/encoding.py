"""Application of a trained encoder to arrays of raw observations, with no agent."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..config.specs import SensorSpec
from ..data.batch import Batch
from ..data.observations import encode_text, validate_observation
from ..data.pairs import Pairs
from ..interfaces.modality import Modality
from ..utils.errors import InputError, suggest_name
from .perception import Perception
from .policy import Policy
from .policy_files import load_encoder

type Axes = Literal["batch", "time", "batch,time"]
type Mask = NDArray[np.bool_]

_AXIS_COUNTS = {None: 0, "batch": 1, "time": 1, "batch,time": 2}
# Observations are converted in chunks, so that memory-mapped input is never loaded whole.
CHUNK_ELEMENTS, MIN_CHUNK_SIZE, MAX_CHUNK_SIZE = 2**24, 16, 1024


@torch.no_grad()
def encode_observations(
    encoder: Perception | Policy | str | Path,
    observations: Mapping[str, ArrayLike | None],
    *,
    axes: Axes | None = None,
    modalities: Collection[str] | None = None,
    present: Mapping[str, ArrayLike] | None = None,
    episode_starts: ArrayLike | None = None,
) -> Any:
    """Return the shared latent of raw `observations`, as float32 [*axes, latent_dim].

    The result is a CPU tensor if any observation is a tensor, and otherwise a NumPy array. It is
    NaN at a step that has no modality. An observation that contains NaN counts as absent.

    Args:
        encoder: A `Perception`, a `Policy`, or the directory of a run, a seed or a policy.
        observations: By sensor, an array [*axes, *shape]. Any subset of the sensors is enough.
        axes: The leading axes. None is one observation, "batch" is unrelated observations, "time"
            is consecutive env steps, and "batch,time" is several sequences. Frames are stacked
            along `time`; at a first step and after an absence, one frame fills the stack.
        modalities: The modalities to encode, in which case other sensors are ignored. By default,
            all that read a sensor in `observations`.
        present: By sensor, a mask [*axes] that is False where the observation is absent.
        episode_starts: A mask [*axes] of the steps at which the frame stacks restart.

    Raises:
        InputError: If a name, a shape or a dtype is wrong, or a value is out of range.
    """
    perception = resolve_perception(encoder)
    specs = get_encoder_sensor_specs(encoder if isinstance(encoder, Policy) else perception)
    if axes not in _AXIS_COUNTS:
        raise InputError(f"`axes` must be one of {list(_AXIS_COUNTS)}, got {axes!r}.")
    sensors = _select_modalities(perception, observations, modalities)
    arrays = {x: _to_array(observations[x], f"observations[{x!r}]") for x in sensors.values()}
    shapes = {x: _get_leading_shape(x, specs[x], array, axes) for x, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        raise InputError(f"The {axes} axes of `observations` must be equal, got {shapes}.")
    shape, count = next(iter(shapes.values())), math.prod(next(iter(shapes.values())))
    arrays = {x: array.reshape(count, *array.shape[len(shape) :]) for x, array in arrays.items()}
    masks = {sensor: np.ones(count, bool) for sensor in arrays}
    for sensor, mask in (present or {}).items():
        if sensor not in observations:
            hint = suggest_name(sensor, list(observations))
            raise InputError(f"`present` has {sensor!r}, which `observations` lacks. {hint}")
        masks[sensor] = _to_flat_mask(mask, shape, f"present[{sensor!r}]")
    starts = np.arange(count) % (shape[-1] if axes in ("time", "batch,time") else 1) == 0
    if episode_starts is not None:
        starts |= _to_flat_mask(episode_starts, shape, "episode_starts")

    latents = torch.full((count, perception.encoder.config.latent_dim), torch.nan)
    stacks = {name: perception.encoder.stacks[name] for name in sensors}
    max_size = max(math.prod(specs[sensor].shape) for sensor in arrays)
    chunk_size = min(max(CHUNK_ELEMENTS // max_size, MIN_CHUNK_SIZE), MAX_CHUNK_SIZE)
    for start in range(0, count, chunk_size):
        # The chunk includes the earlier steps that its first frame stacks contain.
        first = max(start + 1 - max(stacks.values()), 0)
        steps, features, usable = slice(first, start + chunk_size), {}, {}
        for name, x in sensors.items():
            arguments = x, specs[x], arrays[x][steps], masks[x][steps]
            features[name], usable[name] = _compute_features(
                perception.modalities[name], *arguments
            )
        indices = np.flatnonzero(np.any(list(usable.values()), axis=0))
        if len(indices := indices[indices >= start - first]):
            pairs = Pairs(features, usable, np.zeros(len(starts[steps]), np.int64), starts[steps])
            batch = pairs.batch(indices[:, None], stacks)
            latents[first + indices] = compute_shared_latent(perception, batch)
    latents = latents.reshape(*shape, latents.shape[1])
    return latents if any(isinstance(observations[x], Tensor) for x in arrays) else latents.numpy()


def compute_shared_latent(perception: Perception, batch: Batch) -> Tensor:
    """Return the whitened latent [batch, latent_dim] of `batch`, whose time axis has size 1."""
    return perception.encode(batch)[:, 0, : perception.encoder.config.latent_dim]


def resolve_perception(encoder: Perception | Policy | str | Path) -> Perception:
    """Return `encoder` itself, the encoder of a policy, or the one saved in a directory."""
    if isinstance(encoder, str | Path):
        return load_encoder(encoder)
    pipeline = encoder.controller.perception if isinstance(encoder, Policy) else encoder
    if not isinstance(pipeline, Perception):
        raise InputError(
            f"`encoder` is a {type(encoder).__name__} with no shared latent. Pass the result of "
            "train_encoder, or a policy or a run that has an encoder."
        )
    return pipeline


def get_encoder_sensor_specs(encoder: Perception | Policy) -> dict[str, SensorSpec]:
    """Return the spec, before slicing, of each sensor that the modalities of `encoder` read."""
    perception, specs = resolve_perception(encoder), {}
    known = encoder.spec.sensors if isinstance(encoder, Policy) else perception.sensor_specs
    for name in perception.shared_modalities:
        modality = perception.modalities[name]
        sensor = modality.sensor_name(name)
        if modality.config.slice and sensor not in known:
            raise InputError(
                f"The modality {name!r} has a slice, so the shape of the sensor {sensor!r} is "
                "unknown. Set the encoder's `sensor_specs` to the world's `spec.sensors`."
            )
        specs[sensor] = known.get(sensor, modality.sensor)
    return dict(sorted(specs.items()))


def _select_modalities(
    perception: Perception, observations: object, modalities: Collection[str] | None
) -> dict[str, str]:
    """Map each modality to encode to its sensor."""
    known = perception.get_sensor_names(perception.shared_modalities)
    sensors = sorted(set(known.values()))
    if not isinstance(observations, Mapping):
        raise InputError(f"`observations` must be keyed by sensor, as in {{{sensors[0]!r}: ...}}.")
    if modalities is None:
        all_sensors = perception.get_sensor_names(perception.modalities.names).values()
        for sensor in observations.keys() - all_sensors:
            raise InputError(
                f"The encoder reads no sensor {sensor!r}. {suggest_name(str(sensor), sensors)} To "
                "ignore it, pass `modalities`."
            )
        modalities = [name for name, x in known.items() if observations.get(x) is not None]
        if not modalities:
            raise InputError(f"`observations` is empty. Pass at least one of {sensors}.")
    selected = perception.get_sensor_names(modalities)
    for name, sensor in selected.items():
        if name not in known:
            raise InputError(f"The modality {name!r} is not an input of the shared latent.")
        if observations.get(sensor) is None:
            raise InputError(f"`observations` lacks the sensor {sensor!r} of modality {name!r}.")
    return selected


def _to_array(values: Any, parameter: str) -> NDArray[Any]:
    try:
        return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot convert `{parameter}` to one NumPy array: {error}") from None


def _to_flat_mask(values: ArrayLike, shape: tuple[int, ...], parameter: str) -> Mask:
    mask = _to_array(values, parameter)
    if mask.shape != shape or mask.dtype != bool:
        raise InputError(
            f"`{parameter}` must be bool {list(shape)}, got {mask.dtype} {list(mask.shape)}."
        )
    return mask.ravel()


def _get_leading_shape(
    sensor: str, spec: SensorSpec, array: NDArray[Any], axes: Axes | None
) -> tuple[int, ...]:
    """Return the sizes of `axes` in `array`, whose other axes must be one observation's."""
    count, is_text = _AXIS_COUNTS[axes], spec.text and array.dtype.kind in "UT"
    if array.ndim < count or array.shape[count:] != (() if is_text else spec.shape):
        raise InputError(
            f"observations[{sensor!r}] has the shape {list(array.shape)}, but axes={axes!r} "
            f"expects {count} leading axes before one observation, which is {spec}. Pass "
            'axes="time" for consecutive env steps, "batch" for unrelated observations, '
            '"batch,time" for several sequences, or None for one observation.'
        )
    return array.shape[:count]


def _compute_features(
    modality: Modality, sensor: str, spec: SensorSpec, values: NDArray[Any], mask: Mask
) -> tuple[NDArray[Any], Mask]:
    """Return the features of `values` [steps, ...], and `mask` without the non-finite steps."""
    template, mask = modality.blank_feature().numpy(), mask.copy()
    features = np.zeros((len(mask), *template.shape), template.dtype)
    if not len(values := values[mask]):
        return features, mask
    if spec.text and values.dtype.kind in "UT":
        values = np.stack([encode_text(sensor, spec, text) for text in values.tolist()])
    batch_spec = spec.model_copy(update={"shape": (len(values), *spec.shape)})
    raw = modality.part_of(torch.from_numpy(validate_observation(sensor, batch_spec, values)))
    finite = modality.is_finite(raw)
    if raw.dtype != modality.raw_dtype:  # An integer sensor's observations were floats with NaN.
        validate_observation(sensor, batch_spec, np.nan_to_num(values, posinf=0, neginf=0))
    mask[mask.copy()] = finite.numpy()
    if len(raw := raw[finite]):
        try:
            modality.check(raw)
        except InputError as error:
            raise InputError(f"observations[{sensor!r}] is invalid. {error}") from None
        features[mask] = modality.features(raw).numpy()
    return features, mask
