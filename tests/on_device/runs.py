"""End-to-end runs on the device match CPU runs and save a policy that loads on the CPU."""

import json
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import modalbridge as mb
from modalbridge.nn import device_array, devices
from modalbridge.nn._tape_recorder import Recorder
from modalbridge.pipeline import stage_inputs
from tests.on_device.all_plugins import REGISTRY, filter_settings, list_plugin_names
from tests.on_device.reward_room import RewardRoom, RewardRoomConfig

# Hashing the plugins' source for each stage would take longer than these small training runs.
FINGERPRINT = cache(stage_inputs.compute_plugin_fingerprint)
SMALL_LAYERS = {"hidden": [8], "decoder_hidden": [8], "stack": 2}
SIGNPOST = {
    "world": {"type": "signpost"},
    "modalities": {name: {"type": "vector", **SMALL_LAYERS} for name in ("sign", "voice")},
}
ROOM = {
    "world": {"type": "reward_room", "size": 3, "frames": 5},
    "modalities": {"image": {"type": "image", "layout": "HWC", **SMALL_LAYERS}},
}
CONTINUOUS_ROOM = ROOM | {"world": ROOM["world"] | {"continuous": True}}
# This learning rate is too low for rounding errors to accumulate beyond the tolerances.
TRAINING = {"hidden": [8], "batch_size": 16, "precision": "float32", "learning_rate": 1e-4}
SMALL_SETTINGS = {
    "encoder": {"steps": 2, "latent_dim": 4, "joint_hidden": [8], "top_hidden": [8], **TRAINING},
    "memory": {"steps": 2, "size": 8, "length": 4, "horizon": 2, "draws": 2, **TRAINING},
    "agent": {
        **{"steps": 64, "worlds": 8, "warm_up": 32, "update_every": 16, "horizon": 4, "epochs": 1},
        **{"n_step": 2, "replay_size": 48, "target_every": 2, "actor_every": 1, **TRAINING},
    },
    "protocol": {"episodes": 2, "controls": False, "pairs": 200, "steps": 2},
}
REGISTRY.add("world", "reward_room", RewardRoomConfig, RewardRoom)


def make_recipe_tables(base, **tables):
    """Extend `base` with `tables`, each a plugin name or a (name, settings) pair."""
    values = {**base, "data": {"pairs": 100}}
    for kind, table in tables.items():
        name, settings = (table, {}) if isinstance(table, str) else table
        values[kind] = {
            "type": name,
            **filter_settings(kind, name, **SMALL_SETTINGS[kind]),
            **settings,
        }
    return values


@pytest.fixture(autouse=True)
def _default_device(device, monkeypatch):
    monkeypatch.setattr(devices, "get_default_device", lambda: device)
    monkeypatch.setattr(stage_inputs, "compute_plugin_fingerprint", FINGERPRINT)


@contextmanager
def disable_taping():
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("MODALBRIDGE_TAPE", "0")
        yield


@contextmanager
def register_step_hook(hook):
    """Call `hook(parameters)` after each step of `mb.Adam` or of a torch optimizer."""
    step = mb.Adam.step

    def step_with_hook(adam):
        step(adam)
        hook(adam.parameters)

    def call_torch_hook(optimizer, *_):
        hook([tensor for group in optimizer.param_groups for tensor in group["params"]])

    with (
        disable_taping(),
        patch.object(mb.Adam, "step", step_with_hook),
        register_optimizer_step_post_hook(call_torch_hook),
    ):
        yield


@pytest.fixture
def training_check(device):
    """A function that runs a recipe on the device and on the CPU, and compares the runs."""
    step_devices, gradient_norms = [], []

    def record_gradients(parameters):
        gradients = [tensor.grad for tensor in parameters if tensor.grad is not None]
        step_devices.append({tensor.device for tensor in gradients})
        gradient_norms.append(
            torch.cat([tensor.cpu().flatten() for tensor in gradients]).norm().tolist()
        )

    def run_recipe(values, name):
        step_devices.clear()
        recipe = mb.Recipe.from_dict({**values, "device": name}, registry=REGISTRY)
        mb.run(recipe, name, cache=f"cache-{name}", progress=False)
        lines = Path(name, "seed-0/metrics.jsonl").read_text().splitlines()
        return step_devices.copy(), [json.loads(line) for line in lines]

    def run_and_compare(values, steps_on_cpu=0, compare=True):
        device_sets, metrics = run_recipe(values, "auto")
        assert len(device_sets) > steps_on_cpu
        assert len([used for used in device_sets if used != {device}]) == steps_on_cpu
        if compare:
            cpu_device_sets, expected = run_recipe(values, "cpu")
            assert cpu_device_sets == [{devices.CPU}] * len(device_sets)
            assert gradient_norms[: len(device_sets)] == pytest.approx(
                gradient_norms[len(device_sets) :], rel=0.01
            )
            for record, expected_record in zip(metrics, expected, strict=True):
                assert record.pop("stage") == expected_record.pop("stage")
                assert record == pytest.approx(expected_record, rel=0.01, abs=1e-3)
        if "agent" in values:
            check_policy(values, compare)

    with register_step_hook(record_gradients):
        yield run_and_compare


