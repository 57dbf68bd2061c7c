import json
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import modalbridge as mb
from modalbridge.artifacts.results import SeedResult
from modalbridge.cli.shared import print_result
from modalbridge.pipeline.caveats import describe_shared_sensor
from modalbridge.reporting.contents import ReportContents
from modalbridge.reporting.summary import summarize_run
from modalbridge.rollout.seed_dependence import has_identical_episodes
from modalbridge_worlds.corridor import CorridorConfig
from modalbridge_worlds.corridor.world import Corridor
from tests.support.contract_envs import make_walk
from tests.support.resuming import DQN_TABLE, make_corridor_recipe, run_recipe

ENVS = "tests.support.contract_envs"
VECTOR = {"type": "vector", "hidden": [4], "decoder_hidden": []}


def open_world(env_id, count=1, **settings):
    return closing(mb.make_world("gymnasium", count, id=env_id, workers=0, **settings))


def make_altered_env(**kwargs):
    with patch(f"{ENVS}.make_walk", partial(make_walk, **kwargs)):
        return mb.make_env("gymnasium", id=f"{ENVS}:make_walk", workers=0)


def make_recipe(world=(), **tables):
    values = {
        "world": {"type": "gymnasium", "id": f"{ENVS}:Walk", "workers": 0, **dict(world)},
        "modalities": {"position": VECTOR},
        "data": {"pairs": 100},
        "agent": DQN_TABLE | {"steps": 48},
        "protocol": {"type": "direct", "train": ["position"], "episodes": 4},
    }
    return mb.Recipe.from_dict(values | tables)


@pytest.mark.parametrize(
    ("env_id", "settings", "expected"),
    [
        ("Acrobot-v1", {}, 5),
        ("CartPole-v1", {}, 50),
        ("Pendulum-v1", {}, 20),
        ("MountainCar-v0", {}, None),
        ("MountainCar-v0", {"frames_per_second": 12}, 12),
        ("Acrobot-v1", {"frames_per_second": 0.5}, 0.5),
        (f"{ENVS}:make_skipping_cartpole", {}, 12.5),
        (f"{ENVS}:Walk", {"kwargs": {"dt": 0.1, "length": 1}}, 10),
        (f"{ENVS}:Walk", {"kwargs": {"dt": 0}}, None),
    ],
)
def test_frame_rate_is_the_key_or_the_simulated_rate(env_id, settings, expected):
    with open_world(env_id, **settings) as world:
        assert world.spec.frames_per_second == expected


def test_unknown_frame_rate_is_displayed_at_render_fps():
    assert mb.make_env("gymnasium", id="FrozenLake-v1").metadata["render_fps"] == 4


def test_frame_rate_key_works_for_any_world_and_tasks_must_agree():
    world = {"type": "corridor", "frames_per_second": 8}
    for rate, expected in [(8, 8), (9, None)]:
        tasks = {"first": {}, "second": {"frames_per_second": rate}}
        recipe = make_corridor_recipe(world=world, tasks=tasks)
        assert recipe.world_spec.frames_per_second == expected


@pytest.mark.parametrize(
    ("env_id", "settings", "expected"),
    [
        ("MountainCar-v0", {}, 200),
        ("MountainCar-v0", {"max_frames": 230}, 230),
        ("MountainCar-v0", {"max_frames": 230, "kwargs": {"max_episode_steps": 210}}, 210),
        (f"{ENVS}:make_mountain_car", {"max_frames": 230}, 230),
        (f"{ENVS}:make_mountain_car", {"max_frames": 230, "kwargs": {"limit": 210}}, 210),
        (f"{ENVS}:make_limited_walk", {"kwargs": {"limit": 70}}, 70),
        (f"{ENVS}:make_limited_walk", {"kwargs": {"limit": 70}, "max_frames": 60}, 60),
        (f"{ENVS}:Walk", {"kwargs": {"length": -1}}, 50),
    ],
)
def test_episode_limit(env_id, settings, expected, monkeypatch):
    monkeypatch.setattr("modalbridge_worlds.gym.envs.DEFAULT_MAX_STEPS", 50)
    monkeypatch.setattr(mb.WorldConfig, "endless_episode_steps", 10)
    with open_world(env_id, **settings) as world:
        assert mb.evaluate_random(world, [1])[0].frames == expected


BOX = spaces.Box(0, 1, (1,))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"reward": np.array([1.0, 2.0])}, r"vector reward array\(\[1., 2.\]\)"),
        ({"reward": {"speed": 1.0}}, "vector reward {'speed'"),
        (
            {"observation_space": spaces.Dict({"arm/x": BOX, "arm": spaces.Dict(x=BOX)})},
            r"keys \['arm', 'x'\] and \['arm/x'\] both flatten to the sensor name 'arm/x'",
        ),
    ],
)
def test_contract_violation_has_its_own_message(kwargs, message):
    with pytest.raises(mb.ModalbridgeError, match=message):
        make_altered_env(**kwargs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminated": np.zeros(2, bool)}, "did not end within 40 env steps. Set `truncated`"),
        ({"reward": np.zeros((2, 2))}, r"vector reward, of shape \[2, 2\]"),
    ],
)
def test_world_plugin_violation_has_its_own_message(changes, message, monkeypatch):
    class BrokenCorridor(Corridor):
        def step(self, rows, actions):
            return replace(mb.Outcome(np.zeros(2), *np.zeros((2, 2), bool)), **changes)

    monkeypatch.setattr(CorridorConfig, "endless_episode_steps", 40)
    with pytest.raises(mb.PluginError, match=message):
        mb.evaluate_random(BrokenCorridor(CorridorConfig(), 2), [1, 2])


