"""Timing of one implementation's training in the current process."""

import os
import pkgutil
import time
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import modalbridge as mb

from ..options import BenchmarkError, Options
from .catalog import COMPARISONS, OURS, Workload

THREAD_TUNING_FRACTION = 0.2


@dataclass(frozen=True)
class TimingResult:
    """The measurements of one training run."""

    sample_count: int
    seconds: float
    updates: int
    parameters: int
    precision: str
    threads: int
    score: float | None
    import_seconds: float = 0
    warm_up_seconds: float = 0

    @property
    def throughput(self) -> float:
        """Samples processed per second."""
        return self.sample_count / self.seconds


def time_training(
    name: str, implementation: str, seed: int, options: Options, files: Mapping[str, Path]
) -> TimingResult:
    """Train `implementation` of comparison `name` with `seed` and return its timing.

    If `options.threads` is None, shorter runs first select the faster of one and two threads.
    """
    comparison, start = COMPARISONS[name], time.perf_counter()
    import torch  # noqa: PLC0415 (imports are timed)

    from .update_counter import UpdateCounter  # noqa: PLC0415

    prepare = pkgutil.resolve_name(f"{__package__}.{comparison.implementations[implementation]}")
    imported = time.perf_counter()

    def run_training(steps: float, threads: int, scored: bool = False) -> TimingResult:
        workload = comparison.build_workload(max(round(steps), 2))
        if implementation != OURS:
            workload = _to_float32(workload)
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        updates, is_baseline = UpdateCounter(), implementation in comparison.baselines
        if is_baseline:
            learn = prepare(workload.recipe, seed, files)
        else:  # Optimizer hooks miss the updates that a tape replays, so the runner records them.
            learn = prepare(workload.recipe, seed, files, updates)
        with updates.watch_optimizers() if is_baseline else nullcontext():
            train_start = time.perf_counter()
            actor = learn()
            seconds = time.perf_counter() - train_start
        if updates.count < 2:
            raise BenchmarkError(f"{implementation} ran {updates.count} updates, not 2 or more.")
        table = workload.recipe.to_dict()["encoder" if comparison.trains_encoder else "agent"]
        return TimingResult(
            workload.sample_count,
            # Encoder trainers differ in setup and teardown, so time only the updates.
            updates.seconds if comparison.trains_encoder else seconds,
            updates.count,
            updates.parameters,
            table["precision"],
            threads,
            _evaluate_actor(workload.recipe, actor, files["run"], seed, options)
            if scored
            else None,
        )

    cores = min(len(os.sched_getaffinity(0)), 2)
    threads, *others = counts = [options.threads] if options.threads else range(1, cores + 1)
    for count in counts:
        run_training(0, count)
    warmed = time.perf_counter()
    steps = comparison.steps * options.size
    if others:
        tuning_runs = [
            run_training(steps * THREAD_TUNING_FRACTION, count)
            for count in (*counts, *reversed(counts))
        ]
        threads = min(counts, key=lambda n: sum(x.seconds for x in tuning_runs if x.threads == n))
    if options.scores and comparison.scored_steps:
        timing = run_training(comparison.scored_steps * options.size, threads, scored=True)
    else:
        timing = run_training(steps, threads)
    return replace(timing, import_seconds=imported - start, warm_up_seconds=warmed - imported)


def _to_float32(workload: Workload) -> Workload:
    tables = workload.recipe.to_dict()
    for table in {"encoder", "memory", "agent"} & set(tables):
        tables[table]["precision"] = "float32"
    return replace(workload, recipe=mb.Recipe.from_dict(tables))


def _evaluate_actor(recipe: mb.Recipe, actor: Any, run: Path, seed: int, options: Options) -> float:
    """Return the win percentage of `actor` on the test episodes, or its mean reward per step."""
    perception, protocol = mb.load_encoder(run), recipe.protocol.config
    with closing(recipe.world.build(recipe.world.config.usual_count)) as world:
        agent = recipe.agent.build(perception.inputs, world.spec.actions)
        agent.actor = actor
        policy = mb.Policy(perception, agent, world.spec, world.config.action_repeat)
        seeds = mb.evaluation_seeds(seed, options.scale_count(protocol.episodes, minimum=8))
        episodes = mb.evaluate(policy, world, protocol.train, seeds)
    if episodes[0].won is not None:
        return 100 * fmean(bool(episode.won) for episode in episodes)
    return fmean(episode.total_reward / episode.frames for episode in episodes)
