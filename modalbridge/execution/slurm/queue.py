"""Queries and cancels Slurm jobs. Unlike submitit it avoids `sacct`, which a cluster may lack."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from ...utils.errors import InputError, ModalbridgeError

# Terminal states caused by the cluster, in which Slurm has not requeued the job.
INTERRUPTED = {"BOOT_FAIL", "NODE_FAIL", "PREEMPTED", "TIMEOUT"}
TERMINAL = {*INTERRUPTED, "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY"}
HELD = {"REQUEUE_HOLD", "SPECIAL_EXIT"}
# Pending reasons that other jobs' completion cannot resolve: the request exceeds a fixed limit.
# Not among them: InvalidAccount and PartitionNodeLimit, which also appear during outages.
_PERMANENT_REASON = re.compile(
    r"BadConstraints|DependencyNeverSatisfied|InvalidQOS|(QOS|Account)NotAllowed|MaxMemPerLimit"
    r"|Partition(TimeLimit|Config)|QOSMin\w+|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?"
)


class JobStatus(NamedTuple):
    """A job's `state`, and the `reason` that Slurm gives for it."""

    state: str
    reason: str

    @property
    def is_unschedulable(self) -> bool:
        """Whether the job is pending for a reason that waiting does not resolve."""
        return self.state == "PENDING" and _PERMANENT_REASON.fullmatch(self.reason) is not None


class SlurmError(ModalbridgeError):
    """A Slurm command failed or timed out."""


def require_slurm() -> None:
    """Raise `InputError` unless the Slurm commands are on the PATH."""
    for command in ("sbatch", "srun", "squeue", "scancel"):
        if not shutil.which(command):
            hint = "Run on a cluster login node, or omit --executor slurm."
            raise InputError(f"Slurm's {command} is not on the PATH. {hint}")


def get_job_statuses(job_name: str) -> dict[str, JobStatus]:
    """Map job IDs to statuses, for the current user's jobs named `job_name`.

    Slurm stops listing a job a few minutes after it terminates.
    """
    filters = f"--user={os.getuid()}", f"--name={job_name}", "--all"
    output = _run_command("squeue", *filters, "--states=all", "--noheader", "--format=%i %T %r")
    records = (f"{line.strip()} ".split(" ", 2) for line in output.splitlines())
    return {job_id: JobStatus(state, reason.strip()) for job_id, state, reason in records}


def cancel_jobs(job_ids: Collection[str]) -> None:
    """Cancel the Slurm jobs `job_ids`, if there are any."""
    if job_ids:
        _run_command("scancel", "--quiet", *job_ids)


def _run_command(*command: str) -> str:
    # These variables configure output filters and interactive prompts.
    prefixes = ("SQUEUE_", "SCANCEL_")
    env = {key: value for key, value in os.environ.items() if not key.startswith(prefixes)}
    try:
        process = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=120, check=False
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} timed out. Retry when Slurm is available.") from None
    if process.returncode:
        raise SlurmError(f"{command[0]} failed: {process.stderr.strip()}. Retry later.")
    return process.stdout
