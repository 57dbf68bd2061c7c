import errno
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

import modalbridge as mb
from modalbridge.artifacts.stage_cache import (
    CHECKPOINTS,
    StageCache,
    get_job_directory,
    lock_stage,
)
from modalbridge.cli import app
from tests.support.toys import BRIEF_FLAGS, ROOT, hash_weights, make_signpost_recipe, run_cli

FROZEN_CACHE = ROOT / "tests/artifacts/cache-format-1"


def write_stage(directory):
    (directory / "made.txt").write_text("what the stage made")


def test_frozen_format_1_entry_is_a_cache_hit():
    shutil.copytree(FROZEN_CACHE, "cache")
    directory, cached = StageCache().get_or_build("sample", {"seed": 0}, pytest.fail)
    assert cached
    assert (directory / "made.txt").read_text() == "what the stage made"


def test_newer_format_is_rejected_and_not_deleted():
    directory, _ = StageCache().get_or_build("stage", 1, write_stage)
    (directory / "stage.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(mb.InputError, match=r"newer format 2, .* Upgrade"):
        StageCache().get_or_build("stage", 1, write_stage)
    assert (directory / "made.txt").exists()


def test_extra_file_or_io_error_does_not_delete_entry(monkeypatch):
    directory, _ = StageCache().get_or_build("stage", 1, write_stage)
    (directory / ".DS_Store").touch()
    assert StageCache().get_or_build("stage", 1, pytest.fail)[1]
    monkeypatch.setattr("hashlib.file_digest", Mock(side_effect=OSError(errno.EIO, "I/O error")))
    with pytest.raises(OSError, match="I/O"):
        StageCache().get_or_build("stage", 1, pytest.fail)
    assert (directory / "made.txt").exists()


def test_partially_written_stage_is_rebuilt():
    def build_stage(directory):
        write_stage(directory)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        StageCache().get_or_build("stage", 1, build_stage)
    directory, cached = StageCache().get_or_build(
        "stage", 1, lambda directory: (directory / "second").touch()
    )
    assert not cached
    assert sorted(path.name for path in directory.iterdir()) == ["second", "stage.json"]


def flip_bit(file):
    content, stat = bytearray(file.read_bytes()), file.stat()
    content[-9] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("pattern", "corrupt"),
    [
        ("data-*/count.txt", lambda file: file.write_text("7")),
        ("encoder-*/weights.safetensors", flip_bit),
        ("agent-*/log.json", Path.unlink),
        ("evaluate-*/stage.json", lambda file: file.write_text("[")),
    ],
)
def test_corrupt_stage_is_detected_and_rebuilt(pattern, corrupt, capsys):
    recipe = make_signpost_recipe(
        encoder={"steps": 5}, agent={"steps": 200}, protocol={"episodes": 5}
    )
    before = mb.run(recipe, progress=False)
    corrupt(next(Path("cache").glob(pattern)))
    after = mb.run(recipe, progress=False)
    assert [stage.name for stage in after.stages if not stage.cached] == [pattern.split("-")[0]]
    assert after.rows == before.rows
    assert "corrupt cache entry" in capsys.readouterr().err


@pytest.mark.parametrize("corrupt", [flip_bit, Path.unlink])
@pytest.mark.parametrize("overrides", [{"encoder": {"steps": 6}}, {"protocol": {"refit_steps": 2}}])
def test_pair_arrays_are_verified_only_when_read(overrides, corrupt, capsys):
    def run_recipe(cache="cache", **changes):
        tables = {"encoder": {"steps": 5}, "agent": {"steps": 200}, "protocol": {"episodes": 5}}
        recipe = make_signpost_recipe(
            **{name: table | changes.get(name, {}) for name, table in tables.items()}
        )
        result = mb.run(recipe, cache=cache, progress=False)
        weights = hash_weights(mb.Policy.load(result.folder / "seed-0/policy").controller)
        return [stage.name for stage in result.stages if not stage.cached], weights

    run_recipe()
    corrupt(next(Path("cache").glob("data-*/features-0.npy")))
    assert run_recipe(agent={"steps": 300})[0] == ["agent", "evaluate"]
    assert not capsys.readouterr().err
    rebuilt, weights = run_recipe(**overrides)
    assert rebuilt[0] == "data"
    assert "corrupt cache entry" in capsys.readouterr().err
    assert weights == run_recipe("clean", **overrides)[1]


