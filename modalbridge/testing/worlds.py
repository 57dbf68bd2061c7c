"""Contract rules for worlds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from ..config.registry import ConfiguredPlugin
from ..data.actions import to_world_actions
from .assertions import is_close, require
from .rules import Case, Contract, Report, Skipped

ENV_COUNT = 4
SEEDS = dict(enumerate([11, 22, 33, 44]))
ROLLOUT_STEPS, MAX_EPISODE_STEPS = 60, 20_000

Arrays = dict[str, NDArray[Any]]


class RandomRunner:
    """Steps a world with random actions that depend only on the episode's seed and step.

    `active` maps the index of each env with an unfinished episode to its action generator.
    """

    def __init__(self, world: mb.World, seeds: Mapping[int, int]) -> None:
        self.world = world
        self.active: dict[int, np.random.Generator] = {}
        self.reset(seeds)

    @property
    def env_indices(self) -> mb.Rows:
        """Sorted indices of the envs with an unfinished episode."""
        return np.array(sorted(self.active), np.int64)

    def reset(self, seeds: Mapping[int, int]) -> None:
        """Reset the envs in `seeds`, which maps env indices to episode seeds."""
        self.world.reset(np.array(list(seeds)), np.array(list(seeds.values())))
        self.active |= {index: np.random.default_rng(seed) for index, seed in seeds.items()}

    def sample_actions(self) -> NDArray[Any]:
        """Return one random action per active env, in the world's action range."""
        spec = self.world.spec.actions
        samples = [mb.random_actions(spec, 1, self.active[index]) for index in sorted(self.active)]
        return np.concatenate([to_world_actions(spec, action).numpy() for action in samples])

    def step(self) -> dict[int, Arrays]:
        """Step the active envs once, and return the Outcome fields by env index."""
        env_indices, results = self.env_indices, {}
        outcome = self.world.step(env_indices.copy(), self.sample_actions())
        for i, env_index in enumerate(env_indices.tolist()):
            fields = vars(outcome).items()
            results[env_index] = {key: np.array(x[i]) for key, x in fields if x is not None}
            if outcome.terminated[i] or outcome.truncated[i]:
                del self.active[env_index]
        return results

    def read_sensors(self, env_indices: Sequence[int]) -> dict[int, Arrays]:
        """Return a copy of each sensor's observation for `env_indices`, by env index."""
        sensors = self.world.spec.sensors
        batches = {name: self.world.read(name, np.array(env_indices)).copy() for name in sensors}
        return {
            env_index: {name: np.array(batches[name][i]) for name in sensors}
            for i, env_index in enumerate(env_indices)
        }

    def run_rollout(self, steps: int = ROLLOUT_STEPS, read: bool = True) -> dict[int, list[Arrays]]:
        """Run up to `steps` env steps, and return a trajectory by env index.

        A trajectory alternates observations and outcomes, and ends with the final observation.
        If `read` is false, all other observations are empty.
        """
        history: dict[int, list[Arrays]] = {index: [] for index in sorted(self.active)}
        for _ in range(steps):
            if self.active:
                observations = self.read_sensors(sorted(self.active)) if read else {}
                for index, outcome in self.step().items():
                    history[index] += [observations.get(index, {}), outcome]
        return {i: [*history[i], final] for i, final in self.read_sensors(list(history)).items()}


class WorldCase(Case):
    """A world with `ENV_COUNT` parallel envs."""

    def get_arguments(self) -> tuple[Any, ...]:
        """Return the env count."""
        return (ENV_COUNT,)

    @contextmanager
    def open_runner(self, seeds: Mapping[int, int] = SEEDS) -> Iterator[RandomRunner]:
        """Yield a runner on a new world, reset with `seeds`, and close the world on exit."""
        with closing(self.configured.build(ENV_COUNT)) as world:
            yield RandomRunner(world, seeds)


CONTRACT = Contract[WorldCase]()


def run_contract(configured: ConfiguredPlugin[mb.WorldConfig]) -> Report:
    """Run the world rules on `configured` with random actions."""
    return CONTRACT.run_rules([WorldCase(f"{ENV_COUNT} envs and random actions", configured)])


