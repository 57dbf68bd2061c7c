"""The executor interface, the local executors, and the factory that validates their arguments."""

import pickle
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch

from ..artifacts.stage_cache import StageCache
from ..monitoring.metrics import Callback
from ..monitoring.monitor import SILENT, Monitor
from ..pipeline.size_checks import check_sizes
from ..recipes.recipe import Recipe
from ..utils.errors import InputError, suggest_name
from ..utils.extras import require_extra
from .seed_runner import Job, JobOutcomes, run_seed, run_seed_in_worker
from .workers import WorkerPool

EXECUTORS = ("local", "slurm")


class Executor(Protocol):
    """A backend that runs jobs."""

    @property
    def monitor(self) -> Monitor:
        """The monitor that reports the number of completed jobs."""

    def launch_jobs(self, jobs: Sequence[Job]) -> AbstractContextManager[JobOutcomes]:
        """Start `jobs` and iterate over outcomes as they complete. Exiting cancels the rest."""


@dataclass(frozen=True)
class InProcessExecutor:
    """Runs seeds sequentially in this process, with per-seed progress. Exceptions propagate."""

    progress: bool
    callback: Callback | None
    monitor: Monitor = SILENT

    @contextmanager
    def launch_jobs(self, jobs: Sequence[Job]) -> Iterator[JobOutcomes]:
        """Yield an iterator that runs the next of `jobs` each time it is advanced."""
        yield ((job, run_seed(job, self.progress, self.callback)) for job in jobs)


@dataclass(frozen=True)
class LocalExecutor:
    """Runs up to `max_jobs` seeds in parallel, in separate processes to isolate failures."""

    max_jobs: int
    monitor: Monitor

    @contextmanager
    def launch_jobs(self, jobs: Sequence[Job]) -> Iterator[JobOutcomes]:
        """Submit `jobs` to worker processes, and yield an iterator over their outcomes."""
        with WorkerPool(self.max_jobs) as workers:
            yield self._iter_outcomes(workers, jobs)

    def _iter_outcomes(self, workers: WorkerPool, jobs: Sequence[Job]) -> JobOutcomes:
        futures = {workers.submit(run_seed_in_worker, job, False): job for job in jobs}
        for future in as_completed(futures):
            try:
                outcome = future.result()
            except BrokenProcessPool:
                outcome = (
                    "worker process terminated unexpectedly. If out of memory, lower --jobs. From "
                    "Python, use a __main__ guard and plugins that a new process can import."
                )
            yield futures.pop(future), outcome


def create_executor(
    name: str, jobs: int | None, recipes: Collection[Recipe], cache: StageCache, monitor: Monitor
) -> Executor:
    """Create an executor that runs each seed of `recipes` in a separate process.

    Args:
        name: "local" or "slurm".
        jobs: Maximum number of concurrent seeds. None derives it from torch's thread count, or
            uses `slurm.jobs`.
        recipes: The recipes to run. They must be picklable.
        cache: The stage cache that the seeds share.
        monitor: Receives progress updates and messages.
    """
    if name not in EXECUTORS:
        raise InputError(f"Unknown executor {name!r}. {suggest_name(name, EXECUTORS)}")
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, got {jobs}.")
    try:
        pickle.dumps(list(recipes))
    except (pickle.PicklingError, AttributeError) as error:
        raise InputError(
            f"Cannot pickle the recipe for workers: {error}. Define plugins at module level."
        ) from None
    if name == "slurm":
        require_extra("slurm", "submitit")
        from .slurm.executor import SlurmExecutor  # noqa: PLC0415 (optional dependency)

        # Each job runs the size checks itself, against the memory of its compute node.
        return SlurmExecutor(recipes, cache.root.absolute(), jobs, monitor)
    capacity = torch.get_num_threads() // max(recipe.worker_threads for recipe in recipes)
    max_jobs = min(jobs or max(capacity, 1), sum(len(recipe.seeds) for recipe in recipes))
    check_sizes(recipes, cache, max_jobs)
    return LocalExecutor(max_jobs, monitor)
