"""Gymnasium envs that take the liberties that real ones do. This module imports no torch."""

import random
import sys

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import MaxAndSkipObservation, RepeatAction, TimeLimit

SAMPLERS = {
    "own": lambda env: env.np_random.random(),
    "constant": lambda env: 0.5,
    "random": lambda env: random.random(),
    "gauss": lambda env: random.gauss(),
    "numpy": lambda env: np.random.normal(),
    "torch": lambda env: sys.modules["torch"].rand(()).item(),
    "entropy": lambda env: np.random.default_rng().random(),
}


class Walk(gymnasium.Env):
    """A walk of `length` steps whose noise comes from `sampler`, from step `onset` on.

    `info` has "is_success" always if `wins` is "always", or only on a win if it is "sparse".
    """

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        position=spaces.Box(-np.inf, np.inf, (2,)), echo=spaces.Box(-np.inf, np.inf, (1,))
    )

    def __init__(self, sampler="own", onset=0, length=6, wins="always", dt=None, render_mode=None):
        self.sample, self.onset, self.length, self.wins = SAMPLERS[sampler], onset, length, wins
        self.dt, self.render_mode = dt, render_mode
        self.gain = 1 if onset or sampler == "own" else 1 + self.sample(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.position = 0, (options or {}).get("position", 0.0)
        return self.observe(), {}

    def step(self, action):
        self.step_count += 1
        self.position += self.gain * (action - 0.5)
        observation, ended = self.observe(), self.step_count == self.length
        won = ended and self.position > 1
        info = {"is_success": won} if won or self.wins == "always" else {}
        return observation, -abs(self.position), ended, False, info

    def observe(self):
        if self.step_count >= self.onset:
            self.position += self.sample(self) - 0.5
        position = np.float32([self.position, self.step_count])
        return {"position": position, "echo": -position[:1]}

    def render(self):
        return np.full((2, 2, 3), int(self.sample(self) * 100) % 256, np.uint8)


def make_walk(observation_space=None, observation=None, reward=None):
    """Return a `Walk` that has the given space, or always returns the given values."""
    env = Walk()
    if observation_space is not None:
        env = gymnasium.wrappers.TransformObservation(env, lambda _: observation, observation_space)
    return env if reward is None else gymnasium.wrappers.TransformReward(env, lambda _: reward)


def make_limited_walk(limit):
    return TimeLimit(Walk(length=-1), limit)


def make_mountain_car(limit=None):
    return gymnasium.wrappers.RecordEpisodeStatistics(
        gymnasium.make("MountainCar-v0", max_episode_steps=limit)
    )


def make_skipping_cartpole():
    return MaxAndSkipObservation(RepeatAction(gymnasium.make("CartPole-v1"), 2), skip=2)