def load_policy(run):
    return mb.Policy.load(f"{run}/seed-0/policy", registry=REGISTRY)


def load_weights(run):
    return torch.cat([tensor.flatten() for tensor in load_policy(run).controller.parameters()])


def check_policy(values, compare):
    policy = load_policy("auto")
    assert all(tensor.is_cpu for tensor in policy.controller.state_dict().values())
    if compare:
        # An Adam step is about the learning rate, even if the gradient is only rounding error.
        differences = (load_weights("auto") - load_weights("cpu")).abs()
        assert differences.mean() < TRAINING["learning_rate"] / 20
    recipe, env_indices = mb.Recipe.from_dict(values, registry=REGISTRY), np.arange(1)
    world = recipe.world.build(1)
    world.reset(env_indices, env_indices)
    policy.reset()
    action = policy.act({name: world.read(name, env_indices)[0] for name in recipe.modalities})
    assert np.isfinite(action).all()


ZERO_SHOT = "zero_shot", {"train": ["sign"], "test": [["voice"]], "controls": True}


@pytest.mark.parametrize("encoder", list_plugin_names("encoder"))
def test_encoder_training_matches_cpu(training_check, encoder):
    training_check(make_recipe_tables(SIGNPOST, encoder=encoder, protocol="pretrain"))


@pytest.mark.parametrize("agent", [x for x in list_plugin_names("agent") if x != "bc"])
def test_agent_on_raw_observations_matches_cpu(training_check, agent):
    base = CONTINUOUS_ROOM if agent in ("ddpg", "td3", "sac") else ROOM
    training_check(make_recipe_tables(base, agent=agent, protocol=("direct", {"train": ["image"]})))


@pytest.mark.parametrize("memory", list_plugin_names("memory"))
def test_joint_memory_training_matches_cpu(training_check, memory):
    protocol = "joint", {"train": ["image"], "pretrain": memory != "gru"}
    training_check(make_recipe_tables(ROOM, memory=memory, agent="ppo", protocol=protocol))


def test_joint_training_with_continuous_actions_matches_cpu(training_check):
    training_check(
        make_recipe_tables(
            CONTINUOUS_ROOM, memory="pbl", agent="ppo", protocol=("joint", {"train": ["image"]})
        )
    )


@pytest.mark.parametrize(
    "protocol",
    [
        ZERO_SHOT,
        ("sensor_dropout", {"train": ["sign", "voice"], "test": "all"}),
        ("calibrate", {"train": ["sign"], "test": [["voice"]]}),
    ],
    ids=lambda protocol: protocol[0],
)
def test_latent_protocol_matches_cpu(training_check, protocol):
    training_check(make_recipe_tables(SIGNPOST, encoder="avae", agent="dqn", protocol=protocol))


def test_distillation_with_finetuning_matches_cpu(training_check):
    finetune = {"steps": 16, "worlds": 4, "horizon": 2, "epochs": 1, "critic_hidden": [8]}
    settings = {"frames": 100, "rounds": 1, "validation_episodes": 0, "finetune": finetune}
    protocol = "distill", ZERO_SHOT[1] | settings | {"student": TRAINING | {"steps": 2}}
    tables = {"encoder": "avae", "memory": "gru", "agent": "dqn", "protocol": protocol}
    training_check(make_recipe_tables(SIGNPOST, **tables))


def test_frozen_memory_on_latents_matches_cpu(training_check):
    training_check(
        make_recipe_tables(SIGNPOST, encoder="avae", memory="pbl", agent="dqn", protocol=ZERO_SHOT)
    )


