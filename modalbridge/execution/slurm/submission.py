"""Submits one seed as a Slurm job, and reads the job's result and log files."""

import os
import pickle
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from io import StringIO
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError, JobPaths

from ...artifacts.results import RESULTS
from ...artifacts.stage_cache import StageCache
from ...pipeline.size_checks import check_sizes
from ...recipes.slurm_config import SlurmConfig
from ...utils.errors import InputError
from ...utils.process_setup import configure_process
from ..seed_runner import Job, JobOutcome, run_seed_in_worker

LOG_FILE = "slurm.log"
_SIGNAL_LEAD_SECONDS = 90
_SETUP_COMMANDS = [
    "set -e",
    """trap 'echo "slurm.setup failed at: $BASH_COMMAND" >&2' ERR""",
    # If the submitting process is in a job array, submitit would use its ID for this job.
    "unset SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID",
]
# The environment variables of sbatch(1) that are not named SBATCH_ and their option, and those of
# options that exclude each other.
_VARIABLES_BY_OPTION = {
    "array": ["SBATCH_ARRAY_INX"],
    "bb": ["SBATCH_BURST_BUFFER"],
    "clusters": ["SLURM_CLUSTERS"],
    "cpu-freq": ["SBATCH_CPU_FREQ_REQ"],
    "cpus-per-task": ["SBATCH_CPUS_PER_GPU"],
    "hint": ["SLURM_HINT"],
    "requeue": ["SBATCH_NO_REQUEUE"],
    "switches": ["SBATCH_REQ_SWITCH", "SBATCH_WAIT4SWITCH"],
    "time": ["SBATCH_TIMELIMIT"],
    **{
        option: ["SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"]
        for option in ("mem", "mem-per-cpu", "mem-per-gpu")
    },
}


@dataclass
class _JobCallable(submitit.helpers.Checkpointable):
    """The callable that a job runs. On timeout it is requeued unchanged and resumes from the cache.

    The job is pickled separately, because its plugins are importable only after `sys.path` is set.
    """

    sys_path: list[str]
    pickled_job: bytes

    def __call__(self) -> JobOutcome:
        sys.path[:] = dict.fromkeys([*self.sys_path, *sys.path])
        configure_process()
        job: Job = pickle.loads(self.pickled_job)
        return _find_node_error(job) or run_seed_in_worker(job, True)


def _find_node_error(job: Job) -> str | None:
    if not (job.output_directory / RESULTS).exists():
        return f"the node cannot access {job.output_directory}. Put --out on a shared file system."
    try:
        recipe = replace(job.recipe, seeds=(job.seed,))
        check_sizes([recipe], StageCache(job.cache_root), slurm_gb=recipe.slurm.memory_gb)
    except InputError as error:
        return str(error)
    return None


@contextmanager
def _unset_overriding_variables(config: SlurmConfig) -> Iterator[None]:
    """Unset the variables that would override the batch script. The site's other defaults stay."""
    options = ["requeue", "cpus-per-task", *config.list_controlled_options()]
    names = {f"SBATCH_{option.upper().replace('-', '_')}" for option in options}
    names |= {name for option in options for name in _VARIABLES_BY_OPTION.get(option, [])}
    values = {name: os.environ.pop(name) for name in names & os.environ.keys()}
    try:
        yield
    finally:
        os.environ.update(values)


class Submission:
    """The Slurm job for `job`. Its state is in `directory`, so a later process can reattach."""

    def __init__(self, job: Job, directory: Path) -> None:
        self.job, self.directory = job, directory
        self.requeue_count = 0
        self.end_time: float | None = None
        submitted = next(directory.glob("*_submitted.pkl"), None)
        self.job_id = submitted.name.partition("_")[0] if submitted else ""

    @property
    def log_path(self) -> Path:
        """The file that receives the job's stdout and stderr."""
        return self.directory / LOG_FILE

    def submit_job(self, job_name: str) -> None:
        """Submit the job as `job_name` and set `job_id`. Raise `InputError` if sbatch fails."""
        for stale_pickle in self.directory.glob("*.pkl"):
            stale_pickle.unlink()
        recipe, config = self.job.recipe, self.job.recipe.slurm
        options = {
            "requeue": True,
            **config.options,
            "output": self.log_path,
            # Python replaces the batch shell via exec, so it receives the time-limit signal.
            "signal": f"B:{submitit.JobEnvironment.USR_SIG}@{_SIGNAL_LEAD_SECONDS}",
        }
        python = f"exec {shlex.quote(sys.executable)}"
        executor = submitit.SlurmExecutor(self.directory, config.requeues, python=python)
        executor.update_parameters(
            job_name=job_name,
            partition=config.partition,
            account=config.account,
            time=config.minutes,
            cpus_per_task=config.cpus or recipe.worker_threads,
            gpus_per_node=config.gpus or None,
            mem=config.memory_gb and f"{round(config.memory_gb * 1024)}M",
            wckey=None,
            setup=[*_SETUP_COMMANDS, *config.setup],
            use_srun=False,
            stderr_to_stdout=True,
            additional_parameters={k: v for k, v in options.items() if v is not False},
        )
        call = _JobCallable(sys.path, pickle.dumps(self.job))
        try:
            # submitit prints the error and also raises it.
            with redirect_stderr(StringIO()), _unset_overriding_variables(config):
                self.job_id, self.end_time = executor.submit(call).job_id, None
        except (FailedJobError, FailedSubmissionError) as error:
            reason = " ".join(str(error).split())
            raise InputError(f"Slurm rejected the job ({reason}). Check [slurm].") from None

    def read_outcome(self) -> JobOutcome | None:
        """Return the job's result or error message, or None if it has not written one yet."""
        result_path = JobPaths(self.directory, self.job_id).result_pickle
        if not result_path.exists():
            return None
        status, value = pickle.loads(result_path.read_bytes())
        if isinstance(value, str) and "timed-out too many times" in value:
            return "the job timed out on every requeue. Raise slurm.minutes or slurm.requeues."
        outcome: JobOutcome = value if status == "success" else value.splitlines()[-1]
        return outcome

    def copy_log(self) -> Path | None:
        """Copy the log out of the temporary job directory into the seed's output directory.

        Returns:
            The path of the copy, or None if the job wrote no log.
        """
        destination = self.job.output_directory / f"seed-{self.job.seed}" / LOG_FILE
        if not self.log_path.exists():
            destination.unlink(missing_ok=True)
            return None
        destination.parent.mkdir(exist_ok=True)
        return Path(shutil.copyfile(self.log_path, destination))
