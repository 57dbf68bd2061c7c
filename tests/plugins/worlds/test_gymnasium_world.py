import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import modalbridge as mb
from modalbridge.config.tables import parse_plugin_table
from modalbridge.pipeline.stage_inputs import describe_plugin
from modalbridge.utils.seeds import MAX_SEED, SeedPurpose, get_episode_seeds
from tests.support.toys import ROOT, TINY

ENV_INDICES = np.arange(2)
REGISTRY = mb.Registry.installed()


def open_robot_world(count=2, workers=0, settings=(), **kwargs):
    table = {
        "id": "tests.support.custom_envs:Robot",
        "kwargs": kwargs,
        "workers": workers,
        **dict(settings),
    }
    return closing(mb.make_world("gymnasium", count, **table))


def wait_for_exit(pids):
    """Wait up to 10 seconds for `pids` to exit, and return those still running."""

    def is_running(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(is_running, pids))


def test_registered_env_matches_gymnasium_rollout():
    env = mb.make_env("gymnasium", id="CartPole-v1", render="pixels")
    reference = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    assert (env.reset(seed=7)[0]["observation"] == reference.reset(seed=7)[0]).all()
    terminated = False
    while not terminated:
        (observation, *outcome, _), (state, *expected, _) = env.step(1), reference.step(1)
        assert outcome == expected
        assert (observation["observation"] == state).all()
        assert (observation["pixels"] == reference.render()).all()
        terminated = outcome[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_nested_text_and_render_sensors_follow_env_index_order(workers):
    with open_robot_world(3, workers, {"render": "camera", "win": "is_success"}, length=2) as world:
        assert set(world.spec.sensors) == {"count", "arm/echo", "arm/depth", "order", "camera"}
        seeds, env_indices = np.array([1, 2, 4]), np.array([2, 0, 1])
        depths = np.array([np.random.default_rng(seed).integers(10) for seed in seeds])
        world.reset(env_indices, seeds)
        first = world.read("count", env_indices)
        world.step(env_indices[:1], np.array([0]))
        outcome = world.step(env_indices, np.array([-1, 0, 1]))
        assert first.tolist() == [[0], [0], [0]]
        assert world.read("arm/echo", env_indices)[:, 0].tolist() == [-1, 0, 1]
        assert world.read("arm/depth", env_indices).tolist() == depths.tolist()
        assert world.read("camera", env_indices)[:, 0, 0, 0].tolist() == [2, 1, 1]
        assert bytes(world.read("order", env_indices)[0]).rstrip(b"\0") == b"go left"
        assert outcome.terminated.tolist() == [True, False, False]
        assert outcome.won.tolist() == (depths > 4).tolist()


@pytest.mark.parametrize(
    ("actions", "world_actions", "expected"),
    [("box", np.float32([[2.5, 3]]), [2.5, 3]), ("multi", np.array([5]), [11, 2])],
)
def test_actions_are_converted_to_env_action_space(actions, world_actions, expected):
    with open_robot_world(1, actions=actions) as world:
        world.reset(ENV_INDICES[:1], ENV_INDICES[:1])
        world.step(ENV_INDICES[:1], world_actions)
        assert world.read("arm/echo", ENV_INDICES[:1]).tolist() == [expected]


def test_endless_env_is_truncated_at_max_frames():
    with open_robot_world(settings={"max_frames": 3}, length=-1) as world:
        assert [episode.frames for episode in mb.evaluate_random(world, [1, 2, 3])] == [3, 3, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kwargs": {"fault": "key"}}, "the key 'count', but an observation has .*'cuont'"),
        ({"kwargs": {"fault": "shape"}}, r"'count' has .* float64 \[2\].*float32 \[1\]"),
        ({"kwargs": {"fault": "type"}}, "'arm/depth' has float64.*int32"),
        ({"kwargs": {"fault": "range"}}, r"'count' contains -4, outside its space's bounds \[0,"),
        ({"kwargs": {"fault": "nan"}}, "'count' contains NaN"),
        ({"kwargs": {"fault": "old api"}}, r"step\(\) must return 5 values"),
        ({"kwargs": {"actions": "unbounded"}}, "finite bounds"),
        ({"kwargs": {"color": 1}}, "TypeError.*color"),
        ({"text_bytes": 3}, "'order' has a text of 7 bytes"),
        ({"render": "count"}, "another name"),
        ({"id": "tests.support.custom_envs:Robto"}, "Did you mean 'Robot'"),
        ({"id": "no_such_module:make"}, "No module named"),
        ({"id": "CartPol-v1"}, "CartPole"),
    ],
)
def test_invalid_env_is_reported_at_recipe_load(settings, message):
    world = {"id": "tests.support.custom_envs:Robot", "observation": "state", **settings}
    with pytest.raises(mb.RecipeError, match=f"world.id: .*{message}"):
        mb.Recipe.load("cartpole_pixels", {f"world.{key}": x for key, x in world.items()})