def test_misspelled_win_key_gives_no_win_rate_and_names_the_keys(caplog):
    result = run_recipe(make_recipe({"win": "is_sucess", "frames_per_second": 7}))
    assert "Did you mean 'is_success'?" in caplog.text
    for row in result.rows:
        assert (row["win_rate"], list(row["caveats"])) == (None, ["missing_wins"])
        assert "['is_success']" in row["caveats"]["missing_wins"]
    assert mb.Policy.load("out/seed-0/policy").spec.frames_per_second == 7


def test_win_key_that_appears_only_on_a_win_counts_other_episodes_as_lost():
    wins = {}
    for mode in ("always", "sparse"):
        with open_world(f"{ENVS}:Walk", win="is_success", kwargs={"wins": mode}) as world:
            wins[mode] = [episode.won for episode in mb.evaluate_random(world, range(20))]
    assert wins["sparse"] == wins["always"]
    assert (wins["always"][0], any(wins["always"])) == (False, True)


def test_seed_without_a_win_scores_zero_once_another_seed_shows_the_key(tmp_path):
    result = mb.Result(tmp_path, "", "", [0, 1], {})
    missing = {"seed": 0, "world": "w", "win_rate": None, "caveats": {"missing_wins": "text"}}
    result.replace_seed(SeedResult(0, [missing]))
    assert result.rows[0]["win_rate"] is None
    result.replace_seed(SeedResult(1, [{"seed": 1, "world": "w", "win_rate": 0.5}]))
    assert result.rows[0] == {"seed": 0, "world": "w", "win_rate": 0}


def test_identical_episodes_and_a_shared_sensor_are_reported_beside_the_scores(capsys):
    recipe = make_recipe(
        {"kwargs": {"sampler": "constant"}},
        modalities={"position": VECTOR, "copy": VECTOR | {"sensor": "position"}},
        encoder={"type": "avae", "latent_dim": 2, "steps": 2, "batch_size": 8},
        protocol={"type": "zero_shot", "train": ["position"], "test": [["copy"]], "episodes": 4},
    )
    result = run_recipe(recipe)
    caveats = json.loads((result.folder / "results.json").read_text())["rows"][0]["caveats"]
    assert "same episode for every seed" in caveats["identical_episodes"]
    assert "not transfer" in caveats["shared_sensor"]
    print_result("out", result)
    terminal = " ".join(capsys.readouterr().out.split())
    assert all(text in terminal for text in caveats.values())
    assert "transfer from" not in terminal
    contents = ReportContents(result)
    assert set(caveats.values()) <= set(contents.list_verdicts("", only_failures=True))
    assert "share a sensor" in summarize_run(result, contents.entries)[1][-1]

    policy = mb.Policy.load("out/seed-0/policy")
    for count in (1, 3):
        for kwargs, expected in [({"sampler": "constant"}, True), ({"onset": 6}, False)]:
            with open_world(f"{ENVS}:Walk", count, kwargs=kwargs) as world:
                assert has_identical_episodes(policy, world, ["copy"], range(4)) is expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(None, "1", True), ("0:2", "1:3", True), ("0:2", "2:4", False), ("-1", "3", True)],
)
def test_only_overlapping_slices_of_one_sensor_are_not_transfer(first, second, expected):
    slices = {"a": first, "b": second}
    modalities = {name: VECTOR | {"sensor": "view", "slice": x} for name, x in slices.items()}
    recipe = make_corridor_recipe(modalities=modalities)
    assert bool(describe_shared_sensor(recipe, ["a"], ["b"])) is expected
    assert describe_shared_sensor(recipe, ["a"], ["a"]) is None


@pytest.mark.parametrize(
    ("space", "expected_high"),
    [
        (spaces.Box(-np.inf, np.inf, (2,), np.float64), np.inf),
        (spaces.Box(-1, np.inf, (2,), np.int64), 2**63 - 1),
        (spaces.Box(0, 2**64 - 1, (2,), np.uint64), 2**63 - 1),
        (spaces.Box(0, 255, (2,), np.uint8), 255),
    ],
)
def test_observation_space_can_be_sampled(space, expected_high):
    kwargs = {"observation_space": space, "observation": np.zeros(2, space.dtype)}
    actual = make_altered_env(**kwargs).observation_space
    assert actual.sample() in actual
    assert actual["observation"].high.tolist() == [expected_high] * 2


def test_unversioned_id_reset_options_and_render_mode_match_gymnasium():
    env = mb.make_env("gymnasium", id="CartPole", render_mode="rgb_array")
    reference = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    arguments = {"seed": 3, "options": {"low": 0.1, "high": 0.15}}
    assert (env.reset(**arguments)[0]["observation"] == reference.reset(**arguments)[0]).all()
    assert (env.render() == reference.render()).all()


@pytest.mark.parametrize(("length", "character", "size"), [(20, "a", 256), (300, "é", 600)])
def test_text_sensor_fits_the_longest_string_of_its_space(length, character, size):
    space, text = spaces.Text(length, charset=character), character * length
    kwargs = {"observation_space": space, "observation": text}
    observation, _ = make_altered_env(**kwargs).reset(seed=0)
    assert bytes(observation["observation"]) == text.encode().ljust(size, b"\0")


def test_system_exit_during_a_step_is_not_blamed_on_the_env(monkeypatch):
    with open_world(f"{ENVS}:Walk") as world:
        monkeypatch.setattr(f"{ENVS}.Walk.step", lambda *_: sys.exit(-1))
        with pytest.raises(SystemExit):
            mb.evaluate_random(world, [1])
