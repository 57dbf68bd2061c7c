"""Submits seeds to Slurm, and polls or resubmits each job until it has an outcome."""

import os
import re
import shutil
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...artifacts.results import SeedResult
from ...artifacts.stage_cache import compute_digest, get_job_directory, get_job_name
from ...monitoring.monitor import Monitor
from ...recipes.recipe import Recipe
from ...utils.errors import InputError
from ..seed_runner import Job, JobOutcome, JobOutcomes
from . import queue
from .submission import Submission

MAX_POLL_INTERVAL_SECONDS = 30
# On a network file system, a result file may become visible this long after it is written.
RESULT_TIMEOUT_SECONDS = 90
CONTROLLER_TIMEOUT_SECONDS = 1800

_HINTS_BY_STATE = {"OUT_OF_MEMORY": " Raise slurm.memory_gb.", "TIMEOUT": " Raise slurm.minutes."}


@dataclass(frozen=True)
class SlurmExecutor:
    """Runs each seed as a Slurm job, at most `max_jobs` (default `slurm.jobs`) at a time."""

    recipes: Collection[Recipe]
    cache_root: Path
    max_jobs: int | None
    monitor: Monitor

    def __post_init__(self) -> None:
        queue.require_slurm()
        if re.search(r"[%\\]", str(self.cache_root)) or not str(self.cache_root).isprintable():
            raise InputError(
                f"sbatch cannot parse the cache path {str(self.cache_root)!r}. Set "
                "MODALBRIDGE_CACHE to a path without %, backslashes or line breaks."
            )
        for plugin in (plugin for recipe in self.recipes for plugin in recipe.registry):
            if "__main__" in (plugin.config.__module__, getattr(plugin.target, "__module__", "")):
                raise InputError(
                    f"A Slurm job cannot import the {plugin.kind} {plugin.name!r} from __main__. "
                    "Move its classes to an importable module."
                )

    @contextmanager
    def launch_jobs(self, jobs: Sequence[Job]) -> Iterator[JobOutcomes]:
        """Yield an iterator that submits `jobs` and returns their outcomes.

        Active jobs are canceled on exit. If this process is killed they keep running, and the next
        run in the same output directory reattaches to them.
        """
        common_path = os.path.commonpath([job.output_directory.resolve() for job in jobs])
        tag = compute_digest([os.getuid(), common_path])
        directory = _create_private_directory(get_job_directory(self.cache_root, tag))
        job_name = get_job_name(directory)
        submissions = [Submission(job, directory / _format_directory_name(job)) for job in jobs]
        try:
            yield _JobScheduler(self, job_name).iter_outcomes(submissions)
        finally:
            try:
                queue.cancel_jobs(_filter_active_ids(queue.get_job_statuses(job_name)))
            except queue.SlurmError:
                self.monitor.warn(f"Could not cancel the jobs. Run: scancel --name={job_name}")
            else:
                shutil.rmtree(directory, ignore_errors=True)


def _create_private_directory(directory: Path) -> Path:
    """Create `directory` with mode 0700. Write access to its pickles allows code execution."""
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise InputError(f"{directory} is writable by others. Delete it or set MODALBRIDGE_CACHE.")
    return directory


def _format_directory_name(job: Job) -> str:
    resources = job.recipe.slurm.model_dump(exclude={"jobs"}), job.recipe.worker_threads
    digest = compute_digest([job.identity, job.refresh_id, resources])
    return f"{job.output_directory.name[:40]}-seed-{job.seed}-{digest[:12]}"


def _filter_active_ids(statuses: Mapping[str, queue.JobStatus]) -> set[str]:
    return {job_id for job_id, status in statuses.items() if status.state not in queue.TERMINAL}