@pytest.mark.parametrize("workers", [0, 2])
def test_env_exception_is_reported_and_workers_exit(workers):
    before = set(psutil.Process().children())
    pattern = r"RuntimeError: the gripper is stuck \(.*custom_envs.py, line"
    with (
        pytest.raises(mb.PluginError, match=pattern),
        open_robot_world(2, workers, fault="raise", length=60) as world,
    ):
        mb.evaluate_random(world, [1, 2])
    assert set(psutil.Process().children()) <= before


def test_worker_crash_is_reported_and_its_subprocesses_are_killed():
    with open_robot_world(2, 2, fault="die", length=60) as world:
        with pytest.raises(mb.PluginError, match="custom_envs:Robot exited with status 7"):
            mb.evaluate_random(world, [1])
        assert time.time() - Path("pids").stat().st_mtime < 10  # Written just before the crash.
        assert wait_for_exit(list(map(int, Path("pids").read_text().split()))) == []


def test_blocked_worker_exits_when_parent_is_killed():
    code = """
import modalbridge as mb
kwargs = {"fault": "hang", "length": 60}
env_id = "tests.support.custom_envs:Robot"
mb.evaluate_random(mb.make_world("gymnasium", id=env_id, kwargs=kwargs, workers=1), [1])
"""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", code], env=env) as parent:
        while not Path("pids").exists() and parent.poll() is None:
            time.sleep(0.05)
        parent.kill()
    assert wait_for_exit(list(map(int, Path("pids").read_text().split()))) == []


def test_env_file_next_to_recipe_is_loaded_hashed_and_requires_opt_in():
    Path("lab").mkdir()
    Path("lab/my_robot.py").write_text((ROOT / "tests/support/custom_envs.py").read_text())
    Path("lab/robot.toml").write_text(
        """
        world = { type = "gymnasium", id = "my_robot:Robot" }
        modalities.count = { type = "vector" }
        modalities.order = { type = "text" }
        encoder.type = "avae"
        agent.type = "dqn"
        protocol = { type = "zero_shot", train = ["count"], test = [["order"]] }
        """
    )
    os.utime("lab/my_robot.py", (0, 0))
    first = mb.run(mb.Recipe.load("lab/robot.toml", TINY), "run", progress=False)
    assert first.rows[0]["world"] == "my_robot:Robot"
    assert mb.Policy.load("run/seed-0/policy").act({"order": "go left"}) in (-1, 0, 1)

    with pytest.raises(
        mb.RecipeError, match=r"never imports code implicitly.*--plugin .*my_robot.py"
    ):
        mb.evaluate_run("run", progress=False)
    (registry := mb.Registry.installed()).allow("lab/my_robot.py")
    assert mb.evaluate_run("run", registry=registry, progress=False).rows[0]["return"] == 5

    with Path("lab/my_robot.py").open("a") as file:
        file.write("# edited\n")
    second = mb.run(mb.Recipe.load("lab/robot.toml", TINY), "run", overwrite=True, progress=False)
    assert not any(stage.cached for stage in second.stages)


