from contextlib import closing

import gymnasium
import numpy as np
import pytest
import vizdoom

import modalbridge as mb
from modalbridge_worlds.doom import DoomConfig
from modalbridge_worlds.doom.env import DoomEnv


def test_atari_episode_matches_ale():
    env = mb.make_env("atari", game="boxing", workers=0)
    reference = gymnasium.make("ale_py:ALE/Boxing-v5", obs_type="ram")
    assert (env.reset(seed=3)[0]["ram"] == reference.reset(seed=3)[0]).all()
    for action in np.random.default_rng(0).integers(18, size=40):
        assert (env.step(action)[0]["ram"] == reference.step(action)[0]).all()
    spec = env.unwrapped.world.spec
    sound = spec.sensors["sound"]
    assert (spec.frames_per_second, sound.sample_rate) == (
        15,
        reference.unwrapped.ale.getInt("freq"),
    )
    assert sound.matches(sound.model_copy(update={"sample_rate": 30_720}))
    assert not sound.matches(sound.model_copy(update={"sample_rate": 44_100}))


def test_two_player_atari_game_is_an_error():
    with pytest.raises(mb.ModalbridgeError, match="no single-player rules"):
        mb.make_world("atari", game="combat")


def test_doom_multiplayer_scenario_is_synchronous_and_turns_both_ways():
    with closing(DoomEnv(DoomConfig(scenario="multi", sound=False))) as env:
        game = env._game
        assert game.get_mode() == vizdoom.Mode.PLAYER
        env.reset(seed=0)
        index, turns = game.get_available_buttons().index(vizdoom.TURN_LEFT_RIGHT_DELTA), []
        for action in range(env.action_space.n):
            env.step(action)
            turns.append(game.get_last_action()[index])
        assert sorted(turn for turn in turns if turn) == [-1, 1]


@pytest.mark.parametrize("skip", [25, 35])
def test_doom_timeout_has_a_new_frame_and_the_full_return(skip):
    config = DoomConfig(scenario="basic", sound=False, skip=skip, buttons=["turn_left"])
    with closing(DoomEnv(config)) as env:
        images, total, terminated, truncated = [env.reset(seed=0)[0]["image"]], 0, False, False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, _ = env.step(1)
            images, total = [*images, observation["image"]], total + reward
    assert (total, terminated, len(images) - 1) == (-300, False, -(-300 // skip))
    assert (images[-1] != images[-2]).any()


def test_minigrid_level_with_three_actions_has_three_controls():
    with closing(mb.make_world("minigrid", level="MiniGrid-Dynamic-Obstacles-5x5-v0")) as world:
        world.reset(np.array([0]), np.array([0]))
        assert list(world.controls(0)) == ["turn left", "turn right", "forward"]
