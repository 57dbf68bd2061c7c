"""Contract rules for modalities."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

import torch
from numpy.typing import ArrayLike
from torch import Tensor

import modalbridge as mb

from ..config.registry import ConfiguredPlugin
from ..config.tables import parse_table
from .assertions import is_close, require, require_round_trip, require_tensor
from .rules import Case, Contract, Report, filter_supported
from .samples import SAMPLE_SENSORS, sample_observations

LATENT_DIM = 5
BATCH_SIZE = 6
FITTING_STEPS = 150


@dataclass
class ModalityCase(Case):
    """A modality with one sensor. `readings` are its observations, or None for random ones."""

    sensor: mb.SensorSpec
    readings: ArrayLike | None

    def get_arguments(self) -> tuple[Any, ...]:
        """Return the sensor spec after the config's slice is applied."""
        return (self.configured.config.part_of(self.sensor),)

    def validate(self) -> None:
        """Check the config against the sensor, then raise InputError if `readings` are invalid."""
        self.configured.config.check(*self.get_arguments())
        sample_observations(self.sensor, self.readings)

    @cached_property
    def observations(self) -> Tensor:
        """The test observations, [batch, *sensor.shape]."""
        return sample_observations(self.sensor, self.readings)

    def compute_features(self, modality: mb.Modality) -> Tensor:
        """Return the features of `modality` for a copy of the observations."""
        return modality.features(modality.part_of(self.observations.clone()))

    def build_fitted_modality(self) -> tuple[mb.Modality, Tensor]:
        """Return a fitted modality in eval mode, and frames [BATCH_SIZE, stack, *feature]."""
        modality: mb.Modality = self.build_plugin().eval()
        features = self.compute_features(modality)
        modality.fit(features.clone())
        index = torch.arange(BATCH_SIZE)[:, None] + torch.arange(modality.config.stack)
        return modality, features[index % len(features)]


CONTRACT = Contract[ModalityCase]()


def run_contract(
    plugin: ConfiguredPlugin[mb.ModalityConfig],
    sensor: mb.SensorSpec | None,
    readings: ArrayLike | None,
) -> Report:
    """Run the modality rules on `plugin`. See `examine` for `sensor` and `readings`."""
    if sensor is None and readings is not None:
        hint = "Pass the SensorSpec of the observations."
        raise mb.InputError(f"`readings` requires `sensor`. {hint}")
    specs = [sensor] if sensor else SAMPLE_SENSORS
    cases = [ModalityCase(f"a sensor of {spec}", plugin, spec, readings) for spec in specs]
    hint = "Specify a supported sensor, as in --sensor shape=[64] --sensor dtype=float32."
    return CONTRACT.run_rules(filter_supported(cases, hint))


def _sample_prediction(modality: mb.Modality) -> Tensor:
    prediction: Tensor = modality.decoder(LATENT_DIM).eval()(torch.randn(BATCH_SIZE, LATENT_DIM))
    return prediction


