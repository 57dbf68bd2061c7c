"""Tests of the Slurm executor. They run only against the single-node cluster of `.ci/slurm`."""

import os
import signal
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomli_w

import modalbridge as mb
from modalbridge.execution.slurm import executor, queue
from tests.support.toys import (
    ROOT,
    SignpostConfig,
    SignpostWorld,
    create_registry,
    make_signpost_recipe,
)

ENV_STEP_COUNT = 40
WORLD_SOURCE = """
import time
from pathlib import Path

from tests.support import toys

class BlockingWorld(toys.SignpostWorld):
    '''Counts env steps in agent training, and blocks at step N while the file hold-N exists.'''

    config: toys.SignpostConfig

    def step(self, rows, actions):
        if self.count == 7:
            with open("env_steps", "a") as file:
                file.write(".")
            while Path(f"hold-{Path('env_steps').stat().st_size}").exists():
                time.sleep(0.05)
        return super().step(rows, actions)

    def snapshot(self):
        return {"answer": self.answer.copy()}

    def restore(self, snapshot):
        self.answer[:] = snapshot["answer"]
"""


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    config_file = os.environ["MODALBRIDGE_TEST_SLURM"]  # The slurm marker checks that it is set.
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", config_file)
    monkeypatch.setenv("MODALBRIDGE_CACHE", str(tmp_path / "José's $cache #1"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    yield
    queue.cancel_jobs(list_test_jobs())


def list_test_jobs(states="PENDING,RUNNING"):
    """List the IDs of this test's jobs, by working directory, because tests share the cluster."""
    lines = run_command("squeue", "--noheader", f"--states={states}", "--format=%i %Z").splitlines()
    return [line.split()[0] for line in lines if line.endswith(f" {Path.cwd()}")]


def run_command(*command):
    return subprocess.check_output(command, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


def write_recipe(**resources):
    agent = {"steps": 7 * ENV_STEP_COUNT, "worlds": 7}
    short_tables = {"data": {"pairs": 100}, "encoder": {"steps": 5}, "protocol": {"episodes": 6}}
    recipe = make_signpost_recipe(agent=agent, **short_tables)
    values = recipe.to_dict() | {"world": {"type": "blocking.py:BlockingWorld"}, "slurm": resources}
    Path("project").mkdir(exist_ok=True)
    Path("project/blocking.py").write_text(WORLD_SOURCE)
    os.utime("project/blocking.py", (0, 0))  # A file newer than this process gets a random hash.
    Path("project/base.toml").write_text(tomli_w.dumps(values))
    return "project/base.toml"


def write_study(text):
    write_recipe()
    Path("project/study.toml").write_text(text)
    return mb.Study.load("project/study.toml")


def start_cli_run(*options):
    command = [sys.executable, "-m", "modalbridge", "run", "project/base.toml", "--executor=slurm"]
    return subprocess.Popen(
        [*command, *options],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    )


def list_job_directories():
    return list(Path(os.environ["MODALBRIDGE_CACHE"]).glob(".slurm-*"))


def load_weights(directory):
    policy = mb.Policy.load(Path(directory, "seed-0/policy"))
    return {name: tensor.tolist() for name, tensor in policy.controller.state_dict().items()}


@pytest.mark.slurm
def test_study_matches_local_results_and_builds_shared_stages_once(cluster):
    study = write_study("""
        [slurm]
        cpus = 2
        options = { comment = '$(touch injected) "; #' }
        setup = ["export OMP_NUM_THREADS=2", "scontrol show job $SLURM_JOB_ID"]
        [variations]
        one = { recipe = "base.toml" }
        two = { recipe = "base.toml", protocol.train = ["voice"], slurm.minutes = 7 }
    """)
    result = mb.run_study(study, "out", executor="slurm", progress=False)
    assert result.failures() == []
    built = [stage.name for run in result.runs.values() for stage in run.stages if not stage.cached]
    assert [built.count(name) for name in ("data", "encoder", "agent")] == [1, 1, 2]
    for name, recipe in study.variations.items():
        assert mb.run(recipe, name, cache="local", progress=False).rows == result.runs[name].rows
        assert load_weights(name) == load_weights(f"out/{name}")
    assert result.runs["two"].environment["threads"] == 1

    log = Path("out/two/seed-0/slurm.log").read_text()
    for expected in ("TimeLimit=00:07:00", "CPUs/Task=2", 'Comment=$(touch injected) "; #'):
        assert expected in log
    assert not Path("injected").exists()
    assert list_job_directories() == list(Path("out").rglob("*.pkl")) == []


@pytest.mark.slurm
def test_job_resumes_after_parent_kill_requeue_and_timeout(cluster, monkeypatch):
    recipe, counter_file = write_recipe(), Path("env_steps")
    reference = mb.run(recipe, "reference", cache="local", progress=False)
    assert counter_file.stat().st_size == ENV_STEP_COUNT
    counter_file.write_text("")
    monkeypatch.setenv("MODALBRIDGE_CHECKPOINT_SECONDS", "0")
    for env_step in (20, 30):
        Path(f"hold-{env_step}").touch()

    parent = start_cli_run("--out=out")
    wait_until(lambda: counter_file.stat().st_size == 20 or parent.poll() is not None)
    parent.kill()
    (job_id,) = list_test_jobs() or pytest.fail(parent.stderr.read())
    parent.communicate()
    assert [directory.stat().st_mode & 0o777 for directory in list_job_directories()] == [0o700]

    with ThreadPoolExecutor() as threads:
        future = threads.submit(mb.run, recipe, "out", executor="slurm", progress=False)
        try:
            run_command("scontrol", "requeue", job_id)
            wait_until(lambda: counter_file.stat().st_size == 30 or future.done())
            run_command("scancel", "--batch", "--signal=USR2", job_id)  # The time-limit signal.
            result = future.result(timeout=300)
        finally:
            queue.cancel_jobs(list_test_jobs())
    assert list_test_jobs("all") == [job_id]
    assert "Restarts=2" in run_command("scontrol", "show", "job", job_id)
    assert result.rows == reference.rows
    assert load_weights("out") == load_weights("reference")
    # Each restart repeats only the interrupted env step.
    assert counter_file.stat().st_size == ENV_STEP_COUNT + 2


@pytest.mark.slurm
def test_jobs_without_result_are_reported_with_their_logs(cluster, monkeypatch):
    monkeypatch.setattr(executor, "RESULT_TIMEOUT_SECONDS", 1)
    study = write_study("""
        slurm.jobs = 4
        [variations]
        cancelled = { recipe = "base.toml", slurm.setup = ["scancel $SLURM_JOB_ID", "sleep 99"] }
        broken = { recipe = "base.toml", slurm.setup = ["modul load cuda"] }
        silent = { recipe = "base.toml", slurm.setup = ["exit 0"] }
        unshared.recipe = "base.toml"
        unshared.slurm.setup = ['rm "$MODALBRIDGE_CACHE"/.slurm-*/unshared*/slurm.log', "false"]
        late = { recipe = "base.toml", slurm.partition = "gone" }
    """)
    result = mb.run_study(study, "out", executor="slurm", progress=False)
    errors = {name: seeds[0] for name, seeds in result.failed.items()}
    assert "ended as CANCELLED" in errors["cancelled"]
    assert "ended as COMPLETED, with no result" in errors["silent"]
    assert "a directory on a shared file system" in errors["unshared"]
    assert "Invalid partition" in errors["late"]
    log = Path("out/broken/seed-0/slurm.log")
    assert str(log) in errors["broken"]
    assert "slurm.setup failed at: modul load cuda" in log.read_text()
    assert list_job_directories() == []


@pytest.mark.slurm
def test_interrupted_job_is_resubmitted_up_to_requeue_limit(cluster, monkeypatch):
    # A real node failure would affect other tests, so treat FAILED as an interruption.
    monkeypatch.setattr(queue, "INTERRUPTED", {"FAILED"})
    recipe = write_recipe(requeues=2, setup=["printf . >> starts", "false"])
    with pytest.raises(mb.ModalbridgeError, match=r"seed 0: Slurm job \d+ ended as FAILED"):
        mb.run(recipe, executor="slurm", progress=False)
    assert Path("starts").read_text() == "..."


@pytest.mark.slurm
def test_sigint_cancels_jobs(cluster):
    write_recipe(setup=["sleep 300"])
    parent = start_cli_run("--seeds=0,1,2", "--jobs=2")
    wait_until(lambda: len(list_test_jobs("RUNNING")) == 2 or parent.poll() is not None)
    parent.send_signal(signal.SIGINT)
    assert parent.communicate(timeout=120)[1].endswith("resume from a checkpoint.\n")
    assert len(list_test_jobs("all")) == 2
    assert list_test_jobs() == list_job_directories() == []


@pytest.mark.slurm
def test_invalid_partition_rejects_study_and_cancels_jobs(cluster):
    study = write_study("""
        [variations]
        one = { recipe = "base.toml", slurm.setup = ["sleep 300"] }
        two = { recipe = "base.toml", slurm.partition = "gone" }
    """)
    with pytest.raises(mb.InputError, match=r"two, seed 0: .*Invalid partition.*Check \[slurm\]"):
        mb.run_study(study, executor="slurm", progress=False)
    assert list_test_jobs() == list_job_directories() == []


@pytest.mark.slurm
def test_unsupported_cache_path_and_main_module_plugin_are_rejected(cluster, monkeypatch):
    with pytest.raises(mb.InputError, match="cannot parse the cache path"):
        mb.run(make_signpost_recipe(), executor="slurm", cache="100%j")
    scripted = type("Scripted", (SignpostWorld,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Scripted", scripted, raising=False)
    registry = create_registry()
    registry.add("world", "scripted", SignpostConfig, scripted)
    with pytest.raises(mb.InputError, match="'scripted' from __main__"):
        mb.run(make_signpost_recipe(registry), executor="slurm")


def test_missing_slurm_does_not_fall_back_to_local_executor(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(mb.InputError, match="sbatch is not on the PATH"):
        mb.run(make_signpost_recipe(), executor="slurm")
    with pytest.raises(mb.InputError, match="Did you mean 'slurm'"):
        mb.run(make_signpost_recipe(), executor="slrum")
    assert not Path("runs").exists()


def test_resource_settings_do_not_affect_identity_or_cache_keys():
    first = mb.run(make_signpost_recipe(encoder={"steps": 5}, agent={"steps": 200}), progress=False)
    resources = {"slurm": {"cpus": 8, "partition": "big"}, "threads": 1}
    recipe = make_signpost_recipe(encoder={"steps": 5}, agent={"steps": 200}, **resources)
    second = mb.run(recipe, progress=False)
    assert (second.identity, second.folder) == (first.identity, first.folder)
    assert all(stage.cached for stage in second.stages)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('partition = "a\\nrm x"', "partition: .*one line"),
        ('options.qos = "a\\rb"', "qos.*one line"),
        ('options."qos=a\\nrm x" = 1', "not an option's long name"),
        ("options.time = 5", r"set slurm\.minutes"),
        ('options.array = "0-9"', "Remove it"),
        ("minuts = 5", "Did you mean 'minutes'"),
    ],
)
def test_invalid_slurm_setting_is_rejected(line, message):
    with pytest.raises(mb.RecipeError, match=message):
        mb.Recipe.load("quick", {"slurm": tomllib.loads(line)})