@CONTRACT.add_blocking_rule(
    "outcomes-fit-the-rows",
    "Return an mb.Outcome of NumPy arrays of length len(rows): finite rewards and bool flags.",
)
def _check_outcomes(case: WorldCase) -> None:
    for seeds in (SEEDS, {1: 5, 3: 6}):
        with case.open_runner(seeds) as runner:
            outcome = runner.world.step(runner.env_indices, runner.sample_actions())
        require(isinstance(outcome, mb.Outcome), f"step() returned a {type(outcome).__name__}")
        for name, value in vars(outcome).items():
            if name != "won" or value is not None:
                is_valid = isinstance(value, np.ndarray) and value.shape == (len(seeds),)
                require(is_valid, f"`{name}` is {value!r} for {len(seeds)} envs")
                require(name == "reward" or value.dtype == bool, f"`{name}` is {value.dtype}")
        require(np.isfinite(outcome.reward).all(), "a reward is NaN or infinite")


@CONTRACT.add_blocking_rule(
    "readings-match-the-spec",
    "Return [len(rows), *shape] from read(), with the dtype and bounds of the config's spec().",
)
def _check_observation_specs(case: WorldCase) -> None:
    with case.open_runner({0: 5, 1: 6, 3: 7}) as runner:
        for _ in range(ROLLOUT_STEPS):
            if not len(env_indices := runner.env_indices):
                break
            runner.step()
            for name, spec in runner.world.spec.sensors.items():
                batch = runner.world.read(name, env_indices)
                require(isinstance(batch, np.ndarray), f"sensor {name!r} is not a NumPy array")
                require(
                    batch.shape == (len(env_indices), *spec.shape) and batch.dtype == spec.dtype,
                    f"sensor {name!r} is declared as {spec}, but read() for {len(env_indices)} "
                    f"envs returned {batch.dtype} {list(batch.shape)}",
                )
                # Holes, sentinels and infinite ranges are valid, but must leave some measurement.
                values = batch[np.isfinite(batch)]
                require(values.size or np.isinf(batch).any(), f"sensor {name!r} contains only NaN")
                distinct = np.unique(values)
                if not (values := distinct[~mb.is_sentinel_code(distinct)]).size:
                    continue
                low, high = values.min(), values.max()
                message = f"sensor {name!r} spans [{low:g}, {high:g}], outside its declared bounds"
                require(spec.low is None or low >= spec.low, message)
                require(spec.high is None or high <= spec.high, message)


@CONTRACT.add_rule("takes-large-seeds", "Use np.random.default_rng: RandomState has 32-bit seeds.")
def _check_63_bit_seeds(case: WorldCase) -> None:
    with case.open_runner({0: 2**32 + 1, 1: 2**63 - 1}) as runner:
        runner.step()


@CONTRACT.add_blocking_rule(
    "seed-decides-the-course",
    "In reset(), clear all state of the env and create its only random generator from its seed.",
)
def _check_reproducibility(case: WorldCase) -> None:
    with case.open_runner() as runner, case.open_runner() as other:
        expected = runner.run_rollout()
        require(is_close(other.run_rollout(), expected), "two identically seeded worlds differ")
        runner.reset(SEEDS)
        require(is_close(runner.run_rollout(), expected), "an episode differs in a reused env")


@CONTRACT.add_blocking_rule(
    "reading-changes-nothing",
    "Stages read different sensors, so read() must be pure. Sample noise in reset() or step().",
)
def _check_read_is_pure(case: WorldCase) -> None:
    with case.open_runner() as runner, case.open_runner() as other:
        first, second = (runner.read_sensors(list(SEEDS)) for _ in range(2))
        require(is_close(first, second), "consecutive read() calls return different values")
        observed, unobserved = runner.run_rollout(), other.run_rollout(read=False)
    for index in SEEDS:
        expected, actual = ([*run[index][1::2], run[index][-1]] for run in (observed, unobserved))
        require(is_close(expected, actual), "a trajectory differs if read() is not called")


