"""Runs all seeds of a recipe."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from ..artifacts.cache_pruning import limit_cache_size
from ..artifacts.results import Result
from ..artifacts.stage_cache import StageCache
from ..artifacts.study_results import StudyResult
from ..config.teacher import find_teacher_config
from ..monitoring.metrics import Callback
from ..monitoring.monitor import Monitor
from ..pipeline.size_checks import check_sizes
from ..recipes.recipe import Recipe
from ..reporting.final_report import is_report_enabled, write_run_report
from ..utils.errors import InputError, ModalbridgeError
from .executors import Executor, InProcessExecutor, create_executor
from .run_directory import RunDirectory, find_output_conflict, lock_output_directory
from .seed_runner import Job, create_result

logger = logging.getLogger(__name__)

Runs = Mapping[str, tuple[Recipe, RunDirectory]]
FailureHandler = Callable[[Job, str], None]


def run(
    recipe: Recipe | str | Path,
    out: str | Path | None = None,
    *,
    overwrite: bool = False,
    jobs: int | None = None,
    executor: str = "local",
    cache: str | Path | None = None,
    no_cache: bool = False,
    progress: bool = True,
    report: bool | None = None,
    callback: Callback | None = None,
) -> Result:
    """Train and evaluate every seed of `recipe`, updating the output directory after each.

    Args:
        recipe: A recipe, the path of a recipe file, or the name of a bundled recipe.
        out: Output directory. Defaults to runs/NAME, with a numeric suffix on conflict.
        overwrite: Whether to replace a finished run whose recipe, code or input files differ.
        jobs: Maximum number of concurrent seeds. Local seeds run sequentially by default.
        executor: "local" or "slurm".
        cache: Stage cache directory. Defaults to MODALBRIDGE_CACHE or the user cache directory.
        no_cache: Whether to recompute every stage. The new results supersede the cached ones.
        progress: Whether to show progress bars.
        report: Whether to write report.html. None writes it unless MODALBRIDGE_REPORT is 0.
        callback: Receives each stage's `MetricsEvent`s, replayed for a cached stage, and then one
            per result row with metrics METHOD/TEST/SCORE, such as `avae+dqn/sound/win_rate`. Its
            exceptions propagate. It requires the local executor and one job.

    Raises:
        RunStopped: `callback` returned False. A rerun reuses the finished stages.
        ModalbridgeError: A seed failed. In parallel and on Slurm, seeds run as in `run_study`, and
            the error is raised after the other seeds finish.
    """
    if callback is not None and (executor != "local" or (jobs or 1) > 1):
        raise InputError(
            f"callback cannot be used with executor={executor!r} and jobs={jobs}, because seeds "
            'run in other processes. Pass executor="local" and jobs=1, or omit callback.'
        )
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    stage_cache, failures = open_cache(cache, no_cache), []
    in_process = executor == "local" and min(1 if jobs is None else jobs, len(recipe.seeds)) == 1
    threads = recipe.threads if in_process else recipe.worker_threads
    if in_process:
        check_sizes([recipe], stage_cache)
        backend: Executor = InProcessExecutor(progress, callback)
    else:
        backend = create_executor(executor, jobs, [recipe], stage_cache, Monitor(progress=progress))

    def record_failure(job: Job, message: str) -> None:
        failures.append(f"{job}: {message}")

    def run_attempt(excluded: Collection[Path], on_conflict: FailureHandler | None) -> Result:
        failures.clear()
        with open_run_directory(recipe, out, overwrite, threads, excluded) as output:
            runs = {recipe.name: (recipe, output)}
            run_jobs(recipe.name, runs, backend, stage_cache, record_failure, on_conflict)
            if is_report_enabled(report):
                write_run_report(output.result, recipe, stage_cache)
        return output.result

    with limit_cache_size(stage_cache):
        result = retry_on_conflict(run_attempt, out)
    require_no_failures(failures)
    return result


def retry_on_conflict[T: (Result, StudyResult)](
    run_attempt: Callable[[Collection[Path], FailureHandler | None], T], out: str | Path | None
) -> T:
    """Call `run_attempt` with the directories to exclude and the `on_conflict` of `run_jobs`.

    That new weights differ from saved ones is known only after training. If `out` is None, the
    attempt is then repeated from the cache, in the next default directory.
    """
    if out is not None:
        return run_attempt((), None)
    excluded: list[Path] = []
    conflicts: list[Job] = []
    while True:
        result = run_attempt(excluded, lambda job, _: conflicts.append(job))
        if not conflicts:
            return result
        logger.warning("Keeping %s, because the new weights differ from it.", result.folder)
        excluded.append(result.folder)
        conflicts.clear()


def open_cache(root: str | Path | None, no_cache: bool) -> StageCache:
    """Open the stage cache at `root`. With `no_cache`, it reuses nothing from earlier runs."""
    return StageCache(root, uuid4().hex if no_cache else "")


def require_no_failures(failures: Sequence[str]) -> None:
    """Raise a `ModalbridgeError` that lists `failures`, unless it is empty."""
    if failures:
        raise ModalbridgeError("\n".join(["Some seeds failed.", *failures]))


@contextmanager
def open_run_directory(
    recipe: Recipe,
    out: str | Path | None,
    overwrite: bool,
    threads: int | None = None,
    excluded: Collection[Path] = (),
) -> Iterator[RunDirectory]:
    """Lock and yield the output directory of `recipe`, recording `threads` in its result.

    `out` and `overwrite` are as for `run`. A default directory is never one of `excluded`.
    """
    result, teacher = create_result(recipe, threads), find_teacher_config(recipe.protocol.config)
    sources = {"encoder.from": recipe.encoder_from, "agent.from": recipe.agent_from}
    sources["protocol.teacher"] = teacher.path if teacher else None

    def find_conflict(directory: Path) -> str | None:
        for key, source in sources.items():
            if source and Path(source).is_relative_to(directory.resolve()):
                return f"contains {key}={source}. Pass another --out."
        return find_output_conflict(directory, result, overwrite)

    with lock_output_directory(out, recipe.name, find_conflict, excluded) as directory:
        yield RunDirectory(replace(result, folder=directory), recipe.to_toml(directory), overwrite)


def run_jobs(
    title: str,
    runs: Runs,
    executor: Executor,
    cache: StageCache,
    on_failure: FailureHandler,
    on_conflict: FailureHandler | None = None,
) -> None:
    """Run every seed of `runs` on `executor`, and record each result in its run's directory.

    `title` labels the progress bar. `on_failure` receives each failed job and its error message.
    `on_conflict` (default: `on_failure`) receives each job that would replace other saved weights.
    """
    cache_args, monitor = (cache.root.absolute(), cache.refresh_id), executor.monitor
    jobs = [
        Job(name, recipe, seed, run.result.folder.absolute(), run.result.identity, *cache_args)
        for name, (recipe, run) in runs.items()
        for seed in recipe.seeds
    ]
    with executor.launch_jobs(jobs) as outcomes, monitor.show_progress(title, len(jobs)) as update:
        for completed, (job, outcome) in enumerate(outcomes, start=1):
            output = runs[job.name][1]
            if isinstance(outcome, str):
                on_failure(job, outcome)
                monitor.show_message(f"{job}: failed: {outcome}")
            elif conflict := output.find_weights_conflict(outcome):
                (on_conflict or on_failure)(job, conflict)
            else:
                output.record_seed(outcome)
                seconds = sum(stage.seconds for stage in outcome.stages)
                monitor.show_message(f"{job}: done in {seconds:.0f} s")
            update(completed)
