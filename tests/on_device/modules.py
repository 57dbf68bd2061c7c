"""Each modality, encoder and memory reproduces the CPU's losses and gradients on the device."""

from copy import deepcopy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import modalbridge as mb
from modalbridge.testing.samples import SAMPLE_ACTIONS, sample_observations
from tests.on_device.all_plugins import build_plugin, list_plugin_names

SMALL_LAYERS = {"hidden": [8], "decoder_hidden": [8]}
IMAGE_SPEC = mb.SensorSpec(shape=(12, 12, 3), dtype="uint8")
VECTOR_SPEC = mb.SensorSpec(shape=(8,), dtype="float32", low=0, high=10)
MODALITY_CASES = {
    "vector": (VECTOR_SPEC, {"norm": "batch"}),
    "image": (
        IMAGE_SPEC,
        {"layout": "HWC", "convolutions": [{"channels": 2, "kernel": 3, "stride": 2}]},
    ),
    "sound": (mb.SensorSpec(shape=(2, 64), dtype="int16", sample_rate=8000), {}),
    "sound in bands": (
        mb.SensorSpec(shape=(1500,), dtype="int16", sample_rate=44_100),
        {"bands": 8},
    ),
    "grid": (mb.SensorSpec(shape=(3, 3), dtype="int64", low=0, high=5), {}),
    "text": (mb.SensorSpec(shape=(40,), dtype="uint8", text=True), {"words": 6, "vocabulary": 8}),
    "lidar": (VECTOR_SPEC, {"channels": [2]}),
    "new_modality": (VECTOR_SPEC, {}),
}


def build_fitted_modality(case):
    sensor, settings = MODALITY_CASES[case]
    modality = build_plugin("modality", case.split()[0], sensor, **SMALL_LAYERS, **settings)
    raw = sample_observations(sensor, None)
    modality.fit(modality.features(raw))
    return modality, raw


def stack_features(modality, raw):
    return torch.stack([modality.features(raw.roll(n, 0)) for n in range(modality.config.stack)], 1)


def compute_gradients(losses, module):
    sum(losses.values()).backward()
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    assert gradients
    return gradients


def assert_matches_cpu(device, compute_outputs, module, *inputs):
    """Assert that outputs on `device` match the CPU's, and that bfloat16 losses are finite."""

    def run_on_device(target, use_bfloat16=False):
        moved = tree_map_only(torch.Tensor, lambda x: x.to(target), inputs)
        with (
            mb.use_torch_seed(0),
            torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16),
        ):
            return compute_outputs(deepcopy(module).to(target), *moved)

    actual = run_on_device(device)
    assert {tensor.device for tensor in tree_leaves(actual)} == {device}
    actual = tree_map_only(torch.Tensor, torch.Tensor.cpu, actual)
    torch.testing.assert_close(actual, run_on_device("cpu"), rtol=1e-3, atol=1e-3, equal_nan=True)
    for loss in run_on_device(device, use_bfloat16=True)["losses"].values():
        assert loss.dtype == torch.float32
        assert loss.isfinite().all()


def test_every_modality_has_a_test_case():
    assert {case.split()[0] for case in MODALITY_CASES} == set(list_plugin_names("modality"))


@pytest.mark.parametrize("case", MODALITY_CASES)
def test_modality_matches_cpu(device, case):
    modality, raw = build_fitted_modality(case)
    trunk, width = modality.trunk()
    features = modality.features(raw)

    def compute_outputs(modules, raw, features, frames):
        modality, trunk, decoder = modules
        modality.check(raw)
        modality.fit(features)
        assert modality.blank_feature().is_cpu
        prediction = decoder(trunk(modality.scale(frames)))
        losses = {"error": modality.error(prediction, frames).mean()}
        expected = modality.expected(prediction)
        return {
            "losses": losses,
            "expected": expected,
            "gradients": compute_gradients(losses, modules),
        }

    modules = torch.nn.ModuleList([modality, trunk, modality.decoder(width)])
    assert_matches_cpu(
        device, compute_outputs, modules, raw, features, stack_features(modality, raw)
    )
    # Features are quantized for storage, so a different summation order may shift one level.
    actual = modality.to(device).features(modality.part_of(raw.to(device))).cpu()
    torch.testing.assert_close(actual, features, rtol=0.01, atol=1 if case == "image" else 0.01)


@pytest.mark.parametrize("name", list_plugin_names("encoder"))
def test_encoder_matches_cpu_with_missing_observations(device, name):
    cases = {case: build_fitted_modality(case) for case in ("vector", "sound", "grid")}
    modalities = {case: modality for case, (modality, _) in cases.items()}
    observations = {case: stack_features(*args)[:, None] for case, args in cases.items()}
    present = mb.Batch.complete(observations).drop_random_modalities(0.3).present

    def compute_outputs(encoder, observations, present):
        batch = mb.Batch(observations, present)
        losses = encoder.losses(batch)
        outputs = {"losses": losses, "gradients": compute_gradients(losses, encoder)}
        return outputs | {"latent": encoder.eval().latent(batch.drop_random_modalities(0.5))}

    settings = {"latent_dim": 4, "joint_hidden": [8], "top_hidden": [8], "head_hidden": [8]}
    encoder = build_plugin("encoder", name, modalities, **settings)
    assert_matches_cpu(device, compute_outputs, encoder, observations, dict(present))


@pytest.mark.parametrize("name", list_plugin_names("memory"))
@pytest.mark.parametrize("actions", SAMPLE_ACTIONS)
def test_memory_matches_cpu(device, name, actions):
    modality, raw = build_fitted_modality("image")
    pipeline, frames, shape = (
        mb.RawSenses({"image": modality}),
        stack_features(modality, raw),
        (8, 4),
    )
    action_batch = (
        torch.randint(3, shape) if "discrete" in actions else 2 * torch.rand(*shape, 2) - 1
    )

    def compute_outputs(modules, frames, action_batch, starts):
        pipeline, memory = modules
        inputs = pipeline.join({"image": frames}).unflatten(0, shape)
        history = mb.History(inputs, action_batch, starts, {"image": frames.unflatten(0, shape)})
        states = memory(history, inputs.new_zeros(shape[0], memory.size))
        losses = {"states": states.square().mean(), **memory.losses(history, states)}
        return {"losses": losses, "gradients": compute_gradients(losses, memory)}

    settings = {"size": 8, "latent_dim": 4, "hidden": [8], "draws": 2, "draw_size": 8, "kappa": 0.1}
    memory = build_plugin("memory", name, pipeline.inputs, SAMPLE_ACTIONS[actions], **settings)
    modules = torch.nn.ModuleList([pipeline, memory])
    assert_matches_cpu(
        device, compute_outputs, modules, frames, action_batch, torch.rand(shape) < 0.2
    )


def test_whitening_fitted_on_device_matches_cpu(device):
    encoder = build_plugin(
        "encoder",
        "avae",
        {"a": build_fitted_modality("vector")[0], "b": build_fitted_modality("grid")[0]},
    )
    latents, outputs = torch.randn(100, 40) + 0.1 * torch.randn(2, 100, 40), []
    for target in ("cpu", device):
        perception = mb.Perception(encoder).to(target)
        perception.fit(latents.to(target))
        # Compare norms, because the sign of each whitening direction is arbitrary.
        outputs.append(perception.compute_latent_residuals(["a"]).norm(dim=1).cpu())
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
