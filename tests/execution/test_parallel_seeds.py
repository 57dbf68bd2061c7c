import sys
from pathlib import Path

import pytest
import torch

import modalbridge as mb
from modalbridge.cli import main
from tests.support.toys import SignpostConfig, SignpostWorld, make_signpost_recipe

SHORT_TABLES = {"encoder": {"steps": 5}, "agent": {"steps": 200}, "protocol": {"episodes": 6}}


class DiskFullWorld(SignpostWorld):
    """Records torch's thread count in a file name, and raises ENOSPC for seed 1."""

    def reset(self, rows, seeds):
        Path(f"threads-{torch.get_num_threads()}").touch()
        if seeds[0] in mb.evaluation_seeds(1, 1):
            Path("/dev/full").write_text("more")
        super().reset(rows, seeds)


def make_disk_full_recipe(**tables):
    registry = mb.Registry.installed()
    registry.add("world", "signpost", SignpostConfig, DiskFullWorld)
    return make_signpost_recipe(registry, **SHORT_TABLES, **tables)


def test_disk_full_error_fails_only_the_affected_worker(capfd, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with pytest.raises(mb.ModalbridgeError, match=r"seed 1: .*the disk is full\. Free disk space"):
        mb.run(make_disk_full_recipe(seeds=[1, 0]), "out", jobs=2, progress=False)
    assert "Traceback" not in capfd.readouterr().err
    assert list(map(str, Path().glob("threads-*"))) == ["threads-1"]
    sequential = mb.run(make_disk_full_recipe(), "alone", cache="empty", progress=False)
    assert mb.Result.load("out").rows == sequential.rows


def test_thread_count_is_restored_after_in_process_run():
    result = mb.run(make_disk_full_recipe(threads=2), progress=False)
    # DQN assigns one of the two threads to background gradient updates.
    assert sorted(map(str, Path().glob("threads-*"))) == ["threads-1", "threads-2"]
    assert (result.environment["threads"], torch.get_num_threads()) == (2, 1)


def test_zero_jobs_is_rejected():
    with pytest.raises(mb.InputError, match="at least 1"):
        mb.run(make_disk_full_recipe(), jobs=0)


def test_cli_reports_disk_full_error(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["modalbridge", "schema"])
    monkeypatch.setattr(
        "modalbridge.recipes.schema.build_recipe_schema",
        lambda _: Path("/dev/full").write_text("more"),
    )
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "the disk is full. Free disk space" in capsys.readouterr().err