def test_concurrent_runs_sharing_a_cache_build_each_stage_once():
    with ThreadPoolExecutor() as threads:
        processes = threads.map(partial(run_cli, "run", "quick", *BRIEF_FLAGS, "--out"), "ab")
    assert [process.returncode for process in processes] == [0, 0]
    first, second = map(mb.Result.load, "ab")
    assert first.rows == second.rows
    assert len({hash_weights(mb.Policy.load(f"{x}/seed-0/policy").controller) for x in "ab"}) == 1
    assert all(x.cached != y.cached for x, y in zip(first.stages, second.stages, strict=True))


def create_entry(name, days, megabytes=1):
    directory, _ = StageCache().get_or_build(
        name, days, lambda path: (path / "x").write_bytes(bytes(megabytes * 10**6))
    )
    for file in directory.iterdir():
        os.utime(file, (time.time() - days * 24 * 3600,) * 2)
    return directory


def run_cache_command(*arguments):
    return CliRunner().invoke(app, ["cache", *arguments], catch_exceptions=False).stdout


def test_cache_command_lists_stage_size_and_state():
    def interrupt_build(directory):
        (directory / CHECKPOINTS).mkdir()
        (directory / CHECKPOINTS / "0.pt").write_bytes(bytes(3000))
        raise KeyboardInterrupt

    data = create_entry("data", days=5, megabytes=2)
    with pytest.raises(KeyboardInterrupt):
        StageCache().get_or_build("agent", 1, interrupt_build)
    _, first, second, total = (line.split() for line in run_cache_command().splitlines())
    assert first == [data.name, "finished", "2.0", "MB", "5.0"]
    assert second[1:] == ["unfinished", "3.0", "kB", "0.0"]
    assert total[:4] == ["2", "stage(s),", "2.0", "MB,"]


@pytest.mark.parametrize(
    ("arguments", "expected_days"),
    [
        (["--older-than", "6"], [1, 5]),
        (["--max-size", "0.0015"], [1]),
        (["--all", "--stage", "data"], [5]),
        (["--all"], []),
    ],
)
def test_prune_deletes_only_matching_entries(arguments, expected_days):
    directories = {
        days: create_entry(name, days) for name, days in [("data", 1), ("agent", 5), ("data", 9)]
    }
    user_files = [Path("cache", name, "notes") for name in ("mine", "data-" + "0" * 24)]
    for file in user_files:
        file.parent.mkdir()
        file.touch()
    assert f"Removed {3 - len(expected_days)} " in run_cache_command("--prune", *arguments)
    assert [days for days, directory in directories.items() if directory.exists()] == expected_days
    assert all(file.exists() for file in user_files)


def test_prune_skips_locked_and_recently_reused_entries():
    locked, reused = create_entry("data", 9), create_entry("agent", 9)
    StageCache().get_or_build("agent", 9, pytest.fail)
    with lock_stage(locked):
        run_cache_command("--prune", "--older-than", "1")
    assert locked.exists()
    assert reused.exists()


def test_slurm_job_directory_is_listed_but_never_pruned():
    directory = get_job_directory(StageCache().root, "0123456789ab" * 2)
    (directory / "job").mkdir(parents=True)
    (directory / "job/slurm.log").write_bytes(bytes(3000))
    assert f"{directory.name} (3.0 kB" in run_cache_command()
    assert "scancel --name=modalbridge-0123456789ab`" in run_cache_command("--prune", "--all")
    assert directory.exists()


@pytest.mark.parametrize("arguments", [["--prune"], ["--all"], ["--stage", "dta"]])
def test_invalid_cache_options_delete_nothing(arguments):
    directory = create_entry("data", 9)
    with pytest.raises(mb.InputError, match=r"--prune with|Did you mean 'data'"):
        run_cache_command(*arguments)
    assert directory.exists()
