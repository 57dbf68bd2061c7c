"""A toy world whose sensors show the correct action always, briefly or never."""

import numpy as np

import modalbridge as mb
from tests.support.toys import make_vector_spec

READS = []
"""The sensor and the latest reset seed of every read."""


class DoorsConfig(mb.WorldConfig):
    continuous: bool = False

    def spec(self):
        box = mb.ContinuousActions(low=(-1,), high=(1,))
        actions = box if self.continuous else mb.DiscreteActions(count=3)
        names = "state", "echo", "flash", "unused"
        return mb.WorldSpec(sensors=dict.fromkeys(names, make_vector_spec(1)), actions=actions)


class DoorsWorld(mb.World):
    """At each of 4 env steps, the reward is the chosen door, in [-1, 1], times the correct one.

    `state` and `echo` show the correct door, `flash` only at the reset, and `unused` never.
    """

    def __init__(self, config, count):
        super().__init__(config, count)
        self.door, self.time = np.zeros((2, count))

    def reset(self, rows, seeds):
        self.door[rows], self.time[rows] = seeds % 2 * 2 - 1, 0
        self.seed = int(seeds[0])

    def step(self, rows, actions):
        choice = actions[:, 0] if self.config.continuous else actions - 1
        self.time[rows] += 1
        ended = self.time[rows] == 4
        return mb.Outcome(choice * self.door[rows], ended, ended & False)

    def read(self, sensor, rows):
        READS.append((sensor, self.seed))
        gains = {"state": 1, "echo": -3, "flash": self.time[rows] == 0, "unused": 0}
        return np.float32(gains[sensor] * self.door[rows])[:, None]


def choose_doors(observations):
    """A batched teacher with the optimal discrete actions."""
    return observations["state"][:, 0] + 1
