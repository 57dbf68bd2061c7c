"""Training on raw frames, with no encoder."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge_agents.dqn.agent import DQN
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import (
    CounterConfig,
    CounterWorld,
    ScriptedAgent,
    make_signpost_recipe,
    make_small_dqn,
    make_vector_spec,
)

DIRECT = {"type": "direct", "train": ["voice"], "episodes": 60}


def make_direct_recipe(**overrides):
    values = make_signpost_recipe().to_dict() | {"protocol": DIRECT | overrides}
    return mb.Recipe.from_dict(values, registry=make_signpost_recipe().registry)


def make_raw_pipeline(stack=2):
    return mb.RawSenses(
        {"count": Vector(VectorConfig(stack=stack, hidden=[8]), make_vector_spec(1))}
    )


def fill_replay(world, steps, size=1000, stack=2):
    agent = ScriptedAgent(world.spec.actions, steps=steps, latent_dim=stack)
    agent.config = agent.config.model_copy(update={"replay_size": size})
    mb.train_agent(agent, world, make_raw_pipeline(stack), ["count"])
    return agent.replay


def test_agent_learns_from_raw_sensor_and_saved_policy_loads():
    result = mb.run(make_direct_recipe(), "out", progress=False)
    record = result.rows[0]
    assert (record["method"], record["protocol"], record["test"]) == ("dqn", "direct", ["voice"])
    assert record["win_rate"] == 1
    assert [stage.name for stage in result.stages] == ["data", "agent", "evaluate", "audit"]
    assert mb.Policy.load("out/seed-0/policy").act({"voice": [400, 0.1, 1]}) == 1


def test_direct_policy_requires_every_sensor():
    mb.run(make_direct_recipe(train=["sign", "voice"]), "out", progress=False)
    policy = mb.Policy.load("out/seed-0/policy")
    assert policy.act({"voice": [450, 0.3, 1], "sign": [0, 0, 1]}) == 2
    with pytest.raises(mb.InputError, match="requires sign and voice: sign is absent"):
        policy.act({"voice": [450, 0.3, 1]})


def test_agent_updates_train_the_trunk():
    world, pipeline = CounterWorld(count=4), make_raw_pipeline()
    agent = DQN(make_small_dqn(2, world.spec.actions).config, pipeline.inputs, world.spec.actions)
    before = next(agent.actor.trunk.parameters()).clone()
    mb.train_agent(agent, world, pipeline, ["count"])
    assert not next(agent.actor.trunk.parameters()).equal(before)


def test_frames_are_stored_once_and_stacks_do_not_span_resets():
    replay = fill_replay(CounterWorld(), steps=10, stack=3)
    frames = replay.storage._frames["count"][np.arange(13)]
    assert frames[:, 0].tolist() == [*range(8), 100, 101, 102, 103, 0]
    transitions = replay.get_transitions(np.array([0, 1, 6, 7]), 1, 1.0)
    assert transitions.latent.tolist() == [[0, 0, 0], [0, 0, 1], [4, 5, 6], [100, 100, 100]]
    assert transitions.next_latent.tolist() == [[0, 0, 1], [0, 1, 2], [5, 6, 7], [100, 100, 101]]


@pytest.mark.parametrize("repeat", [1, 2, 7])
@pytest.mark.parametrize("env_count", [1, 3])
def test_transitions_with_overwritten_frames_are_not_sampled(repeat, env_count):
    replay = fill_replay(
        CounterWorld(CounterConfig(action_repeat=repeat), env_count), 1200, size=300
    )
    transitions = replay.sample(5000, 1, 1.0, np.random.default_rng(0))
    assert 250 < len(replay) <= 300
    assert len(transitions.latent.unique(dim=0)) > 0.6 * len(replay)
    assert torch.isin(transitions.latent.diff(), torch.tensor([0, 1])).all()
    assert (transitions.next_latent[:, 1] - transitions.latent[:, 1]).equal(-transitions.reward)


def test_shorter_stack_holds_newest_frames():
    world = CounterWorld()
    stacks = {"long": 3, "short": 1}
    configs = {name: VectorConfig(stack=stack, sensor="count") for name, stack in stacks.items()}
    pipeline = mb.RawSenses(
        {name: Vector(config, make_vector_spec(1)) for name, config in configs.items()}
    )
    agent = ScriptedAgent(world.spec.actions, latent_dim=4)
    mb.train_agent(agent, world, pipeline, list(stacks))
    assert agent.replay.get_transitions(np.array([4]), 1, 1.0).latent.tolist() == [[2, 3, 4, 4]]


def test_disk_check_sums_uncached_pairs_over_seeds(monkeypatch):
    recipe = make_signpost_recipe(seeds=[0, 1], encoder={"steps": 5}, agent={"steps": 200})
    mb.run(replace(recipe, seeds=(0,)), progress=False)
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Disk", (), {"free": 600 * 28}))
    with pytest.raises(mb.RecipeError, match=r"data\.pairs"):
        mb.run(replace(recipe, seeds=(1, 2)))
    assert len(mb.run(recipe, progress=False).rows) == 6


def test_batch_norm_in_agent_trunk_is_rejected():
    with pytest.raises(mb.RecipeError, match=r"modalities\.sound\.norm: target networks"):
        mb.Recipe.load("pendulum_direct_ddpg", {"modalities.sound.norm": "batch"})
    layers = [{"channels": 4, "kernel": 3, "batch_norm": True}]
    overrides = {"modalities.image.convolutions": layers, "protocol.train": ["image"]}
    with pytest.raises(mb.RecipeError, match=r"convolutions\.0\.batch_norm: target networks"):
        mb.Recipe.load("pendulum_direct_ddpg", overrides)


@pytest.mark.parametrize(
    ("name", "key", "estimate"),
    [
        # A transition takes 18 bytes, plus 4 x 1047 int16 and 4 frame ids, or 2 x 48 float32.
        # A pair takes 400 + 1,536 bytes, plus 124 for the state.
        ("paper/hyperhot_direct_dqn", "agent.replay_size", "8,426.0 GB"),
        ("quick", "agent.replay_size", "402.0 GB"),
        ("quick", "data.pairs", "2,060.0 GB"),
    ],
)
def test_oversized_setting_is_rejected_with_size_estimate(
    name, key, estimate, monkeypatch, tmp_path
):
    capacity = type("Size", (), {"total": 10**11, "free": 10**11})
    monkeypatch.setattr("psutil.virtual_memory", lambda: capacity)
    monkeypatch.setattr("shutil.disk_usage", lambda _: capacity)
    with pytest.raises(mb.RecipeError, match=f"{key}: .* about {estimate}"):
        mb.run(mb.Recipe.load(name, {key: 10**9, "agent.steps": 10**9}))
    assert [path.name for path in tmp_path.rglob("*")] == ["cache"]
