"""Regression tests for bugs that would produce a wrong result without an error."""

import os
import signal
import sys
import time
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import psutil
import pytest
import torch
from gymnasium import spaces

import modalbridge as mb
from modalbridge.cli import main
from modalbridge.execution.workers import WorkerPool
from modalbridge_agents.ddpg import DDPGConfig
from modalbridge_agents.ddpg.agent import DDPG
from modalbridge_modalities.image import ImageConfig
from modalbridge_modalities.image.modality import Image
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from modalbridge_worlds.gym.spaces import describe_action_space
from tests.support.custom_envs import Robot
from tests.support.toys import (
    CounterConfig,
    CounterWorld,
    IdentityEncoder,
    ScriptedAgent,
    hash_weights,
    make_pairs,
    make_small_dqn,
    make_vector_avae,
    make_vector_spec,
)

SAMPLES = np.linspace(10, 20, 129)[:, None]


def train_policy(pairs=None):
    """Return a policy whose encoder has batch norm, no whitening and batch size 128."""
    modality = {"norm": "batch", "stack": 1}
    encoder = make_vector_avae("ab", 1, modality=modality, steps=8, batch_size=128, whiten=False)
    perception = mb.train_encoder(encoder, pairs or make_pairs(a=SAMPLES, b=-SAMPLES))
    actions = mb.ContinuousActions(low=(0,), high=(1,))
    spec = mb.WorldSpec(
        sensors={"a": make_vector_spec(1), "b": make_vector_spec(1)}, actions=actions
    )
    return mb.Policy(perception, DDPG(DDPGConfig(), perception.inputs, actions), spec)


def encode_samples(policy, samples, absent=()):
    """Encode `samples` as the observations of both sensors, with those in `absent` masked."""
    perception, batch = policy.controller.perception, torch.tensor(samples).float()
    present = {name: torch.full((len(batch),), name not in absent) for name in "ab"}
    state = perception.create_initial_state(len(batch), ["a", "b"])
    return perception(perception.observe({"a": batch, "b": batch}, present, state))


@pytest.mark.parametrize("loaded", [False, True])
def test_single_sensor_latent_is_deterministic_posterior_mean(loaded):
    policy = train_policy()
    if loaded:
        policy.save("policy")
        policy = mb.Policy.load("policy")
    encoder, before = policy.controller.perception.encoder, hash_weights(policy.controller)
    # Two samples, because batch norm computes no statistics from one.
    first, *others = (encode_samples(policy, [[12], [17]], absent="b") for _ in range(100))
    assert all(x.equal(first) for x in others)
    assert hash_weights(policy.controller) == before
    scaled = encoder.modalities["a"].scale(torch.tensor([[[12.0]], [[17.0]]]))
    mean, _ = encoder.heads["a"](encoder.trunks["a"](scaled)).chunk(2, dim=1)
    torch.testing.assert_close(first, mean)


def test_batch_norm_handles_batch_size_one():
    pairs = make_pairs(a=SAMPLES, b=-SAMPLES)
    pairs.present["b"][1:] = False  # About a third of the batches then have one sample of b.
    policy = train_policy(pairs)
    single = encode_samples(policy, SAMPLES[5:6])
    assert single.shape == (1, 4)
    torch.testing.assert_close(single[0], encode_samples(policy, SAMPLES)[5], atol=1e-5, rtol=0)


def test_weights_file_without_scaler_statistics_is_rejected():
    policy = train_policy()
    scaler = policy.modalities["a"].scaler
    scaler.register_buffer("shift", scaler.shift, persistent=False)
    policy.save("policy")
    with pytest.raises(mb.InputError, match=r"(?s)policy\.safetensors.*scaler\.shift"):
        mb.Policy.load("policy")


def test_unknown_sensor_is_rejected_alongside_valid_one():
    with pytest.raises(mb.InputError, match="unknown sensor 'bb'"):
        train_policy().act({"a": [12.0], "bb": [12.0]})


def compute_last_td_target(world, sensor, env_steps, **agent_settings):
    """Return the TD target at the last of `env_steps`: reward -1, discount 0.99, next value 10."""
    pipeline = mb.RawSenses({sensor: Vector(VectorConfig(), world.spec.sensors[sensor])})
    agent = ScriptedAgent(world.spec.actions)
    agent.config = mb.AgentConfig(steps=env_steps + 1, **agent_settings)
    agent.explore = lambda z, _, rng: mb.random_actions(agent.actions, len(z), rng)
    mb.train_agent(agent, world, pipeline, [sensor])
    *earlier, last = agent.replay.get_transitions(np.arange(env_steps), 1, 0.99).bootstrap.tolist()
    assert earlier == pytest.approx([0.99] * (env_steps - 1))
    assert agent.replay.sequences(np.arange(env_steps)[None]).ended[0, -1]
    return -1 + last * 10


