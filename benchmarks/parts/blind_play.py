"""Control evaluation: a policy's return when its test sensor is uninformative.

Each episode receives the observations of a different episode. Return above this baseline is due
to the sensor, and not to an open-loop behavior that beats a random policy.
"""

from contextlib import closing
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from ..options import BenchmarkError, Options


class MismatchedSensorWorld(mb.World):
    """A world that is observed through a copy with the same actions but different seeds."""

    def __init__(self, recipe: mb.Recipe, count: int) -> None:
        super().__init__(recipe.world.config, count)
        self.scored, self.observed = recipe.world.build(count), recipe.world.build(count)
        self.rng = np.random.default_rng(0)

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Reset envs `rows` with `seeds`, and their observed copies with random seeds."""
        self.scored.reset(rows, seeds)
        self.observed.reset(rows, self.rng.integers(2**62, size=len(rows)))

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Step both worlds with `actions` and return the outcome of the scored one."""
        observed_outcome = self.observed.step(rows, actions)
        if len(ended := rows[observed_outcome.terminated | observed_outcome.truncated]):
            self.observed.reset(ended, self.rng.integers(2**62, size=len(ended)))
        outcome: mb.Outcome = self.scored.step(rows, actions)
        return outcome

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Return the observations of `sensor` from the observed copies of envs `rows`."""
        return np.asarray(self.observed.read(sensor, rows))

    def close(self) -> None:
        """Close both worlds."""
        self.scored.close()
        self.observed.close()


def main(options: Options) -> None:
    """Print each seed's mean return on the first set of test modalities of `options.run`."""
    if (run := options.run) is None:
        raise BenchmarkError(
            "blind-play requires --run, the output directory of `modalbridge run`."
        )
    recipe = mb.Recipe.load(f"{run}/recipe.toml")
    test = next(row["test"] for row in mb.Result.load(run).rows if row["test"])
    with closing(MismatchedSensorWorld(recipe, 8)) as world:
        for seed in recipe.seeds:
            policy = mb.Policy.load(f"{run}/seed-{seed}/policy")
            seeds = mb.evaluation_seeds(seed, options.scale_count(recipe.protocol.config.episodes))
            episodes = mb.evaluate(policy, world, test, seeds)
            print(f"seed {seed}: return {fmean(episode.total_reward for episode in episodes):.2f}")