@CONTRACT.add_rule(
    "rows-are-independent", "Index all state by `rows`, and use one random generator per env."
)
def _check_env_independence(case: WorldCase) -> None:
    with case.open_runner() as runner, case.open_runner({2: SEEDS[0]}) as single:
        if not runner.world.has_independent_envs:
            raise Skipped("has_independent_envs is False")
        expected, actual = runner.run_rollout()[0], single.run_rollout()[2]
        require(is_close(actual, expected), "an episode differs when run alone at another index")
        runner.reset(SEEDS)
        before = runner.read_sensors([0, 2])
        del runner.active[0], runner.active[2]
        runner.reset({1: 5, 3: 6})
        runner.run_rollout(3)
        require(is_close(runner.read_sensors([0, 2]), before), "envs outside `rows` were modified")


@CONTRACT.add_rule("leaves-actions-alone", "Copy `actions`: the caller repeats and stores them.")
def _check_actions_unmodified(case: WorldCase) -> None:
    with case.open_runner() as runner:
        actions = runner.sample_actions()
        runner.world.step(runner.env_indices, argument := actions.copy())
    require(is_close(argument, actions), "step() modified `actions` in place")


@CONTRACT.add_blocking_rule(
    "episodes-end",
    "Evaluation needs finite episodes. Set `truncated` at a time limit, or check a shorter limit.",
)
def _check_episode_length(case: WorldCase) -> None:
    with case.open_runner({0: SEEDS[0]}) as runner:
        runner.run_rollout(MAX_EPISODE_STEPS, read=False)
    require(not runner.active, f"an episode did not end within {MAX_EPISODE_STEPS:,} env steps")


@CONTRACT.add_rule(
    "never-resets-itself", "Do not autoreset: the core reads the final observation, then resets."
)
def _check_no_autoreset(case: WorldCase) -> None:
    class SpyWorld(case.configured.plugin.load()):  # type: ignore[misc]
        def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
            reset_calls.append(rows)
            super().reset(rows, seeds)

    reset_calls: list[mb.Rows] = []
    with closing(SpyWorld(case.configured.config, ENV_COUNT)) as world:
        runner = RandomRunner(world, SEEDS)
        reset_calls.clear()
        first = runner.read_sensors(list(SEEDS))
        final: dict[int, Arrays] = {}
        second = {index: runner.read_sensors([index])[index] for index in runner.step()}
        for _ in range(MAX_EPISODE_STEPS):
            if runner.active and (done := runner.step().keys() - runner.active.keys()):
                final |= runner.read_sensors(sorted(done))
        require(not reset_calls, "step() called reset()")
        if final:
            require(is_close(runner.read_sensors(sorted(final)), final), "a finished env changed")
            initial = {index: first[index] for index in final}
            restarted = is_close(final, initial) and not is_close(first, second)
            require(not restarted, "each episode's final observation equals its initial one")


@CONTRACT.add_rule(
    "snapshot-restores", "Copy all state, random generators included, in snapshot() and restore()."
)
def _check_snapshot_round_trip(case: WorldCase) -> None:
    with case.open_runner() as runner, case.open_runner(dict.fromkeys(SEEDS, 5)) as other:
        runner.step()
        if not runner.active:
            runner.reset(SEEDS)
        if (snapshot := runner.world.snapshot()) is None:
            raise Skipped("snapshot() returns None")
        env_indices, rollouts = sorted(runner.active), []
        # Restoring one snapshot repeatedly detects memory shared between it and a world.
        for attempt, target in enumerate([runner, runner, other, runner]):
            if attempt:
                target.world.restore(snapshot)
            target.active = {index: np.random.default_rng(index) for index in env_indices}
            rollouts.append(target.run_rollout())
            require(is_close(rollouts[-1], rollouts[0]), "a trajectory differs after restore()")


@CONTRACT.add_rule("renders-a-picture", "Return uint8 [height, width, 3] or None from render().")
def _check_render_format(case: WorldCase) -> None:
    with case.open_runner() as runner:
        if (image := runner.world.render(1)) is None:
            raise Skipped("render() returns None")
    is_rgb = image.dtype == np.uint8 and image.shape[2:] == (3,)
    require(is_rgb, f"render() returned {image.dtype} {list(image.shape)}")
