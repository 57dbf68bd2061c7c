"""Numerical comparison of an exported ONNX model with its source module."""

from collections import Counter
from contextlib import suppress

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from ..config.specs import SensorSpec
from ..utils.errors import InputError, PluginError
from .flat_module import FlatModule

BATCH_SIZE, STEP_COUNT = 16, 16
# Quantized features and near-tied actions amplify rounding errors, so some mismatches are allowed.
RELATIVE_TOLERANCE, MAX_MISMATCH_FRACTION = 0.01, 0.02
# Errors in the other state entries propagate to the compared outputs one step later.
_COMPARED_STATE = ("next_state/latent", "next_state/memory", "next_state/action")


@torch.no_grad()
def verify_model(flat: FlatModule, model: bytes) -> None:
    """Compare `model` with `flat` on random observations, some absent, stale or NaN.

    Raises:
        PluginError: If onnxruntime cannot load `model`, or if its outputs differ.
    """
    session = _create_session(model)
    rng, mismatches = np.random.default_rng(0), Counter[str]()
    torch_state, onnx_state = (flat.create_initial_inputs(BATCH_SIZE) for _ in range(2))
    input_names = set(torch_state)
    for step in range(STEP_COUNT):
        samples = _sample_inputs(flat, step, rng).items()
        inputs = {name: value for name, value in samples if name in input_names}
        expected = flat(torch_state | inputs)
        feed = {name: value.numpy() for name, value in (onnx_state | inputs).items()}
        outputs = map(torch.from_numpy, session.run(list(expected), feed))
        actual = dict(zip(expected, outputs, strict=True))
        for name in expected:
            if name in _COMPARED_STATE or not name.startswith("next_state/"):
                mismatches[name] += _count_mismatches(actual[name], expected[name])
        torch_state, onnx_state = _extract_next_state(expected), _extract_next_state(actual)
        # A memory would carry one rounding error into every later step, and count it each time.
        onnx_state |= _extract_next_state(
            {k: x for k, x in expected.items() if k in _COMPARED_STATE}
        )
    limit = MAX_MISMATCH_FRACTION * BATCH_SIZE * STEP_COUNT
    if names := [name for name, count in mismatches.items() if count > limit]:
        raise PluginError(
            f"The ONNX model and the {flat.kind} disagree on {', '.join(names)}; no file was "
            "written. A plugin's forward pass must be deterministic and stateless."
        )


def _create_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions have no narrower base class.
        raise PluginError(
            "onnxruntime cannot load the exported model; no file was written. Replace the "
            f"unsupported operation or dtype in the plugin: {error}"
        ) from error


def _sample_inputs(flat: FlatModule, step: int, rng: np.random.Generator) -> dict[str, Tensor]:
    def sample_mask(probability: float) -> Tensor:
        return torch.from_numpy(rng.random(BATCH_SIZE) < probability)

    fps = flat.frames_per_second
    now = torch.full((BATCH_SIZE,), step / fps, dtype=torch.float64)
    inputs = {"now": now.masked_fill(sample_mask(0.5), torch.nan)}
    # The health model rejects random observations, so without this they would reach no network.
    inputs["state/skip_masking"] = sample_mask(0.75)
    for sensor, spec in flat.sensors.items():
        observations = _scale_into_range(flat, sensor, _sample_observations(spec, rng))
        if observations.is_floating_point():
            observations[sample_mask(0.05)] = torch.nan
        timestamps = now - sample_mask(0.1) * 10 / fps
        inputs[f"reading/{sensor}"] = observations
        inputs[f"present/{sensor}"] = sample_mask(0.75)
        inputs[f"timestamp/{sensor}"] = timestamps.masked_fill(sample_mask(0.2), torch.nan)
    return inputs


def _sample_observations(spec: SensorSpec, rng: np.random.Generator) -> Tensor:
    """Sample small values, because `spec.low` and `spec.high` may span the dtype's full range."""
    high = 1 if spec.dtype.startswith("float") else 127
    values = np.clip(rng.uniform(0, high, (BATCH_SIZE, *spec.shape)), spec.low, spec.high)
    samples = values > high / 2 if spec.dtype == "bool" else values
    return torch.from_numpy(samples.astype(spec.dtype))


def _scale_into_range(flat: FlatModule, sensor: str, observations: Tensor) -> Tensor:
    """Halve `observations` until valid: a modality's range can be narrower than its sensor's."""
    modalities = flat.pipeline.input_modalities.items()
    consumers = [modality for name, modality in modalities if modality.sensor_name(name) == sensor]
    for _ in range(8):
        with suppress(InputError):
            for modality in consumers:
                modality.check(modality.part_of(observations))
            break
        observations = (observations / 2).to(observations.dtype)
    return observations


def _count_mismatches(actual: Tensor, expected: Tensor) -> int:
    """Count the batch elements whose L2 error exceeds the tolerance, which is 0 for non-floats."""
    is_exact = not expected.is_floating_point()
    actual, expected = (x.double().nan_to_num().reshape(BATCH_SIZE, -1) for x in (actual, expected))
    tolerance = 0 if is_exact else RELATIVE_TOLERANCE * expected.norm(dim=1) + 1e-4
    return int(((actual - expected).norm(dim=1) > tolerance).sum())


def _extract_next_state(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix("next_"): x for key, x in outputs.items() if key.startswith("next_")}