def test_pendulum_time_limit_keeps_bootstrap():
    assert compute_last_td_target(mb.make_world("pendulum"), "state", 300) == pytest.approx(8.9)


def test_hyperhot_termination_at_time_limit_drops_bootstrap():
    world = mb.make_world("hyperhot")
    reset = world.reset

    def reset_near_end(rows, seeds):
        reset(rows, seeds)
        world._games["frame"] = 448

    world.reset = reset_near_end
    assert compute_last_td_target(world, "state", 2, episode_frames=2) == -1


@pytest.mark.parametrize(("length", "target"), [(3, -1), (4, 8.9)])
def test_termination_takes_precedence_over_time_limit(length, target):
    table = {
        "id": "tests.support.custom_envs:Robot",
        "kwargs": {"length": length},
        "max_frames": 3,
        "workers": 0,
    }
    with closing(mb.make_world("gymnasium", **table)) as world:
        assert compute_last_td_target(world, "count", 3) == pytest.approx(target)


def test_reset_of_one_env_keeps_other_stacks_and_episode_boundaries():
    world = CounterWorld(count=2)
    agent = ScriptedAgent(world.spec.actions, steps=20)
    mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"])
    transitions = agent.replay.get_transitions(np.arange(20), 1, 1.0)
    joined = torch.cat([transitions.latent, transitions.next_latent], dim=1)
    assert joined[12:17:2].tolist() == [[5, 6, 6, 7], [100, 100, 100, 101], [100, 101, 101, 102]]
    assert joined[3::2].tolist() == [[t - 1, t, t, t + 1] for t in range(1001, 1010)]


def test_mutating_an_observation_does_not_affect_stored_copies():
    inputs, world = [], CounterWorld()
    agent = ScriptedAgent(
        world.spec.actions, lambda z: inputs.extend(z.tolist()) or z[:, 0].long(), 3
    )
    policy = mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"])
    observation = np.zeros(1, np.float32)
    for _ in range(3):
        policy.act({"count": observation})
        observation += 1
    assert inputs == [[0, 0], [0, 1], [1, 2]] * 2

    with closing(
        mb.make_world("gymnasium", id="tests.support.custom_envs:Robot", workers=0)
    ) as robot:
        counts = {"count": Vector(VectorConfig(), robot.spec.sensors["count"])}
        pairs = mb.collect_pairs(robot, counts, mb.DataConfig(pairs=100))
    assert pairs.features["count"][:3, 0].tolist() == [0, 1, 2]


