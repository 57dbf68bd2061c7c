"""Runs all seeds of all variations of a study, in parallel processes or on a Slurm cluster."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..artifacts.cache_pruning import limit_cache_size
from ..artifacts.study_results import STUDY, StudyResult
from ..monitoring.monitor import Monitor
from ..recipes.study import Study
from ..reporting.files import remove_report
from ..reporting.final_report import is_report_enabled, write_study_report
from .executors import create_executor
from .run_directory import find_output_conflict, lock_output_directory
from .runner import FailureHandler, open_cache, open_run_directory, retry_on_conflict, run_jobs
from .seed_runner import Job, create_result


def run_study(
    study: Study | str | Path,
    out: str | Path | None = None,
    *,
    overwrite: bool = False,
    jobs: int | None = None,
    executor: str = "local",
    cache: str | Path | None = None,
    no_cache: bool = False,
    progress: bool = True,
    report: bool | None = None,
) -> StudyResult:
    """Run every seed of every variation of `study`, up to `jobs` at a time.

    A failed seed is listed in the result's `failures()` and does not stop the others. The remaining
    arguments are as for `run`. Local workers import the main script, so call this function under
    `if __name__ == "__main__":`.
    """
    study = study if isinstance(study, Study) else Study.load(study)
    stage_cache, monitor = open_cache(cache, no_cache), Monitor(progress=progress)
    backend = create_executor(executor, jobs, study.variations.values(), stage_cache, monitor)

    check = partial(_find_conflict, study=study, overwrite=overwrite)

    def run_attempt(excluded: Collection[Path], on_conflict: FailureHandler | None) -> StudyResult:
        with ExitStack() as stack:
            directory = stack.enter_context(lock_output_directory(out, study.name, check, excluded))
            runs = {}
            for name, recipe in study.variations.items():
                context = open_run_directory(
                    recipe, directory / name, overwrite, recipe.worker_threads
                )
                runs[name] = recipe, stack.enter_context(context)
            results = {name: run.result for name, (_, run) in runs.items()}
            result = StudyResult(directory, results, study.published, study.source)
            remove_report(directory)
            result.save()

            def record_failure(job: Job, message: str) -> None:
                result.failed.setdefault(job.name, {})[job.seed] = message
                result.save()

            run_jobs(study.name, runs, backend, stage_cache, record_failure, on_conflict)
            if is_report_enabled(report):
                write_study_report(result, study.variations, stage_cache)
        return result

    with limit_cache_size(stage_cache):
        return retry_on_conflict(run_attempt, out)


def _find_conflict(directory: Path, study: Study, overwrite: bool) -> str | None:
    if not (directory / STUDY).exists():
        return "is not empty and is not a study directory. Pass a new or empty --out."
    if not overwrite and StudyResult.from_source(directory).runs.keys() - study.variations.keys():
        return "contains a study with other variations. Pass another --out, or --overwrite."
    for name, recipe in study.variations.items():
        if (path := directory / name).exists():
            conflict = find_output_conflict(path, create_result(recipe), overwrite)
            if conflict is not None:
                return f"has a subdirectory {name} that {conflict}"
    return None
