"""User-style Gymnasium envs with configurable faults."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Robot(gymnasium.Env):
    """An env that counts steps in a reused array and echoes its last action.

    `fault` selects a defect, `actions` the action space, and `length` the episode length.
    """

    def __init__(self, fault=None, actions="discrete", length=5, render_mode=None):
        self.fault, self.length, self.render_mode = fault, length, render_mode
        self.action_space = {
            "discrete": spaces.Discrete(3, start=-1),
            "box": spaces.Box(np.float32([[0], [-1]]), np.float32([[5], [3]])),
            "multi": spaces.MultiDiscrete([2, 3], start=[10, 0]),
            "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
        }[actions]
        self.observation_space = spaces.Dict(
            count=spaces.Box(0, 1000, (1,)),
            arm=spaces.Dict(echo=spaces.Box(-20, 20, (2,)), depth=spaces.Box(0, 9, (), np.uint16)),
            order=spaces.Text(20),
        )
        self.gain = float(Path("gain").read_text()) if Path("gain").exists() else 1.0
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        np.random.RandomState(seed)  # Accepts only 32-bit seeds, like many simulators.
        super().reset(seed=seed)
        self.count[:], self.depth = 0, self.np_random.integers(10)
        return self.get_observation(0), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        if self.count[0] == 50:
            self.trigger_fault()
        if self.fault == "old api":
            return self.get_observation(action), 1.0, False, {}
        terminated = self.count[0] == self.length
        return (
            self.get_observation(action),
            self.gain,
            terminated,
            False,
            {"is_success": self.depth > 4},
        )

    def get_observation(self, action):
        observation = {
            "order": "go left",
            "arm": {"echo": np.resize(action, 2).astype(float), "depth": np.uint16(self.depth)},
            "count": self.count,
        }
        if self.fault == "key":
            observation["cuont"] = observation.pop("count")
        if self.fault == "type":
            observation["arm"]["depth"] = 0.5
        invalid_counts = {
            "shape": np.zeros(2),
            "range": np.float32([-4]),
            "nan": np.float32([np.nan]),
        }
        return observation | (
            {"count": invalid_counts[self.fault]} if self.fault in invalid_counts else {}
        )

    def trigger_fault(self):
        if self.fault == "raise":
            raise RuntimeError("the gripper is stuck")
        if self.fault in ("die", "hang"):
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
            Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
            Path("pids.part").rename("pids")
            os._exit(7) if self.fault == "die" else time.sleep(99)

    def close(self):
        if self.fault == "raise" and self.count[0] == 50:
            raise OSError("the port is busy")

    def render(self):
        return np.full((4, 6, 3), self.count[0], np.uint8)
