"""`agent.from` continues a finished run without losing what it learned."""

import hashlib
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import modalbridge as mb
from modalbridge.data.rewards import RewardNormalizer
from modalbridge.pipeline.saved_run import SavedRun
from modalbridge_agents.bc import BCConfig
from modalbridge_agents.bc.agent import BC
from modalbridge_agents.ppo import PPOConfig
from modalbridge_agents.ppo.agent import PPO
from tests.support.toys import (
    SignpostConfig,
    SignpostWorld,
    create_registry,
    hash_weights,
    make_signpost_recipe,
)

STATE_FILE = "seed-0/training_state.safetensors"


class AimConfig(SignpostConfig):
    def spec(self):
        actions = mb.ContinuousActions(low=(-1,), high=(3,))
        return super().spec().model_copy(update={"actions": actions})


class AimWorld(SignpostWorld):
    def step(self, rows, actions):
        errors, ended = abs(actions[:, 0] - self.answer[rows]), np.ones(len(rows), bool)
        return mb.Outcome(-1000 * errors, ended, ~ended, errors < 0.4)


def make_recipe(agent, **tables):
    registry = create_registry()
    registry.add("world", "aim", AimConfig, AimWorld)
    values = {
        "world": {"type": "aim"},
        "modalities": {"sign": {"type": "vector", "hidden": [16], "stack": 1}},
        "data": {"pairs": 100},
        "agent": agent,
        "protocol": {"type": "direct", "train": ["sign"], "episodes": 30, "controls": False},
    }
    return mb.Recipe.from_dict(values | tables, registry=registry)


def run_recipe(recipe, directory, **options):
    return mb.run(recipe, directory, progress=False, report=False, **options)


def read_metric(directory, name):
    text = (directory / "seed-0/metrics.jsonl").read_text()
    return [float(x) for x in re.findall(rf'"{name}": ?([-\d.e]+)', text)]


def hash_files(directory):
    files = sorted(filter(lambda x: x.is_file(), directory.rglob("*")))
    return hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()


OFF_POLICY = {"hidden": [16], "worlds": 16, "warm_up": 160, "batch_size": 32, "steps": 2400}
AGENTS = {
    "sac": OFF_POLICY | {"learning_rate": 0.01, "critic_learning_rate": 0.02},
    "dqn": OFF_POLICY | {"learning_rate": 0.01, "levels": 5, "update_every": 16},
    "ppo": {"hidden": [16], "horizon": 2, "steps": 5120, "learning_rate": 0.01},
}


