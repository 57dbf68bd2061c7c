import gymnasium
import numpy as np
import pytest
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava, Wall
from minigrid.envs import EmptyEnv

from modalbridge_worlds.minigrid.env import TileImageWrapper
from modalbridge_worlds.minigrid.view import build_fast_view_class

LEVELS = [
    "MiniGrid-MemoryS7-v0",
    "MiniGrid-DoorKey-5x5-v0",
    "MiniGrid-Dynamic-Obstacles-6x6-v0",
    "MiniGrid-Fetch-5x5-N2-v0",
    "MiniGrid-LavaCrossingS9N2-v0",
    "MiniGrid-MultiRoom-N6-v0",
    "MiniGrid-ObstructedMaze-1Dlhb-v0",
    "BabyAI-PutNextS5N2Carrying-v1",
    "BabyAI-BossLevel-v0",
]


@pytest.mark.parametrize("level", LEVELS)
def test_level_matches_minigrid_rollout(level):
    env, reference, rng = (
        TileImageWrapper(level, 1),
        gymnasium.make(level).unwrapped,
        np.random.default_rng(0),
    )
    for seed in range(3):
        actual, expected = env.reset(seed=seed), reference.reset(seed=seed)
        for action in rng.integers(reference.action_space.n, size=80).tolist():
            np.testing.assert_array_equal(actual[0]["codes"], expected[0]["image"], strict=True)
            assert all(actual[0][key] == expected[0][key] for key in ("direction", "mission"))
            assert actual[1:-1] == expected[1:-1]
            if any(actual[2:4]):
                break
            actual, expected = env.step(action), reference.step(action)


@pytest.mark.parametrize("view", [3, 5, 7, 11])
def test_fast_gen_obs_matches_minigrid_on_random_grids(view):
    env = build_fast_view_class(EmptyEnv)(size=9, agent_view_size=view)
    rng = np.random.default_rng(view)
    env.reset(seed=0)
    assert type(env).gen_obs is not EmptyEnv.gen_obs
    doors = Door("red"), Door("blue", is_open=True), Door("green", is_locked=True)
    objects = [Wall(), Wall("red"), *doors, Key(), Ball(), Box("grey"), Lava(), Goal(), Floor()]
    for _ in range(300):
        filled = rng.random(81) < rng.random()
        env.grid.grid = [
            objects[rng.integers(len(objects))] if is_filled else None for is_filled in filled
        ]
        env.grid.width, env.grid.height = [(9, 9), (27, 3), (3, 27)][rng.integers(3)]
        env.agent_pos = rng.integers([env.grid.width, env.grid.height])
        env.agent_dir, env.see_through_walls = rng.integers(4), rng.random() < 0.2
        env.carrying = Key("purple") if rng.random() < 0.5 else None
        np.testing.assert_array_equal(env.gen_obs()["image"], EmptyEnv.gen_obs(env)["image"])


def test_level_overrides_gen_obs_in_subclass_without_patching():
    env = TileImageWrapper("MiniGrid-Empty-5x5-v0", 1).unwrapped
    assert isinstance(env, EmptyEnv)
    assert type(env).gen_obs is not EmptyEnv.gen_obs
    assert "gen_obs" not in vars(env)


def test_custom_gen_obs_grid_is_not_overridden():
    class NoVisibilityEnv(EmptyEnv):
        def gen_obs_grid(self, agent_view_size=None):
            grid, visible = super().gen_obs_grid(agent_view_size)
            return grid, np.zeros_like(visible)

    env = build_fast_view_class(NoVisibilityEnv)()
    assert not env.reset(seed=0)[0]["image"].any()
