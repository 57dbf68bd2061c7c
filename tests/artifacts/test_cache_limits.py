"""Tests of the cache's size limit, its leases, `no_cache`, and file systems without locks."""

import errno
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

import modalbridge as mb
from modalbridge.artifacts.cache_pruning import limit_cache_size, list_entries, prune_entries
from modalbridge.artifacts.stage_cache import StageCache
from tests.support.toys import make_signpost_recipe


def make_recipe():
    tables = {"encoder": {"steps": 2}, "agent": {"steps": 160}, "protocol": {"episodes": 2}}
    return make_signpost_recipe(**tables)


def create_entry(name, last_used=None, cache=None):
    directory, _ = (cache or StageCache()).get_or_build(
        name, 0, lambda path: (path / "x").write_bytes(bytes(10**6))
    )
    for file in directory.iterdir() if last_used else ():
        os.utime(file, (last_used, last_used))
    return directory


def list_stages():
    return sorted(entry.stage for entry in list_entries(StageCache()))


def test_limit_evicts_least_recently_used_entries(monkeypatch):
    monkeypatch.setenv("MODALBRIDGE_CACHE_MAX_GB", "0.0035")
    for last_used, name in enumerate(["reused", "oldest", "older", "old"], start=1):
        create_entry(name, last_used)
    with limit_cache_size(StageCache()):
        create_entry("reused")
        create_entry("new")
    assert list_stages() == ["new", "old", "reused"]


def test_run_evicts_other_entries_but_not_its_own(monkeypatch):
    monkeypatch.setenv("MODALBRIDGE_CACHE_MAX_GB", "0")
    create_entry("other", 1)
    mb.run(make_recipe(), progress=False)
    assert list_stages() == ["agent", "data", "encoder", "evaluate"]
    assert not list(Path("cache").glob(".lease*"))


def test_pruning_skips_the_entries_of_a_running_seed():
    def prune_all(event):
        prune_entries(list_entries(StageCache()), max_bytes=0)

    create_entry("other")
    mb.run(make_recipe(), progress=False, callback=prune_all)
    assert list_stages() == ["agent", "data", "encoder", "evaluate"]


def test_lease_of_a_killed_process_protects_nothing():
    directory = create_entry("data")
    Path("cache/.lease-0").mkdir()
    Path("cache/.lease-0", directory.name).touch()
    prune_entries(list_entries(StageCache()), max_bytes=0)
    assert list_stages() == list(Path("cache").glob(".lease*")) == []


@pytest.mark.parametrize("value", ["20GB", "-1", "nan"])
def test_invalid_limit_is_rejected_before_any_work(value, monkeypatch):
    monkeypatch.setenv("MODALBRIDGE_CACHE_MAX_GB", value)
    with pytest.raises(mb.InputError, match="MODALBRIDGE_CACHE_MAX_GB must be a number"):
        mb.run(make_recipe())
    assert not Path("runs").exists()


def test_no_cache_recomputes_every_stage_and_repeats_the_results():
    first = mb.run(make_recipe(), "out", progress=False)
    second = mb.run(make_recipe(), "out", no_cache=True, progress=False)
    assert [stage.cached for stage in second.stages] == [False] * 4
    assert second.rows == first.rows


def test_refreshed_entry_supersedes_the_old_one_and_is_shared_within_its_run():
    old, cache = create_entry("data"), StageCache(refresh_id="run")
    new = create_entry("data", cache=cache)
    assert old != new == create_entry("data", cache=cache) == create_entry("data")
    assert list_stages() == ["data", "data"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_file_system_without_locks_is_rejected(code, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, os.strerror(code))))
    with pytest.raises(mb.InputError, match=r"does not support file locks.*MODALBRIDGE_CACHE"):
        mb.run(make_recipe())
    assert list_stages() == []


def test_read_only_cache_is_rejected(monkeypatch):
    recipe, error = make_recipe(), OSError(errno.EROFS, "Read-only file system")
    monkeypatch.setattr("filelock.FileLock._acquire", Mock(side_effect=error))
    with pytest.raises(mb.InputError, match=r"Read-only file system\. Point MODALBRIDGE_CACHE"):
        mb.run(recipe)