@pytest.fixture(scope="module", params=AGENTS)
def source(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    recipe = make_recipe({"type": request.param, **AGENTS[request.param]})
    result = run_recipe(recipe, directory / "run", cache=directory / "cache")
    assert result.rows[0]["win_rate"] == 1
    return directory / "run"


@pytest.mark.parametrize("has_state", [True, False])
def test_continued_agent_keeps_its_score(source, tmp_path, has_state):
    copy = shutil.copytree(source, tmp_path / "source")
    if not has_state:
        (copy / STATE_FILE).unlink()
    expected = hash_files(copy)
    result = run_recipe(make_recipe({"from": str(copy), "steps": 1920}), tmp_path / "run")
    assert result.rows[0]["win_rate"] == 1
    assert np.mean(read_metric(tmp_path / "run", "win_rate")[:5]) > 0.4  # Random actions win 0.2.
    assert hash_files(copy) == expected
    actors = [load_file(x / "seed-0/policy/policy.safetensors") for x in (copy, tmp_path / "run")]
    changed = {key.split(".")[0] for key, x in actors[0].items() if not x.equal(actors[1][key])}
    assert changed == {"actor"}


def test_critics_and_reward_scale_are_restored(source, tmp_path):
    settings = {"learning_rate": 1e-9, "steps": 320, "worlds": 8}
    table = mb.Result.load(source).rows[0]["method"]
    settings |= {"sac": {"critic_learning_rate": 1e-9, "tau": 1e-9}, "ppo": {"popart_rate": 0}}.get(
        table, {}
    )
    run_recipe(make_recipe({"from": str(source), **settings}), tmp_path / "run")
    before, after = (load_file(x / STATE_FILE) for x in (source, tmp_path / "run"))
    networks = [key for key in before if key.startswith("agent.")]
    assert bool(networks) == (table != "dqn")
    assert any("critic_old" in key for key in networks) == (table == "sac")
    for key in networks:
        torch.testing.assert_close(after[key], before[key])
    assert after["rewards.counts"] == before["rewards.counts"] + 320


def test_reward_statistics_do_not_depend_on_the_env_count():
    first, second = RewardNormalizer(np.arange(4) % 2), RewardNormalizer(np.arange(8) % 2)
    for _ in range(500):
        first.update_statistics(np.array([3.0, 50] * 2))
    second.import_statistics(first.export_statistics())
    second.update_statistics(np.zeros(8))
    np.testing.assert_allclose(second.units, [3, 50] * 4, rtol=0.01)


@pytest.fixture(scope="module")
def latent_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("latent")
    agent = {"steps": 320}
    protocol = {"type": "joint", "episodes": 3}
    recipe = make_signpost_recipe(
        encoder={"steps": 2},
        memory={"type": "gru", "size": 8, "length": 2},
        agent=agent,
        protocol=protocol,
    )
    run_recipe(recipe, directory / "run", cache=directory / "cache")
    return directory / "run"


def continue_latent(source, **overrides):
    values = {
        "world": {"type": "signpost"},
        "protocol": {"type": "joint", "train": ["sign"], "episodes": 3},
    }
    values = values | {"agent": {}} | overrides
    values["agent"] = {"from": str(source), **values["agent"]}
    return mb.Recipe.from_dict(values, registry=create_registry())


def test_encoder_memory_and_actor_are_inherited_and_fixed_during_the_warm_up(
    latent_source, tmp_path
):
    result = run_recipe(
        continue_latent(latent_source, agent={"critic_warm_up": 320}), tmp_path / "run"
    )
    assert [x.name for x in result.stages][:2] == ["agent", "evaluate"]
    assert "source" in [row["method"] for row in result.rows]
    assert any("Only the critic trained" in x.text for x in result.warnings)
    policies = [mb.Policy.load(x / "seed-0/policy") for x in (latent_source, tmp_path / "run")]
    assert len({hash_weights(x.controller) for x in policies}) == 1
    assert SavedRun.open(tmp_path / "run", registry=create_registry()).recipe.agent_from


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"agent": {"hidden": [7]}}, "agent.hidden: agent.from was trained with [32]"),
        ({"agent": {"type": "ppo"}}, "agent.type: agent.from was trained with dqn"),
        ({"encoder": {"latent_dim": 9}}, "encoder.latent_dim: agent.from was trained with 4"),
        ({"memory": {"size": 9}}, "memory.size: agent.from was trained with 8"),
        ({"modalities": {"sign": {"stack": 3}}}, "modalities.sign.stack: agent.from was"),
        ({"world": {"type": "signpost", "action_repeat": 2}}, "world.action_repeat: agent.from"),
        ({"world": {"type": "counter"}}, "agent.from: it reads the sensor 'sign'"),
        ({"protocol": {"type": "direct", "train": ["sign"]}}, "protocol.type: agent.from has an"),
    ],
)
def test_mismatched_setting_names_its_key(latent_source, overrides, message):
    with pytest.raises(mb.RecipeError, match=re.escape(message)):
        continue_latent(latent_source, **overrides)


def test_source_cannot_be_overwritten(latent_source):
    with pytest.raises(mb.InputError, match=r"contains agent\.from"):
        run_recipe(continue_latent(latent_source), latent_source, overwrite=True)


@pytest.mark.parametrize(
    "actions", [mb.DiscreteActions(count=4), mb.ContinuousActions(low=(0, 0), high=(1, 1))]
)
def test_ppo_starts_with_the_actions_of_a_cloned_actor(actions):
    with mb.use_torch_seed(0):
        student, latents = BC(BCConfig(hidden=[8]), mb.Inputs(3), actions), torch.randn(64, 3)
    student.actor.network[-1].weight.data *= 20
    agent = PPO(PPOConfig(hidden=[8]), mb.Inputs(3), actions)
    agent.load_actor(student)
    torch.testing.assert_close(agent.actor(latents), student.actor(latents), atol=0.04, rtol=0)
