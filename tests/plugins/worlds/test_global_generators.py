import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.nn.threads import use_thread_count
from tests.support.resuming import DQN_TABLE, FakeClock, run_recipe, summarize_run
from tests.support.toys import ROOT

WALK = "tests.support.contract_envs:Walk"
SEEDS = [5, 6, 7, 8, 9]


def open_walk(count, workers=0, render=None, **kwargs):
    settings = {"id": WALK, "kwargs": kwargs, "workers": workers, "render": render}
    return closing(mb.make_world("gymnasium", count, **settings))


def compute_returns(world, sensor="position"):
    """Return the return of each of SEEDS under a constant action, in groups of `world.count`."""
    returns = []
    for start in range(0, len(SEEDS), world.count):
        seeds = np.array(SEEDS[start : start + world.count])
        env_indices, total, ended = np.arange(len(seeds)), 0, False
        world.reset(env_indices, seeds)
        while not ended:
            world.read(sensor, env_indices)
            outcome = world.step(env_indices, np.zeros_like(env_indices))
            total, ended = total + outcome.reward, outcome.terminated[0]
        returns += total.tolist()
    return returns


def draw_from_host_generators():
    return random.gauss(), np.random.normal(), torch.rand(()).item()


def seed_host_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    draw_from_host_generators()  # Leaves a cached normal sample in `random` and in NumPy.


def make_walk_recipe(sampler, **world):
    modality = {"type": "vector", "hidden": [8]}
    values = {
        "world": {"type": "gymnasium", "id": WALK, "kwargs": {"sampler": sampler}, **world},
        "modalities": {"position": modality},
        "data": {"pairs": 100},
        "agent": DQN_TABLE | {"steps": 120},
        "protocol": {"type": "direct", "train": ["position"], "episodes": 6},
    }
    return mb.Recipe.from_dict(values)


@pytest.mark.parametrize(
    ("sampler", "onset"),
    [("random", 0), ("gauss", 0), ("numpy", 0), ("torch", 0), ("random", 45), ("numpy", 45)],
)
def test_episode_depends_only_on_its_seed_and_host_generators_are_unchanged(sampler, onset):
    returns = []
    for count in (1, 3):
        seed_host_generators(count)
        expected_samples = [draw_from_host_generators() for _ in range(2)]
        seed_host_generators(count)
        with open_walk(count, sampler=sampler, onset=onset, length=onset + 5) as world:
            returns.append(compute_returns(world))
        assert [draw_from_host_generators() for _ in range(2)] == expected_samples
    assert returns[0] == returns[1]
    assert len(set(returns[0])) == len(SEEDS)


@pytest.mark.parametrize("sampler", ["random", "gauss", "numpy", "torch"])
def test_each_step_draws_new_samples(sampler):
    with mb.make_env("gymnasium", id=WALK, kwargs={"sampler": sampler}) as env:
        positions = [env.reset(seed=1)[0]["position"][0]]
        positions += [env.step(0)[0]["position"][0] for _ in range(6)]
    assert len(set(np.diff(positions).round(4))) == 6


def test_workers_and_rendering_do_not_change_episodes():
    with open_walk(2, render="camera", sampler="numpy") as world:
        expected = compute_returns(world)
        assert compute_returns(world, "camera") == expected
    with open_walk(2, workers=1, sampler="numpy") as world:
        assert compute_returns(world) == expected


@pytest.mark.parametrize("sampler", ["random", "numpy"])
def test_fast_env_that_is_replayed_at_its_first_draw_matches_a_slow_one(sampler, monkeypatch):
    results = []
    for seconds in (0, np.inf):
        monkeypatch.setattr("modalbridge_worlds.gym.world.SLOW_STEP_SECONDS", seconds)
        with open_walk(3, sampler=sampler, onset=4) as world:
            results.append(mb.evaluate_random(world, SEEDS))
    assert results[0] == results[1]


def test_env_file_that_imports_torch_has_its_own_generator_after_validation():
    source = (ROOT / "tests/support/contract_envs.py").read_text()
    Path("torch_walk.py").write_text(f"import torch\n{source}")
    kwargs = {"sampler": "torch", "onset": 45, "length": 50}
    with closing(mb.make_world("gymnasium", 2, id="torch_walk.py:Walk", kwargs=kwargs)) as world:
        assert compute_returns(world) == compute_returns(world)


def test_background_updates_never_overlap_an_env_that_uses_torch(monkeypatch):
    monkeypatch.setattr("modalbridge.nn.threads.ThreadPoolExecutor", None)
    values = make_walk_recipe("torch", workers=0).to_dict()
    values["modalities"]["echo"] = values["modalities"]["position"]
    values["encoder"] = {"type": "avae", "latent_dim": 2, "steps": 2, "batch_size": 8}
    values["protocol"] = {"type": "zero_shot", "train": ["position"], "test": [["echo"]]}
    values["protocol"] |= {"episodes": 2, "controls": False}
    with use_thread_count(2):
        assert run_recipe(mb.Recipe.from_dict(values)).rows


def test_repeated_and_resumed_runs_equal_the_first(monkeypatch, tmp_path):
    clock = FakeClock(monkeypatch)
    expected = summarize_run(run_recipe(make_walk_recipe("random"), "first"))
    monkeypatch.setenv("MODALBRIDGE_CACHE", str(tmp_path / "other"))
    for after in (20, 20):
        clock.interrupt_run(make_walk_recipe("random"), after)
    resumed = run_recipe(make_walk_recipe("random"))
    assert (summarize_run(resumed), resumed.warnings) == (expected, [])


def test_env_that_does_not_repeat_its_episodes_restarts_them_on_resume(monkeypatch):
    recipe = make_walk_recipe("entropy")
    FakeClock(monkeypatch, seconds=10).interrupt_run(recipe, after=21)
    [warning] = run_recipe(recipe).warnings
    assert "restarted on resume" in warning.text
