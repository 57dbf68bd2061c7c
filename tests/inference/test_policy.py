import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import modalbridge as mb
from tests.support.forking import check_forked_output
from tests.support.toys import (
    TINY,
    CounterWorld,
    IdentityEncoder,
    ScriptedAgent,
    hash_weights,
    make_pairs,
    make_small_dqn,
    make_vector_avae,
    make_vector_spec,
    run_python,
)


@pytest.fixture(scope="module")
def policy_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    evaluation = {"protocol.test": [["sound"]], "protocol.controls": False, "protocol.episodes": 1}
    recipe = mb.Recipe.load("quick", TINY | evaluation)
    mb.run(recipe, directory / "run", cache=directory / "cache", progress=False)
    return directory / "run/seed-0/policy"


@pytest.fixture
def policy(policy_directory):
    return mb.Policy.load(policy_directory)


@pytest.fixture
def observations():
    return mb.make_env("hyperhot").reset(seed=0)[0]


def make_vector_policy(names=("a", "b"), **modality):
    samples = np.linspace(10, 20, 11)[:, None]
    encoder = make_vector_avae(names, 1, modality=modality, steps=5, whiten=False)
    perception = mb.train_encoder(encoder, make_pairs(**dict.fromkeys(names, samples)))
    actions = mb.DiscreteActions(count=3)
    spec = mb.WorldSpec(sensors=dict.fromkeys(names, make_vector_spec(1)), actions=actions)
    return mb.Policy(perception, make_small_dqn(4, actions), spec)


def compute_latent(policy, observations):
    policy.reset()
    policy.act(observations)
    return policy.controller.perception(policy._state)


@pytest.mark.parametrize("sensors", [["sound"], ["image"], ["image", "sound"]])
def test_act_reproduces_evaluation_episodes(policy, sensors):
    env = mb.make_env("hyperhot")
    for episode in mb.evaluate(policy, mb.make_world("hyperhot", 2), sensors, range(4)):
        policy.reset()
        observations, step_count, terminated = env.reset(seed=episode.seed)[0], 0, False
        while not terminated:
            action = policy.act({sensor: observations[sensor] for sensor in sensors})
            observations, reward, terminated, _, _ = env.step(action)
            step_count += 1
        assert (step_count, reward) == (episode.frames, episode.total_reward)


def test_policy_loads_without_world_tianshou_or_pickle(policy_directory):
    code = f"""
import pickle, sys, numpy, torch, modalbridge as mb
pickle.load = pickle.loads = torch.load = None
policy = mb.Policy.load({str(policy_directory)!r})
print(policy.act({{"sound": numpy.ones((4, 1047), "int16")}}) in range(6))
print([name for name in ("tianshou", "numba", "pygame", "gymnasium") if name in sys.modules])
"""
    assert run_python(code) == "True\n[]"


def test_scaling_is_restored_in_new_process():
    make_vector_policy(scaling="minmax").save("policy")
    code = """
import torch, modalbridge as mb
modality = mb.Policy.load("policy").controller.perception.encoder.modalities["a"]
print(modality.scale(torch.tensor([[[15.0]]])).item())
print(modality.scale(torch.tensor([[[15.0]], [[900.0]]]))[0].item())
"""
    Path("load.py").write_text(code)
    assert check_forked_output("load.py").split() == ["0.5", "0.5"]


def test_loaded_policy_latent_is_deterministic():
    original = make_vector_policy(norm="batch")
    original.save("policy")
    loaded, observation = mb.Policy.load("policy"), {"a": [12.0]}
    expected = compute_latent(original, observation)
    assert all(compute_latent(loaded, observation).equal(expected) for _ in range(100))
    assert hash_weights(loaded.controller) == hash_weights(original.controller)


def test_latent_is_independent_of_sensor_order():
    policies = []
    for names in ("ab", "ba"):
        torch.manual_seed(0)
        policies.append(make_vector_policy(names))
    forward = compute_latent(policies[0], {"a": [11.0], "b": [19.0]})
    assert forward.equal(compute_latent(policies[1], {"b": [19.0], "a": [11.0]}))
    assert not forward.allclose(compute_latent(policies[0], {"a": [19.0], "b": [11.0]}))


def make_counting_policy(action_repeat=1):
    """Build a policy whose action is the sum of its two stacked observations."""
    spec = CounterWorld().spec
    agent = ScriptedAgent(spec.actions, lambda z: z.sum(dim=1).long())
    return mb.Policy(mb.Perception(IdentityEncoder()), agent, spec, action_repeat)


def test_policy_applies_frame_stacking_and_action_repeat():
    policy = make_counting_policy(action_repeat=2)
    assert [policy.act({"count": [t]}) for t in (1, 2, 3, 4, 5)] == [2, 2, 5, 5, 9]
    policy.reset()
    assert policy.act({"count": [10]}) == 20


def test_networks_are_skipped_for_repeated_actions_and_absent_sensors():
    old = make_vector_policy()
    perception, calls = old.controller.perception, []
    policy = mb.Policy(perception, old.agent, old.spec, action_repeat=2)
    for name, network in [*perception.encoder.trunks.items(), ("actor", old.agent.actor)]:
        network.register_forward_hook(lambda *_, name=name: calls.append(name))
    for _ in range(4):
        policy.act({"a": [12.0]})
    assert calls == ["a", "actor"] * 2


