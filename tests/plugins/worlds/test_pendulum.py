import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import modalbridge as mb


def get_observation(angle, speed=0, **settings):
    return mb.make_env("pendulum", **settings).reset(options={"angle": angle, "speed": speed})[0]


@pytest.mark.parametrize("seed", range(5))
def test_dynamics_match_gymnasium_pendulum(seed):
    env, reference = mb.make_env("pendulum"), gymnasium.make("Pendulum-v1").unwrapped
    reference.reset(seed=seed)
    np.testing.assert_allclose(
        env.reset(seed=seed)[0]["state"], reference.step([0.0])[0], atol=1e-6
    )
    torques = np.random.default_rng(seed).uniform(-2, 2, (30, 1)).astype(np.float32).repeat(10, 0)
    for env_step, torque in enumerate(torques, start=1):
        observation, reward, terminated, truncated, _ = env.step(torque)
        state, expected_reward, *_ = reference.step(torque)
        np.testing.assert_allclose(observation["state"], state, atol=1e-5)
        assert reward == pytest.approx(expected_reward, abs=1e-6)
        assert (terminated, truncated) == (False, env_step == 300)


@pytest.mark.parametrize(
    ("angle", "speed", "frequencies", "amplitudes"),
    [
        (0, 0, [440, 440, 440], [0.06631, 0.06631, 0.69444]),
        (0.5, 2, [480.702, 430.753, 409.309], [0.08044, 0.06006, 0.50540]),
        (-2, -6, [582.039, 516.324, 361.639], [0.07782, 0.20627, 0.13036]),
    ],
)
def test_sound_matches_original_game(angle, speed, frequencies, amplitudes):
    sound = get_observation(angle, speed)["sound"]
    assert sound[:, 0] == pytest.approx(frequencies, abs=1e-3)
    assert sound[:, 1] == pytest.approx(amplitudes, abs=1e-5)


def test_approaching_tip_raises_frequency():
    sound = get_observation(0, 4, microphones=[{"up": 1, "left": 2}])["sound"]
    assert sound.tolist() == [[440 * 20 / 16, 1 / 4]]


@pytest.mark.parametrize("angle", np.linspace(-7, 7, 23).tolist())
def test_image_contains_pixels_within_rod_radius(angle):
    up, left = (29.5 - np.indices((60, 60, 1))[:2]) * 0.044
    fractions = np.linspace(0, 1, 2001)
    distance = np.hypot(up - fractions * np.cos(angle), left - fractions * np.sin(angle)).min(
        axis=2
    )
    unambiguous = np.abs(distance - 0.1) > 1e-5
    assert (get_observation(angle)["image"] == 255 * (distance < 0.1))[unambiguous].all()


@pytest.mark.filterwarnings("error", "ignore:.*(symmetric and normalized|is -?infinity)")
def test_env_passes_gymnasium_checker_and_renders_rod():
    env = mb.make_env("pendulum", render_mode="rgb_array")
    check_env(env.unwrapped)
    env.reset(options={"angle": np.pi / 2})
    assert env.render()[200, [140, 260]].tolist() == [[231, 76, 60], [0, 0, 0]]


def test_random_policy_return_matches_original_game():
    episodes = mb.evaluate_random(mb.make_world("pendulum", 2000), range(2000))
    assert np.mean([episode.total_reward / 300 for episode in episodes]) == pytest.approx(
        -6.1, abs=0.1
    )


def test_restored_snapshot_reproduces_rollout():
    world, env_indices = mb.make_world("pendulum", 2), np.arange(2)
    world.reset(env_indices, env_indices)
    snapshot = world.snapshot()
    first = world.step(env_indices, np.ones((2, 1))).reward
    world.restore(snapshot)
    assert world.step(env_indices, np.ones((2, 1))).reward.tolist() == first.tolist()


def test_invalid_settings_raise_input_error():
    with pytest.raises(mb.InputError, match="off the unit circle"):
        mb.make_env("pendulum", microphones=[{"up": 0, "left": 1}])
    with pytest.raises(mb.InputError, match="within ±8"):
        get_observation(0, 9)


@pytest.mark.parametrize("torque", [[2.1], [-2.1], [np.nan], [0, 0], [[0]], 0, []])
def test_action_outside_space_raises_input_error(torque):
    env = mb.make_env("pendulum")
    env.reset()
    env.step([2])
    env.step([-2])
    with pytest.raises(mb.InputError, match="not in the action space"):
        env.step(torque)
