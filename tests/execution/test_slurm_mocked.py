"""Tests of the Slurm executor against shell scripts that stand in for Slurm's commands."""

import os
from pathlib import Path

import pytest

import modalbridge as mb
from modalbridge.execution.slurm import queue
from tests.support.toys import make_signpost_recipe

COMMANDS = {
    "sbatch": "env > environment; echo Submitted batch job 7",
    "srun": "",
    "scancel": 'echo "$@" >> canceled',
    # Each call after the submission reports the next line of the file `statuses`.
    "squeue": "if [ -f environment ]; then head -n 1 statuses; sed -i.old 1d statuses; fi",
}


@pytest.fixture(autouse=True)
def _mock_commands(monkeypatch):
    Path("bin").mkdir()
    for name, script in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    monkeypatch.setattr("modalbridge.execution.slurm.executor.MAX_POLL_INTERVAL_SECONDS", 0)


def test_pending_reason_is_shown_once_and_a_permanent_one_fails_the_seed(monkeypatch):
    reasons = ["Priority", "Priority", "Nodes required for job are DOWN", "PartitionTimeLimit"]
    Path("statuses").write_text("".join(f"7 PENDING {reason}\n" for reason in reasons))
    messages = []
    monkeypatch.setattr(mb.Monitor, "show_message", lambda _, text: messages.append(text))
    with pytest.raises(mb.ModalbridgeError, match=r"job 7 can never start \(PartitionTimeLimit\)"):
        mb.run(make_signpost_recipe(), executor="slurm")
    pending = [text.partition("is pending ")[2] for text in messages if "is pending" in text]
    assert pending == ["(Priority)", "(Nodes required for job are DOWN)"]
    assert Path("canceled").read_text() == "--quiet 7\n"


@pytest.mark.parametrize(
    ("reason", "expected"),
    [("QOSMaxWallDurationPerJobLimit", True), ("QOSMaxJobsPerUserLimit", False), ("None", False)],
)
def test_only_per_job_limits_are_permanent(reason, expected):
    assert queue.JobStatus("PENDING", reason).is_unschedulable == expected


def test_sbatch_variables_do_not_override_the_recipe(monkeypatch):
    names = "TIMELIMIT PARTITION MEM_PER_CPU QOS JOB_NAME OUTPUT ARRAY_INX NO_REQUEUE ACCOUNT"
    for name in names.split():
        monkeypatch.setenv(f"SBATCH_{name}", "site")
    Path("statuses").write_text("7 CANCELLED None\n")
    slurm = {"partition": "batch", "memory_gb": 4, "options": {"qos": "low"}}
    with pytest.raises(mb.ModalbridgeError, match="CANCELLED"):
        mb.run(make_signpost_recipe(slurm=slurm), executor="slurm", progress=False)
    lines = Path("environment").read_text().splitlines()
    assert [line for line in lines if line.endswith("=site")] == ["SBATCH_ACCOUNT=site"]
    assert os.environ["SBATCH_TIMELIMIT"] == "site"