def test_frame_stack_resets_after_sensor_absence():
    policy = make_counting_policy()
    policy.act({"count": [1]})
    with pytest.raises(mb.InputError, match="count is absent"):
        policy.act({})
    assert policy.act({"count": [10]}) == 20


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [
        (None, "absent"),
        ([math.nan], "not finite"),
        ([1e300], "not finite"),
        ([1e20], "out of range"),
    ],
)
def test_faulty_sensor_is_masked_and_reported(faulty, reason):
    policy = make_vector_policy()
    expected = compute_latent(policy, {"a": [12.0]})
    assert compute_latent(policy, {"a": [12.0], "b": faulty}).equal(expected)
    assert policy.status == {"a": "used", "b": reason}


def test_out_of_range_observation_raises_error():
    with pytest.raises(mb.InputError, match=r"a is out of range.*Check its units"):
        make_vector_policy().act({"a": [3e38]})


def test_act_accepts_full_observation_and_ignores_unused_sensors(policy, observations):
    policy.act(observations)
    assert policy.status == {"image": "used", "sound": "used"}


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda r: {"sond": r["sound"]}, "Did you mean 'sound'"),
        (lambda r: {"sound": r["sound"].T}, r"as int16 \[4, 1047\]"),
        (lambda r: {"image": r["image"] / 255}, "Pass them as uint8"),
        (lambda r: {"image": r["image"].astype(int) * 2}, "image is out of range"),
        (lambda r: {"image": r["image"] > 0}, "Pass them as uint8"),
        (lambda r: {"image": [[1], [1, 2]]}, "ragged"),
        (lambda r: {"state": r["state"]}, "No sensor is usable"),
        (lambda r: r["image"], "by sensor"),
    ],
)
def test_act_rejects_invalid_observations(policy, observations, modify, message):
    with pytest.raises(mb.InputError, match=message):
        policy.act(modify(observations))


@pytest.mark.parametrize("time", ["1", [1.0], 1j])
def test_act_rejects_non_numeric_timestamp(time):
    with pytest.raises(mb.InputError, match="Invalid timestamp"):
        make_counting_policy().act({"count": [1]}, {"count": time})


def test_exported_graph_generalizes_across_presence_masks(policy, observations):
    raw = {name: torch.from_numpy(np.stack([observations[name]] * 2)) for name in policy.sensors}
    state = policy.controller.create_initial_state(2, policy.sensors)
    all_present = {name: torch.tensor([True, True]) for name in raw}
    graph = torch.export.export(policy.controller, (raw, all_present, state)).module()
    mixed = {"image": torch.tensor([True, False]), "sound": torch.tensor([False, True])}
    actual, expected = graph(raw, mixed, state), policy.controller(raw, mixed, state)
    del actual[1]["health/anchor"], expected[1]["health/anchor"]  # Unused until a sensor repeats.
    torch.testing.assert_close(actual, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


def rewrite_policy_file(policy_directory, directory, modify):
    file = policy_directory / "policy.safetensors"
    with safe_open(file, "pt") as reader:
        metadata, weights = reader.metadata(), load_file(file)
    modify(metadata, weights)
    save_file(weights, directory / file.name, metadata)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (
            lambda _, weights: weights.pop(next(name for name in weights if "scaler" in name)),
            "corrupt",
        ),
        (lambda _, weights: next(iter(weights.values())).add_(1), "corrupt"),
        (lambda metadata, _: metadata.update(policy=json.dumps({})), "corrupt"),
        (lambda metadata, _: metadata.update(format="9"), "newer format 9"),
    ],
)
def test_modified_policy_file_error_names_file(policy_directory, tmp_path, modify, message):
    rewrite_policy_file(policy_directory, tmp_path, modify)
    with pytest.raises(mb.InputError, match=rf"policy\.safetensors .*{message}"):
        mb.Policy.load(tmp_path)


def test_load_reports_truncated_file_wrong_directory_and_missing_plugin(policy_directory, tmp_path):
    (tmp_path / "policy.safetensors").write_bytes(
        (policy_directory / "policy.safetensors").read_bytes()[:-9]
    )
    with pytest.raises(mb.InputError, match="corrupt"):
        mb.Policy.load(tmp_path)
    with pytest.raises(mb.InputError, match="seed-0/policy"):
        mb.Policy.load(policy_directory.parents[1])
    with pytest.raises(mb.InputError, match="no modality plugin called 'image'"):
        mb.Policy.load(policy_directory, registry=mb.Registry())


def test_save_rejects_unregistered_class():
    with pytest.raises(mb.InputError, match=r"registry\.add\('encoder'"):
        make_counting_policy().save("policy")


@pytest.mark.parametrize("call", ["os.fsync", "pathlib.Path.replace"])
def test_interrupted_save_preserves_previous_policy(monkeypatch, call):
    old = make_vector_policy()
    old.save("policy")

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(call, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_vector_policy().save("policy")
    assert hash_weights(mb.Policy.load("policy").controller) == hash_weights(old.controller)
