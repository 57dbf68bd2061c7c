"""An env whose sensor `b` reports a position in a choice of units, with a choice of defects."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

COLUMNS = np.linspace(-1, 1, 6)


def render_ridge(x):
    return np.tile(1 / (1 + 8 * (COLUMNS - x) ** 2), (6, 1))


def read_depth(x, rng, holes):
    return np.where(rng.random((6, 6)) < 0.1, rng.choice(holes, (6, 6)), 900 - 50 * render_ridge(x))


# By name: the space of `b`, and its observation as a function of the position and a generator.
SENSORS = {
    "plain": (Box(-2, 2, (2,)), lambda x, _: [x, -x]),
    "jitter": (Box(-9, 9, (2,)), lambda x, rng: [x, 3 + rng.normal() * 1e-5]),
    "offset": (Box(0, 1e7, (1,), np.float64), lambda x, _: [5_400_000 + x / 5]),
    "sentinel": (Box(0, 3, (1,)), lambda x, _: [2 + x if x < 0.5 else 65535]),
    "range": (Box(0, np.inf, (1,)), lambda x, _: [2 + x if x < 0.5 else np.inf]),
    "nan": (Box(-2, 2, (2,)), lambda x, _: [x, x if x < 0.9 else np.nan]),
    "depth": (Box(0, 65535, (6, 6), np.uint16), lambda x, rng: read_depth(x, rng, [0, 65535])),
    "float_depth": (Box(0, np.inf, (6, 6)), lambda x, rng: read_depth(x, rng, [np.nan, np.inf])),
    "signed": (Box(-1, 1, (6, 6)), lambda x, _: 2 * render_ridge(x) - 1),
    "silhouette": (Box(0, 1, (6, 6)), lambda x, _: render_ridge(x) > 0.5),
}


class Side(gym.Env):
    """Rewards the action that names the side of a random position: 0 for left, 1 for right."""

    action_space = Discrete(2)

    def __init__(self, sensor="plain"):
        self.space, self.read = SENSORS[sensor]
        self.observation_space = Dict(a=Box(-1, 1, (1,)), b=self.space)

    def sample_observation(self):
        self.x = self.np_random.uniform(0.2, 1) * self.np_random.choice([-1, 1])
        b = np.asarray(self.read(self.x, self.np_random)).astype(self.space.dtype)
        return {"a": np.float32([self.x]), "b": b}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        reward = float(action == (self.x > 0))
        self.step_count += 1
        return self.sample_observation(), reward, False, self.step_count == 10, {}
