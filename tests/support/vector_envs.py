"""Envs whose observations identify their episode and step, as one env and as a vector env."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

# An episode is a random `code`. It lasts 1 + code % 7 steps, and ends by termination if it is even.
CODE_COUNT = 2**20
OBSERVATION_SPACE = spaces.Dict(
    {name: spaces.Box(0, CODE_COUNT, (1,)) for name in ("code", "step")}
)


def get_length(code):
    return 1 + code % 7


def get_endings(code, step):
    ended = step == get_length(code)
    return ended & (code % 2 == 0), ended & (code % 2 == 1)


class Counter(gymnasium.Env):
    observation_space, action_space = OBSERVATION_SPACE, spaces.Discrete(2)
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.code, self.count = self.np_random.integers(CODE_COUNT), 0
        return self.read_observation(), {"is_success": False}

    def step(self, action):
        self.count += 1
        terminated, truncated = get_endings(self.code, self.count)
        info = {"is_success": terminated}
        return self.read_observation(), 1.0 + action, terminated, truncated, info

    def read_observation(self):
        return {"code": np.float32([self.code]), "step": np.float32([self.count])}

    def render(self):
        return np.full((2, 2, 3), self.count, np.uint8)


def make_sync(count, mode, render_mode=None):
    return SyncVectorEnv([Counter] * count, copy=False, autoreset_mode=AutoresetMode[mode])


def make_wrapped(count, mode, render_mode=None):
    return gymnasium.wrappers.vector.RecordEpisodeStatistics(make_sync(count, mode))


class VectorCounter(VectorEnv):
    """It has one generator, reuses its buffers, and accepts `reset_mask` only without autoreset."""

    single_observation_space, single_action_space = OBSERVATION_SPACE, spaces.Discrete(2)
    render_mode = "rgb_array"

    def __init__(self, count, mode=None, output="numpy", render_mode=None, final_key="final_obs"):
        self.num_envs, self.mode, self.output, self.final_key = count, mode, output, final_key
        self.metadata = {"autoreset_mode": AutoresetMode[mode]} if mode else {}
        self.code, self.count, self.reward = np.zeros((3, count), np.float32)
        self.ended = np.zeros(count, bool)

    def convert(self, value):
        return torch.from_numpy(value) if self.output == "torch" else value

    def read_observation(self, convert=np.asarray):
        pairs = ("code", self.code), ("step", self.count)
        return {name: self.convert(convert(value[:, None])) for name, value in pairs}

    def restart(self, mask):
        draw = np.random.randint if self.output == "global" else self.np_random.integers
        self.code[mask], self.count[mask] = draw(CODE_COUNT, size=mask.sum()), 0
        self.ended[mask] = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        assert not options or self.mode == "DISABLED"
        self.restart((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self.read_observation(), {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor if self.output == "torch" else np.ndarray)
        assert self.mode != "DISABLED" or not self.ended.any()
        self.count += 1
        self.reward[:] = (1 + np.asarray(actions)) * ~self.ended
        self.restart(self.ended.copy())
        terminated, truncated = get_endings(self.code, self.count)
        self.ended, info = terminated | truncated, {"is_success": self.convert(terminated)}
        if self.mode == "SAME_STEP" and self.ended.any():
            info = {self.final_key: self.read_observation(np.array), "final_info": info}
            self.restart(self.ended.copy())
        results = map(self.convert, (self.reward, terminated, truncated))
        return self.read_observation(), *results, info

    def render(self):
        return [np.full((2, 2, 3), count, np.uint8) for count in self.count]
