"""Tests that the size checks use the lowest of the limits on a job's memory."""

import resource
from pathlib import Path

import pytest

import modalbridge as mb
from modalbridge.artifacts.stage_cache import StageCache
from modalbridge.pipeline.size_checks import check_sizes
from modalbridge.utils import memory_limits
from tests.support.toys import make_signpost_recipe

LIMIT_BYTES = 10**8


def check_large_replay(source, **options):
    recipe = make_signpost_recipe(agent={"steps": 10**7, "replay_size": 10**7})
    with pytest.raises(mb.RecipeError, match=rf"replay_size.* is 0\.1 GB, set by {source}"):
        check_sizes([recipe], StageCache(), **options)


def test_rlimit_sets_the_budget(monkeypatch):
    limits = {resource.RLIMIT_DATA: LIMIT_BYTES, resource.RLIMIT_AS: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits[kind], resource.RLIM_INFINITY))
    check_large_replay("ulimit -d")


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_limit_of_a_cgroup_or_its_ancestor_sets_the_budget(line, file, monkeypatch):
    for name, text in {"self": line, "job/step/memory.max": "max", file: LIMIT_BYTES}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(memory_limits, "_CGROUP_ROOT", Path())
    monkeypatch.setattr(memory_limits, "_PROCESS_CGROUPS", Path("self"))
    check_large_replay("the cgroup")


def test_slurm_allocation_sets_the_budget():
    check_large_replay("slurm.memory_gb", slurm_gb=0.1)