def test_probe_decoder_trains_on_cpu(training_check):
    values = make_recipe_tables(ROOM, memory="pbl", protocol=("probe", {"train": ["image"]}))
    training_check(values, steps_on_cpu=values["protocol"]["steps"])


def test_data_exceeding_device_memory_is_transferred_per_batch(training_check, monkeypatch):
    monkeypatch.setattr(device_array, "_fits_on_device", lambda *_: False)
    protocol = "joint", {"train": ["image"], "pretrain": True}
    training_check(make_recipe_tables(ROOM, memory="pbl", agent="dqn", protocol=protocol))


def test_multitask_training_on_categorical_sensor_matches_cpu(training_check):
    base = {
        "world": {"type": "reward_room", "size": 3},
        "tasks": {"short": {"frames": 3}, "long": {"frames": 6}},
        "modalities": {"object": {"type": "grid", "categories": 12, **SMALL_LAYERS}},
    }
    training_check(
        make_recipe_tables(base, agent="ppo", protocol=("direct", {"train": ["object"]}))
    )


def test_dqn_with_discretized_actions_matches_cpu(training_check):
    protocol = "direct", {"train": ["image"]}
    training_check(
        make_recipe_tables(CONTINUOUS_ROOM, agent=("dqn", {"levels": 3}), protocol=protocol)
    )


def test_resume_on_device_matches_uninterrupted_run(monkeypatch):
    protocol = "joint", {"train": ["sign"]}
    values = make_recipe_tables(
        SIGNPOST, encoder="avae", memory="gru", agent="dqn", protocol=protocol
    )
    recipe, steps = mb.Recipe.from_dict(values, registry=REGISTRY), count(1)
    mb.run(recipe, "uninterrupted", cache="cache-uninterrupted", progress=False)

    def raise_interrupt(*_):
        # The encoder's second step, and then the agent's second update.
        if next(steps) in (2, 6):
            raise KeyboardInterrupt

    monkeypatch.setenv("MODALBRIDGE_CHECKPOINT_SECONDS", "0")
    with register_step_hook(raise_interrupt):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                mb.run(recipe, "resumed", progress=False, overwrite=True)
        mb.run(recipe, "resumed", progress=False, overwrite=True)
    assert next(steps) == 9, "Only the two interrupted steps should be repeated."
    torch.testing.assert_close(
        load_weights("resumed"), load_weights("uninterrupted"), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("base", "encoder", "agent"),
    [
        (ROOM, "avae", "dqn"),
        (CONTINUOUS_ROOM, "gmc", "td3"),
        (CONTINUOUS_ROOM, "mmvae", "sac"),
        (CONTINUOUS_ROOM, "mvae", "ppo"),
    ],
)
def test_taped_training_matches_eager_weights(device_rng, monkeypatch, base, encoder, agent):
    monkeypatch.setattr("modalbridge.nn.tape.BREAK_EVEN_CALLS", 0)
    protocol = "zero_shot", {"train": ["image"], "test": [["image"]]}
    tables = {"encoder": (encoder, {"steps": 4}), "agent": (agent, {"steps": 128})}
    recipe = mb.Recipe.from_dict(
        make_recipe_tables(base, protocol=protocol, **tables), registry=REGISTRY
    )
    replay_functions, build_replay_function = [], Recorder.build_replay_function

    def build_and_record(*args):
        replay_functions.append(build_replay_function(*args))
        return replay_functions[-1]

    with patch.object(Recorder, "build_replay_function", build_and_record):
        mb.run(recipe, "taped", cache="cache-taped", progress=False)
    assert len([function for function in replay_functions if function]) >= 2
    with disable_taping():
        mb.run(recipe, "plain", cache="cache-plain", progress=False)
    torch.testing.assert_close(load_weights("taped"), load_weights("plain"), rtol=0, atol=0)


@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_training_runs_in_bfloat16(training_check, agent):
    bfloat16, base = {"precision": "bfloat16"}, CONTINUOUS_ROOM if agent == "ppo" else ROOM
    tables = {"encoder": "avae", "memory": "pbl", "agent": agent}
    tables = {kind: (name, bfloat16) for kind, name in tables.items()}
    protocol = "joint", {"train": [*base["modalities"]], "pretrain": True}
    training_check(make_recipe_tables(base, protocol=protocol, **tables), compare=False)