class TwoSensorEnv(gymnasium.Env):
    """Two sensors of equal shape, with configurable key order in the space and the observation."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, observation):
        self.observation_space = spaces.Dict([(key, spaces.Box(0, 99, (1,))) for key in space])
        values = {"a": 11, "b": 19}
        self.observations = {key: np.float32([values[key]]) for key in observation}

    def reset(self, *, seed=None, options=None):
        return self.observations, {}

    def step(self, action):
        return self.observations, 0.0, True, False, {}


@pytest.mark.parametrize("space", ["ab", "ba"])
@pytest.mark.parametrize("observation", ["ab", "ba"])
def test_env_key_order_does_not_affect_observations(space, observation):
    kwargs = {"space": space, "observation": observation}
    with mb.make_env("gymnasium", id=f"{__name__}:TwoSensorEnv", kwargs=kwargs, workers=0) as env:
        observations = env.reset(seed=0)[0]
    assert {key: x.item() for key, x in observations.items()} == {"a": 11, "b": 19}


def test_observation_key_order_does_not_affect_action():
    policy = train_policy()
    action = policy.act({"a": [11.0], "b": [19.0]})
    assert policy.act({"b": [19.0], "a": [11.0]}) == action
    assert policy.act({"a": [19.0], "b": [11.0]}) != action


def test_out_of_range_pixels_are_rejected_in_collection_and_inference():
    class Config(CounterConfig):
        def spec(self):
            image_spec = mb.SensorSpec(shape=(3, 3), dtype="float32")
            return mb.WorldSpec(sensors={"image": image_spec}, actions=super().spec().actions)

    world = CounterWorld(Config())
    world.read = lambda _, rows: np.full((len(rows), 3, 3), 255, np.float32)
    modalities = {"image": Image(ImageConfig(white=1), world.spec.sensors["image"])}
    with pytest.raises(mb.InputError, match=r"255\], outside \[0, white=1\]"):
        mb.collect_pairs(world, modalities, mb.DataConfig(pairs=100))
    policy = mb.Policy(mb.RawSenses(modalities), ScriptedAgent(world.spec.actions), world.spec)
    with pytest.raises(mb.NoUsableSensorError, match="image is out of range"):
        policy.act({"image": np.full((3, 3), 255.0)})


@pytest.mark.parametrize(
    ("config", "actor", "outputs", "actions"),
    [
        (CounterConfig(start=-1), lambda z: z[:, 0].long(), [0, 1, 2], [-1, 0, 1]),
        (CounterConfig(continuous=True), lambda z: z, [-1, 0, 1], [[0, -1], [2.5, 1], [5, 3]]),
    ],
    ids=["discrete", "continuous"],
)
def test_exported_policy_returns_actions_in_world_range(config, actor, outputs, actions):
    spec = config.spec()
    policy = mb.Policy(mb.Perception(IdentityEncoder()), ScriptedAgent(spec.actions, actor), spec)
    session = onnxruntime.InferenceSession(mb.export_onnx(policy, "policy.onnx"))
    dtypes = {"bool": bool, "float": np.float32, "double": np.float64, "int64": np.int64}
    feed = {x.name: np.zeros((3, *x.shape[1:]), dtypes[x.type[7:-1]]) for x in session.get_inputs()}
    feed["reading/count"][:, 0], feed["present/count"][:] = outputs, True
    assert session.run(["action"], feed)[0].tolist() == actions


def test_action_spec_preserves_start_and_bounds():
    for kind, expected in [
        ("discrete", mb.DiscreteActions(count=3, start=-1)),
        ("box", mb.ContinuousActions(low=(0, -1), high=(5, 3))),
    ]:
        space = describe_action_space(Robot(actions=kind).action_space)
        assert mb.ActionConverter(space).actions == expected


def collect_random_actions(seed, start=0):
    """Return the actions of two envs, [steps, 2], in pair collection, warm-up and at epsilon 1."""
    collecting, training = (CounterWorld(CounterConfig(start=start), 2) for _ in range(2))
    perception = mb.Perception(IdentityEncoder())
    modalities = dict(perception.modalities.items())
    mb.collect_pairs(collecting, modalities, mb.DataConfig(pairs=100), seed=seed)
    agent = make_small_dqn(2, training.spec.actions, steps=200, warm_up=100, epsilon_end=1)
    mb.train_agent(agent, training, perception, ["count"], seed=seed)
    phases = collecting.received, training.received[:100], training.received[100:]
    return [np.reshape(x, (-1, 2)) for x in phases]


def test_random_actions_are_seeded_and_differ_between_envs():
    for first, repeated, other in zip(
        collect_random_actions(0), collect_random_actions(0), collect_random_actions(1), strict=True
    ):
        assert first.tolist() == repeated.tolist() != other.tolist()
        assert first[:, 0].tolist() != first[:, 1].tolist()


def test_warm_up_and_exploration_cover_actions_with_negative_start():
    assert [set(x.flat) for x in collect_random_actions(0, start=-1)] == [{-1, 0, 1}] * 3


TABLES = ["", "world", "modalities.image", "data", "encoder", "agent", "protocol", "fallback"]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("override", [False, True])
def test_misspelled_key_is_rejected_in_every_table(table, override, monkeypatch, capsys):
    key = f"{table}.latnet_dim".lstrip(".")
    Path("mine.toml").write_text('extends = "quick"\n' + f"{key} = 8\n" * (not override))
    arguments = ["run", "mine.toml", *[f"--set={key}=8"] * override]
    monkeypatch.setattr(sys, "argv", ["modalbridge", *arguments])
    monkeypatch.setattr(
        "modalbridge.execution.executors.check_sizes",
        lambda *_: pytest.fail("The invalid recipe passed validation."),
    )
    with pytest.raises(SystemExit) as exit_info:
        main()
    message = capsys.readouterr().err
    assert (exit_info.value.code, list(Path().iterdir())) == (2, [Path("mine.toml")])
    assert f"{key}: unknown" in message
    assert ("'latent_dim'?" if table == "encoder" else "'latent_dim', under [encoder]?") in message


@pytest.mark.spawn
def test_worker_does_not_inherit_torch_state():
    with WorkerPool(1) as workers:
        assert not workers.submit(eval, "'torch' in __import__('sys').modules").result(timeout=60)


@pytest.mark.spawn
def test_killed_worker_raises_within_ten_seconds_and_leaves_no_process():
    script = "import os, time; os.mkdir(f'pid-{os.getpid()}'); time.sleep(60)"
    with WorkerPool(2) as workers:
        futures, pids = [], []
        for count in (1, 2):
            futures.append(workers.submit(exec, script))
            while len(started := list(Path().glob("pid-*"))) < count:
                assert not futures[-1].done()
                time.sleep(0.05)
            pids += {int(x.name[4:]) for x in started} - set(pids)
        os.kill(pids[0], signal.SIGKILL)
        assert isinstance(futures[0].exception(timeout=10), BrokenProcessPool)
        assert not futures[1].done()
    assert list(filter(psutil.pid_exists, pids)) == []