def _apply_per_sample(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `function` on each sample of `inputs` as a batch of size 1, and concatenate."""
    return torch.cat(list(map(function, *(tensor.split(1) for tensor in inputs), strict=True)))


def _are_features_close(first: Tensor, second: Tensor) -> bool:
    """Compare features, allowing for rounding that depends on the batch size."""
    if first.shape != second.shape:
        return False
    if first.is_floating_point():
        return is_close(first, second, max(1e-4, 2 * torch.finfo(first.dtype).eps))
    differences = (first.long() - second.long()).abs()
    return bool(differences.max() <= 1 and differences.float().mean() < 0.01)


@CONTRACT.add_blocking_rule(
    "features-can-be-stored",
    "Return finite features of fixed shape and dtype. If this sensor is unsupported, reject it "
    "in the config's check(), or pass another `sensor`.",
)
def _check_feature_format(case: ModalityCase) -> None:
    modality = case.build_plugin()
    modality.check(modality.part_of(case.observations.clone()))
    features, blank = case.compute_features(modality), modality.blank_feature()
    shape = len(case.observations), *blank.shape
    require_tensor(features, "the result of features()", shape, blank.dtype)
    features.numpy()


@CONTRACT.add_rule(
    "features-are-fixed",
    "Features are cached before fit(). Move random and learned values to scale() or trunk().",
)
def _check_feature_determinism(case: ModalityCase) -> None:
    features = case.compute_features(case.build_plugin())
    require(is_close(case.compute_features(case.build_plugin(1)), features), "features are random")
    after_fit = case.compute_features(case.build_fitted_modality()[0])
    require(is_close(after_fit, features), "fit() changes the features")


@CONTRACT.add_rule(
    "network-keys-leave-features", "Remove the key from `network_keys`, or stale pairs are reused."
)
def _check_network_keys(case: ModalityCase) -> None:
    config, features = case.configured.config, case.compute_features(case.build_plugin())
    for key in sorted(config.network_keys):
        require(key in type(config).model_fields, f"network_keys has the unknown key {key!r}")
        for value in _iter_other_values(config, key):
            with suppress(mb.SettingError):
                other = parse_table(type(config), config.model_dump(mode="json") | {key: value})
                changed = replace(case, configured=ConfiguredPlugin(case.configured.plugin, other))
                matches = is_close(case.compute_features(changed.build_plugin()), features)
                require(matches, f"{key} = {value!r} changes the features")


def _iter_other_values(config: mb.ModalityConfig, key: str) -> Iterator[Any]:
    match getattr(config, key):
        case bool(flag):
            yield not flag
        case int(number) | float(number):
            yield from (number + 1, number / 2)
        case str():
            options = get_args(type(config).model_fields[key].annotation)
            yield from (option for option in options if isinstance(option, str))
        case list(items):
            yield items[:-1]


@CONTRACT.add_blocking_rule(
    "trunk-reads-scaled-frames",
    "scale() must map [batch, stack, *feature] to float32. trunk() must return a network from "
    "that to [batch, width], and the width.",
)
def _check_trunk_shape(case: ModalityCase) -> None:
    modality, frames = case.build_fitted_modality()
    scaled = modality.scale(frames)
    require_tensor(scaled, "the result of scale()", (BATCH_SIZE, *scaled.shape[1:]), torch.float32)
    trunk, width = modality.trunk()
    require_tensor(trunk(scaled), "the trunk's output", (BATCH_SIZE, width))


@CONTRACT.add_blocking_rule(
    "error-scores-each-row",
    "error() must map a prediction and unscaled frames to a differentiable float32 [batch].",
)
def _check_error_format(case: ModalityCase) -> None:
    modality, frames = case.build_fitted_modality()
    error = modality.error(_sample_prediction(modality), frames)
    require_tensor(error, "the result of error()", (BATCH_SIZE,), torch.float32)
    require(error.requires_grad, "error() is detached from the decoder")
    require(0 < modality.error_weight < torch.inf, f"error_weight is {modality.error_weight}")


@CONTRACT.add_rule(
    "expected-agrees-with-error",
    "expected() must invert the scaling: return float32 [batch, stack, *feature] in the units of "
    "features(), with NaN for elements that the decoder does not predict.",
)
def _check_expected_minimizes_error(case: ModalityCase) -> None:
    modality, frames = case.build_fitted_modality()
    prediction = _sample_prediction(modality).detach().requires_grad_()
    optimizer = torch.optim.Rprop([prediction], step_sizes=(1e-6, 1e4))
    for _ in range(FITTING_STEPS):
        optimizer.zero_grad()
        if (error := modality.error(prediction, frames.clone()).sum()).isfinite():
            best = prediction.detach().clone()
            error.backward()
            optimizer.step()
    expected = modality.expected(best)
    require_tensor(expected.nan_to_num(), "the result of expected()", frames.shape, torch.float32)
    predicted = ~expected.isnan()
    distance = (expected - frames.float())[predicted].abs().mean()
    baseline = (frames.float() - frames.float().mean(dim=0))[predicted].abs().mean()
    message = f"at minimal error(), expected() has MAE {distance:.3g}; the mean has {baseline:.3g}"
    require(distance <= 0.25 * baseline + 1e-3, message)


@CONTRACT.add_rule(
    "rows-are-independent",
    "Support batch size 1: avoid batch statistics, squeeze() with no dim, and nn.BatchNorm1d.",
)
def _check_batch_independence(case: ModalityCase) -> None:
    modality, frames = case.build_fitted_modality()
    actual = _apply_per_sample(modality.features, modality.part_of(case.observations.clone()))
    expected = case.compute_features(modality)
    require(_are_features_close(actual, expected), "features() depends on the batch")
    trunk, decoder = modality.trunk()[0], modality.decoder(LATENT_DIM)
    scaled, latents = modality.scale(frames.clone()), torch.randn(BATCH_SIZE, LATENT_DIM)
    mb.set_training_mode(trunk)(scaled[:1].clone())
    mb.set_training_mode(decoder)(latents[:1])
    prediction = _sample_prediction(modality)
    calls: dict[str, tuple[Any, ...]] = {
        "scale()": (modality.scale, frames),
        "the trunk": (trunk.eval(), scaled),
        "the decoder": (decoder.eval(), latents),
        "error()": (modality.error, prediction, frames),
        "expected()": (modality.expected, prediction),
    }
    for name, (function, *inputs) in calls.items():
        with torch.no_grad():
            actual = _apply_per_sample(function, *(tensor.clone() for tensor in inputs))
            expected = function(*(tensor.clone() for tensor in inputs))
        require(is_close(actual, expected, 1e-3), f"{name} depends on the batch")


@CONTRACT.add_rule("leaves-inputs-alone", "Avoid in-place operations: input tensors are shared.")
def _check_inputs_unmodified(case: ModalityCase) -> None:
    modality, frames = case.build_fitted_modality()
    prediction = _sample_prediction(modality).detach()
    calls = {
        "features": [modality.part_of(case.observations)],
        "scale": [frames],
        "error": [prediction, frames],
        "expected": [prediction],
    }
    for name, inputs in calls.items():
        copies = [tensor.clone() for tensor in inputs]
        getattr(modality, name)(*copies)
        require(is_close(copies, inputs), f"{name}() modified an argument in place")


@CONTRACT.add_rule(
    "statistics-are-saved",
    "Only state_dict() is saved. Use mb.Scaler, or register full-shape buffers in __init__.",
)
def _check_state_dict_round_trip(case: ModalityCase) -> None:
    def compute_outputs(model: mb.Modality) -> list[Tensor]:
        scaled, error = model.scale(frames.clone()), model.error(prediction, frames.clone())
        return [scaled, error, model.expected(prediction.clone())]

    modality, frames = case.build_fitted_modality()
    prediction = _sample_prediction(modality).detach()
    require_round_trip(modality, case.build_plugin(1), compute_outputs, "the scaling differs")


@CONTRACT.add_rule("fits-constant-features", "Clamp the divisor in scale() above zero.")
def _check_constant_features(case: ModalityCase) -> None:
    modality, frames = case.build_fitted_modality()
    features = case.compute_features(modality)
    modality.fit(features[:1].expand_as(features).clone())
    results = modality.scale(frames.clone()), modality.error(_sample_prediction(modality), frames)
    is_finite = all(result.isfinite().all() for result in results)
    require(is_finite, "scale() or error() is not finite after fit() on constant features")


@CONTRACT.add_rule("networks-are-new", "Build new layers in trunk() and decoder(). Store none.")
def _check_networks_unshared(case: ModalityCase) -> None:
    modality = case.build_plugin()
    networks = [modality.trunk()[0] for _ in range(2)]
    networks += [modality.decoder(LATENT_DIM) for _ in range(2)]
    ids = [id(weight) for module in (modality, *networks) for weight in module.parameters()]
    require(len(set(ids)) == len(ids), "networks share parameters with each other or the modality")


@CONTRACT.add_rule("works-in-bfloat16", "Call .float() on the prediction in error().")
def _check_autocast(case: ModalityCase) -> None:
    modality, frames = case.build_fitted_modality()
    trunk, width = modality.trunk()
    with mb.autocast("bfloat16"):
        output = trunk(modality.scale(frames.clone()))
        error = modality.error(_sample_prediction(modality), frames)
    require_tensor(output, "the trunk's output", (BATCH_SIZE, width))
    require_tensor(error, "the result of error()", (BATCH_SIZE,), torch.float32)


@CONTRACT.add_rule(
    "writes-a-file",
    "to_file() must map float [frames, *feature] to a suffix, such as '.png', and bytes.",
)
def _check_file_output(case: ModalityCase) -> None:
    modality, frames = case.build_fitted_modality()
    generated = modality.expected(_sample_prediction(modality).detach())
    for features in (frames[:, -1].float(), generated[:, -1], generated[:1, -1]):
        suffix, content = modality.to_file(features)
        require(suffix[:1] == "." and suffix[1:].isalnum(), f"the suffix is {suffix!r}")
        require(isinstance(content, bytes) and content, "the content is empty, or is not bytes")
