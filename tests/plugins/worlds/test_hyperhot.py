import math

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import modalbridge as mb
from tests.support.toys import ROOT

RECORDINGS = ROOT.parent / "shared" / "data" / "hyperhot_games.npz"


@pytest.mark.skipif(not RECORDINGS.exists(), reason="the original game's recordings are missing")
@pytest.mark.parametrize("game_index", range(15))
def test_replay_matches_original_game_recording(game_index):
    with np.load(RECORDINGS) as file:
        assert len({key[:2] for key in file}) == 15
        game = {key[3:]: file[key] for key in file if key.startswith(f"{game_index:02}/")}
    env = mb.make_env("hyperhot")
    options = {"ship_x": game["ship_x"], "direction": game["direction"]}
    observations = [env.reset(options={**options, "shooters": game["shooter"]})[0]]
    steps = [env.step(action) for action in game["action"]]
    observations += [step[0] for step in steps]

    assert [step[1] for step in steps] == game["reward"].tolist()
    assert [step[2] for step in steps] == [False] * (len(steps) - 1) + [True]
    assert not any(step[3] for step in steps)
    np.testing.assert_array_equal(
        [observation["image"] for observation in observations], game["image"] * 255.0
    )
    sounds = np.array([observation["sound"] for observation in observations], int)
    assert np.abs(sounds - game["sound"]).max() <= 1


@pytest.mark.filterwarnings("error")
def test_env_passes_gymnasium_checker():
    env = mb.make_env("hyperhot", render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.reset(seed=0)[0] in env.observation_space


def test_gymnasium_make_accepts_registered_id():
    env = gymnasium.make("modalbridge.envs:modalbridge/hyperhot-v0", wave="sine")
    assert env.unwrapped.world.config.wave == "sine"


def test_color_render_matches_image_observation():
    env = mb.make_env("hyperhot", render_mode="rgb_array")
    env.reset(seed=1, options={"ship_x": 70})
    for _ in range(8):
        observation = env.step(3)[0]
    screen = env.render()
    colors = {(0, 0, 0), (231, 76, 60), (241, 196, 15), (46, 204, 113), (52, 152, 219)}
    assert screen.shape == (210, 160, 3)
    assert set(map(tuple, screen.reshape(-1, 3).tolist())) == colors
    np.testing.assert_array_equal(screen[30:190:2, ::2].any(axis=2), observation["image"] == 255)


@pytest.mark.filterwarnings("ignore:.*HumanRendering")
def test_human_render_mode_opens_window():
    env = mb.make_env("hyperhot", render_mode="human")
    env.reset(seed=0)
    assert env.window.get_size() == (160, 210)
    env.close()


def test_random_policy_matches_original_game_statistics():
    # The original: 2.3% wins, 58 frames and a discounted return of -0.556, over 3,000 games.
    games = mb.evaluate_random(mb.make_world("hyperhot", 512), range(10_000))
    assert np.mean([game.won for game in games]) == pytest.approx(0.023, abs=0.009)
    assert np.mean([game.frames for game in games]) == pytest.approx(58, abs=3)
    assert np.mean([game.discounted_reward for game in games]) == pytest.approx(-0.556, abs=0.04)


def test_time_limit_is_terminal_loss():
    world, zeros = mb.make_world("hyperhot"), np.array([0])
    world.reset(zeros, zeros)
    world._games["frame"] = 448
    assert not world.step(zeros, zeros).terminated[0]
    outcome = world.step(zeros, zeros)
    assert (outcome.reward[0], outcome.terminated[0], outcome.truncated[0]) == (-1, True, False)


@pytest.mark.parametrize("wave", ["square", "sine"])
def test_microphone_signal_is_sum_of_enemy_tones(wave):
    env = mb.make_env("hyperhot", wave=wave, microphones=[{"x": 5, "y": -4, "on_ship": True}])
    env.reset(options={"ship_x": 70, "direction": 1})
    sound = env.step(0)[0]["sound"]

    i = 1047 + np.arange(1047)  # Sample indices of the second env step.
    expected = np.zeros(1047)
    for x, period, hertz in [(33, 169, 261), (65, 169, 261), (97, 134, 329), (129, 134, 329)]:
        square = np.where(2 * (i % period) < period, 1, -1)
        note = square if wave == "square" else np.sin(2 * np.pi * hertz * i / 31_400)
        expected += math.exp(-0.025 * math.dist((x, 40), (75, 180))) * note
    np.testing.assert_allclose(sound, [32767 * expected], atol=1.01)


def test_episode_depends_on_seed_but_not_env_index():
    world, env_indices = mb.make_world("hyperhot", 3), np.arange(3)
    world.reset(env_indices, np.array([5, 6, 5]))
    for _ in range(15):
        world.step(env_indices, np.zeros(3, np.int64))
    first, other, same_seed = world.read("state", env_indices)
    assert (first == same_seed).all()
    assert (first != other).any()


def test_restored_snapshot_reproduces_rollout():
    world, env_indices = mb.make_world("hyperhot", 8), np.arange(8)
    world.reset(env_indices, env_indices)
    snapshot, sounds = world.snapshot(), []
    for _ in range(2):
        world.restore(snapshot)
        for _ in range(15):
            world.step(env_indices, env_indices % 6)
        sounds.append(world.read("sound", env_indices))
    np.testing.assert_array_equal(*sounds)


def test_state_stays_within_declared_bounds():
    env, rng = mb.make_env("hyperhot"), np.random.default_rng(0)
    for seed in range(30):
        env.reset(seed=seed)
        terminated = False
        while not terminated:
            observation, _, terminated, _, _ = env.step(rng.integers(6))
            assert np.abs(observation["state"]).max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shipx": 70}, "Did you mean 'ship_x'"),
        ({"ship_x": 500}, "from 10 to 130"),
        ({"direction": 0}, "-1 or 1"),
        ({"shooters": [4]}, "-1 to 3"),
    ],
)
def test_invalid_reset_options_raise_input_error(options, message):
    with pytest.raises(mb.InputError, match=message):
        mb.make_env("hyperhot").reset(options=options)


def test_invalid_calls_raise_errors():
    env = mb.make_env("hyperhot")
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(mb.InputError, match="not in the action space"):
        env.step(6)
    with pytest.raises(mb.InputError, match=r"`rows` must be in \[0, 0\]"):
        env.unwrapped.world.read("image", np.array([1]))
    with pytest.raises(mb.InputError, match="Did you mean 'wave'"):
        mb.make_env("hyperhot", wav="sine")