class _JobScheduler:
    def __init__(self, executor: SlurmExecutor, job_name: str) -> None:
        self._max_jobs, self._monitor = executor.max_jobs, executor.monitor
        self._job_name = job_name
        self._pending: deque[Submission] = deque()
        self._submitted: list[Submission] = []
        self._reported: set[tuple[str, queue.JobStatus]] = set()

    def iter_outcomes(self, submissions: Sequence[Submission]) -> JobOutcomes:
        self._reattach_jobs(submissions)
        start_time, is_first_batch = time.monotonic(), True
        while self._pending or self._submitted:
            while self._pending and self._has_capacity():
                submission = self._pending.popleft()
                try:
                    submission.submit_job(self._job_name)
                except InputError as error:
                    if is_first_batch:
                        raise InputError(f"{submission.job}: {error}") from None
                    yield submission.job, str(error)  # Jobs already submitted keep running.
                else:
                    status = f"job {submission.job_id}, logging to {submission.log_path}"
                    self._monitor.show_message(f"{submission.job}: {status}")
                    self._submitted.append(submission)
            is_first_batch = False
            time.sleep(min(1 + (time.monotonic() - start_time) / 60, MAX_POLL_INTERVAL_SECONDS))
            yield from self._collect_outcomes(self._poll_statuses())

    def _reattach_jobs(self, submissions: Sequence[Submission]) -> None:
        active_ids = _filter_active_ids(queue.get_job_statuses(self._job_name))
        for submission in submissions:
            if submission.job_id in active_ids or isinstance(submission.read_outcome(), SeedResult):
                self._monitor.show_message(f"{submission.job}: reusing job {submission.job_id}")
                self._submitted.append(submission)
            else:
                self._pending.append(submission)
        # Jobs with a different recipe or code would write to the same seed directories.
        queue.cancel_jobs(active_ids - {submission.job_id for submission in self._submitted})

    def _has_capacity(self) -> bool:
        return len(self._submitted) < (self._max_jobs or self._pending[0].job.recipe.slurm.jobs)

    def _poll_statuses(self) -> dict[str, queue.JobStatus]:
        """Query job states, retrying on errors because jobs survive a Slurm controller restart."""
        deadline = time.monotonic() + CONTROLLER_TIMEOUT_SECONDS
        while True:
            try:
                return queue.get_job_statuses(self._job_name)
            except queue.SlurmError as error:
                if time.monotonic() > deadline:
                    raise
                self._monitor.show_message(f"Waiting for Slurm. {error}")
                time.sleep(MAX_POLL_INTERVAL_SECONDS)

    def _collect_outcomes(self, statuses: Mapping[str, queue.JobStatus]) -> JobOutcomes:
        for submission in list(self._submitted):
            job, job_id = submission.job, submission.job_id
            status, outcome = statuses.get(job_id), submission.read_outcome()
            state = status.state if status else None
            failed = not isinstance(outcome, SeedResult)
            can_requeue = submission.requeue_count < job.recipe.slurm.requeues
            # With several partitions, a reason describes only the one that was last tried.
            has_alternatives = "," in (job.recipe.slurm.partition or "")
            if failed and status and status.is_unschedulable and not has_alternatives:
                queue.cancel_jobs([job_id])
                self._submitted.remove(submission)
                yield job, f"Slurm job {job_id} can never start ({status.reason}). Check [slurm]."
            elif failed and status and state not in queue.TERMINAL:
                # Ignore any error outcome: preemption also kills an env's subprocesses.
                submission.end_time = None
                self._report_waiting(job, job_id, status)
            elif failed and state in queue.INTERRUPTED and can_requeue:
                self._monitor.show_message(f"{job}: job {job_id} ended as {state}; resubmitting")
                submission.requeue_count += 1
                self._submitted.remove(submission)
                self._pending.appendleft(submission)
            elif outcome := outcome or _describe_missing_result(submission, state):
                self._submitted.remove(submission)
                yield job, self._finalize_outcome(submission, outcome)
                shutil.rmtree(submission.directory, ignore_errors=True)

    def _report_waiting(self, job: Job, job_id: str, status: queue.JobStatus) -> None:
        """Show why a job is not running, once for each reason."""
        if (job_id, status) in self._reported:
            return
        self._reported.add((job_id, status))
        if status.state in queue.HELD or status.reason.startswith("JobHeld"):
            self._monitor.warn(f"{job} is held. Run: scontrol release {job_id}")
        elif status.state == "PENDING" and status.reason not in ("", "None"):
            self._monitor.show_message(f"{job}: job {job_id} is pending ({status.reason})")

    def _finalize_outcome(self, submission: Submission, outcome: JobOutcome) -> JobOutcome:
        log = submission.copy_log()
        if isinstance(outcome, str):
            return f"{outcome} (Log: {log})" if log else outcome
        for warning in outcome.warnings:  # Local workers print their warnings directly.
            self._monitor.warn(f"{submission.job}: {warning.text}")
        return outcome


def _describe_missing_result(submission: Submission, state: str | None) -> str | None:
    """Return the error for a job that ended without a result, or None if one may still appear."""
    submission.end_time = submission.end_time or time.monotonic()
    timed_out = time.monotonic() - submission.end_time > RESULT_TIMEOUT_SECONDS
    if state in (None, "COMPLETED") and not timed_out:
        return None
    hint = _HINTS_BY_STATE.get(state or "", "")
    if state in ("FAILED", "COMPLETED") and not submission.log_path.exists():
        hint = (
            f" It wrote no log, so the node may not have access to {submission.job.cache_root}. "
            "Set MODALBRIDGE_CACHE to a directory on a shared file system."
        )
    status = f"ended as {state}" if state else "left the queue"
    return f"Slurm job {submission.job_id} {status}, with no result.{hint}"