def test_stage_key_depends_on_env_files_and_registration_but_not_workers(monkeypatch):
    def compute_key(limit=100, **settings):
        spec = gymnasium.envs.registration.EnvSpec(
            "Mine-v0", "tests.support.custom_envs:Robot", max_episode_steps=limit
        )
        monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
        return describe_plugin(
            parse_plugin_table(
                REGISTRY, "world", {"type": "gymnasium", "id": "Mine-v0", **settings}
            )
        )

    first = compute_key()
    assert compute_key() == compute_key(workers=2) == first
    assert compute_key(limit=200) != first
    Path("gain").write_text("1000")
    assert compute_key() != first


@pytest.mark.parametrize(
    ("recipe", "module", "extra"),
    [
        ("atari_sound", "ale_py", "atari"),
        ("doom_sound", "vizdoom", "doom"),
        ("reacher_camera", "mujoco", "mujoco"),
    ],
)
def test_missing_extra_error_gives_install_command(recipe, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(mb.InputError, match=f"{extra} extra with: .*pip install"):
        mb.Recipe.load(recipe)


@given(st.integers(0, MAX_SEED), st.integers(0, MAX_SEED), st.integers(0, 2**29 - 1))
def test_narrow_seeds_keep_training_and_test_episodes_disjoint(seed, other, episode):
    wide = [
        get_episode_seeds(seed, SeedPurpose.AGENT)[episode],
        *get_episode_seeds(other, SeedPurpose.TEST)[:999],
    ]
    trained, *tested = narrow = mb.narrow_seeds(np.array(wide)).tolist()
    assert trained not in tested
    assert len(set(tested)) == 999
    assert 0 <= min(narrow) <= max(narrow) < 2**32


def test_atari_step_concatenates_audio_of_skipped_frames():
    def record_sound(skip, env_steps):
        env = mb.make_env("atari", game="breakout", skip=skip)
        env.reset(seed=0)
        return np.concatenate([env.step(1)[0]["sound"] for _ in range(env_steps)])

    joined = record_sound(4, 60)
    assert len(np.unique(joined)) > 1
    assert joined.tolist() == record_sound(1, 240).tolist()


@pytest.mark.openal
def test_doom_audio_is_stereo_and_no_files_remain():
    with closing(mb.make_env("doom", scenario="basic_audio")) as env:
        env.reset(seed=3)
        for action, louder_channel in (
            (1, 1),
            (2, 0),
        ):  # Walking left puts the monster to the right.
            for _ in range(25):
                sound = env.step(action)[0]["sound"]
            assert np.abs(sound.astype(float)).mean(axis=1).argmax() == louder_channel
    assert list(Path().iterdir()) == []


@pytest.mark.egl
def test_mujoco_envs_render_independently_after_another_world_closes():
    config = mb.Recipe.load("reacher_camera").world
    with closing(config.build(2)) as world:
        world.reset(ENV_INDICES, np.array([5, 6]))
        with closing(config.build(1)) as other:
            other.reset(ENV_INDICES[:1], np.array([6]))
            expected = other.read("camera", ENV_INDICES[:1])[0]
        first, second = world.read("camera", ENV_INDICES)
    assert (second == expected).all()
    assert (first != expected).any()


@pytest.mark.egl
def test_torch_optim_works_and_exits_silently_after_mujoco_renders():
    code = """
import torch, modalbridge as mb
from modalbridge.utils.process_setup import configure_process
configure_process()
mb.make_env("gymnasium", id="Reacher-v5", render="camera", workers=0).reset(seed=0)
torch.optim.Adam([torch.zeros(1, requires_grad=True)])
"""
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    assert "leaked" not in process.stderr
