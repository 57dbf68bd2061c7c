"""Tests that a stage is recomputed exactly when something that it read has changed."""

import os
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import modalbridge as mb
from modalbridge.artifacts.dependencies import DependencyTracker
from modalbridge.artifacts.stage_cache import CHECKPOINTS, StageCache
from modalbridge.config import plugin_sources
from modalbridge.config.registry import ConfiguredPlugin
from modalbridge.pipeline import fingerprint, pair_stages
from modalbridge.utils import file_versions, read_tracking

ENV_SOURCE = """
import gymnasium as gym
import numpy as np

class Env(gym.Env):
    '''Pays the value in bonus.txt at step 45, which is after the validation rollout.'''

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Box(0, 45, (1,))

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.step_count += 1
        is_last = self.step_count == 45
        reward = float(np.loadtxt("bonus.txt")) if is_last else 0.0
        return np.float32([self.step_count]), reward, is_last, False, {}
"""
RECIPE = """
world = { type = "gymnasium", id = "bonus_env.py:Env", envs = 1, workers = 0 }
modalities.observation = { type = "vector", stack = 1, hidden = [4] }
data.pairs = 100
agent = { type = "dqn", steps = 50, worlds = 1, warm_up = 40, update_every = 10, batch_size = 4 }
protocol = { type = "direct", train = ["observation"], episodes = 1, controls = false }
"""
PLUGIN_SOURCE = """
import functools, importlib, runpy, sqlite3, tempfile
from pathlib import Path

import modalbridge as mb

DIRECTORY = Path(__file__).parent

class World(mb.World):
    pass

{}
"""


def write_project():
    Path("bonus_env.py").write_text(ENV_SOURCE)
    Path("bonus.txt").write_text("1")
    Path("recipe.toml").write_text(RECIPE)


def run_project(overrides=None, **options):
    return mb.run(mb.Recipe.load("recipe.toml", overrides), progress=False, **options)


def replace_keeping_mtime(path, text):
    status = Path(path).stat()
    Path(path).write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("workers", [0, 1])
def test_edited_asset_changes_the_score_and_keeps_the_previous_run(workers):
    write_project()
    first = run_project({"world.workers": workers})
    assert all(stage.cached for stage in run_project({"world.workers": workers}).stages)
    replace_keeping_mtime("bonus.txt", "7")
    second = run_project({"world.workers": workers})
    assert [mb.Result.load(x.folder).rows[0]["return"] for x in (first, second)] == [1, 7]
    with pytest.raises(mb.InputError, match=r"another version of .*bonus\.txt.*--overwrite"):
        run_project({"world.workers": workers}, out=first.folder)


def test_moved_project_reruns_in_its_own_run_directory(monkeypatch, tmp_path):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    write_project()
    rows = run_project(out="out").rows
    monkeypatch.chdir(shutil.move(tmp_path / "old", tmp_path / "new"))
    del sys.modules["bonus_env"]
    sys.path.remove(str(tmp_path / "old"))
    assert run_project(out="out").rows == rows
    assert mb.run("out/recipe.toml", "out", progress=False).rows == rows


def test_log_replaced_while_it_is_read_is_not_cached(monkeypatch):
    def replace_and_read(*arguments, **options):
        np.savez("log.npz", observation=-values)
        return mb.read_logs(*arguments, **options)

    write_project()
    np.savez("log.npz", observation=(values := np.arange(100, dtype=np.float32)[:, None]))
    monkeypatch.setattr(pair_stages, "read_logs", replace_and_read)
    with pytest.raises(mb.InputError, match="changed while it was read"):
        run_project({"data.path": "log.npz"})
    assert not list(Path("cache").glob("data-*/"))


class Project:
    """A plugin file whose function `read` is the only work of a cached stage."""

    def __init__(self, code, directory=".", **settings):
        path = Path(directory, "reader.py")
        path.write_text(PLUGIN_SOURCE.format(code))
        sys.modules.pop("reader", None)
        [plugin] = mb.Registry().add_file(path)
        config = type("Config", (mb.Config,), {"__annotations__": dict.fromkeys(settings, dict)})
        self.plugin = ConfiguredPlugin(plugin, config(**settings))
        self.read = sys.modules["reader"].read

    def is_cached(self, build=None):
        build, tracker = build or (lambda _: self.read()), DependencyTracker([self.plugin])
        return StageCache().get_or_build("stage", 1, build, tracker=tracker)[1]


@pytest.mark.parametrize(
    ("code", "edited"),
    [
        ("def read(): Path('value.txt').read_text()", "value.txt"),
        ("VALUE = (DIRECTORY / 'value.txt').read_text()\ndef read(): pass", "value.txt"),
        ("read = functools.cache(lambda: open('value.txt').close())\nread()", "value.txt"),
        ("def read(): sqlite3.connect('value' + '.txt').close()", "value.txt"),
        ("def read(): importlib.import_module('rules')", "rules.py"),
        ("def read(): runpy.run_path('rules.py')", "rules.py"),
        ("def read(): list(Path('levels').glob('*'))", "levels/new.txt"),
        ("def read(): Path('optional.txt').exists()", "optional.txt"),
    ],
    ids=["open", "on-import", "memoized", "native", "importlib", "runpy", "listing", "absent"],
)
def test_stage_is_recomputed_only_after_its_input_changes(code, edited):
    Path("levels").mkdir()
    for name in ("value.txt", "rules.py", "unrelated.txt"):
        Path(name).write_text("1")
    project = Project(code)
    assert not project.is_cached()
    Path("unrelated.txt").write_text("2")
    os.utime("value.txt")
    assert project.is_cached()
    Path(edited).write_text("2")
    assert not project.is_cached()


def test_module_that_was_already_imported_is_a_dependency():
    Path("rules.py").write_text("import constants")
    Path("constants.py").write_text("1")
    project = Project("def read(): importlib.import_module('rules')")
    __import__("rules")
    project.is_cached()
    Path("constants.py").write_text("2")
    assert not project.is_cached()


def test_value_in_memory_is_not_cached_as_the_edited_file():
    code = "VALUE = Path('value.txt').read_text()\ndef read(): pass"
    Path("value.txt").write_text("1")
    project = Project(code)
    Path("value.txt").write_text("2")
    project.is_cached()
    reimported = Project(code)
    assert [reimported.is_cached(), reimported.is_cached()] == [False, True]


def run_in_host_program(function, *arguments):
    """Call `function` on a new thread, whose stack has no pytest or test frames."""
    with ThreadPoolExecutor() as executor:
        return executor.submit(function, *arguments).result()


def test_file_that_the_host_program_memoized_is_an_input():
    Path("value.txt").write_text("1")
    project = Project("read = functools.cache(lambda: Path('value.txt').read_text())")
    project.read()
    assert [project.is_cached(), project.is_cached()] == [False, True]
    Path("value.txt").write_text("2")
    assert not project.is_cached()


def test_host_program_reads_are_bounded_and_not_hashed(monkeypatch):
    project = Project("def read(name): Path(name).read_text()")
    monkeypatch.setattr(read_tracking, "MAX_HOST_ACCESSES", 4)
    with monkeypatch.context() as patch:
        patch.setattr(file_versions, "_hash_file", pytest.fail)
        for name in "abcdefgh":
            Path(name).write_text("1")
            project.read(name)
    assert 0 < len(read_tracking.list_past_accesses([str(Path("reader.py").resolve())])) <= 4


def test_log_file_of_a_script_that_defines_the_plugin_is_not_a_dependency():
    project = Project("""
def read(): pass
if __name__ == "__main__":
    with open("script.log", "a") as file:
        file.write("started")
""")
    Path("script.log").write_text("earlier")
    run_in_host_program(runpy.run_path, str(Path("reader.py").resolve()), None, "__main__")
    assert [project.is_cached(), project.is_cached()] == [False, True]


def test_atomically_replaced_output_is_not_a_dependency():
    project = Project("""
def read():
    Path("status.tmp").write_text(str(Path("status.json").exists()))
    Path("status.tmp").replace("status.json")
""")
    assert [project.is_cached(), project.is_cached()] == [False, True]


def test_call_monitoring_does_not_access_attributes_of_a_callable():
    project = Project("""
class Table(dict):
    __getattr__ = __call__ = dict.__getitem__
def read(): assert Table(key=1)("key") == 1
""")
    assert not project.is_cached()


def test_call_monitoring_warns_without_a_free_tool_id(monkeypatch, caplog):
    monkeypatch.setattr(sys.monitoring, "get_tool", lambda _: "other")
    read_tracking.start_call_monitoring.__wrapped__()
    assert "--no-cache" in caplog.text


def test_file_replaced_during_a_stage_is_not_a_hit():
    Path("value.txt").write_text("1")
    project = Project("def read(): Path('value.txt').read_text()")
    project.is_cached(lambda _: (project.read(), replace_keeping_mtime("value.txt", "2")))
    assert not project.is_cached()


def test_file_that_other_code_generated_is_an_input():
    Path("generator.py").write_text("with open('model.db', 'w') as file: file.write('1')")
    project = Project("def read(): sqlite3.connect('model.db').close()")
    __import__("generator")
    project.is_cached()
    Path("model.db").write_text("2")
    assert not project.is_cached()


def test_file_that_a_stage_reads_and_then_overwrites_is_an_input():
    Path("count").write_text("1")
    project = Project("def read(): Path('count').write_text(Path('count').read_text() + '1')")
    assert [project.is_cached(), project.is_cached()] == [False, False]


def test_outputs_and_temporary_files_are_not_dependencies():
    project = Project("""
def read():
    with open("env.log", "a") as file:
        file.write("step")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "scratch").write_text("1")
        Path(directory, "scratch").read_text()
""")
    Path("env.log").write_text("earlier")
    project.is_cached()
    project.read()
    assert project.is_cached()


@pytest.mark.parametrize("edited", ["robot.xml", "parts/arm.xml", "meshes/hand.stl"])
def test_model_named_in_settings_covers_its_includes_and_meshes(edited):
    for name, text in {
        "robot.xml": '<compiler meshdir="meshes"/><include file="parts/arm.xml"/>',
        "parts/arm.xml": "<mesh file='hand.stl'/>",
        "meshes/hand.stl": "solid",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    project = Project("def read(): pass", kwargs={"xml_file": "robot.xml"})
    assert [project.is_cached(), project.is_cached()] == [False, True]
    Path(edited).write_text(Path(edited).read_text() + " ")
    assert not project.is_cached()


def test_copy_of_a_project_does_not_reuse_the_original():
    for name in ("original", "copy"):
        Path(name).mkdir()
        Path(name, "value.txt").write_text(name)
        project = Project("def read(): (DIRECTORY / 'value.txt').read_text()", name)
        assert not project.is_cached()
        sys.path.remove(str(Path(name).resolve()))


@pytest.mark.parametrize(("value", "resumes"), [("1", True), ("2", False)])
def test_checkpoint_is_discarded_if_an_input_has_changed(value, resumes):
    def interrupt_build(directory):
        project.read()
        (directory / CHECKPOINTS).mkdir()
        (directory / CHECKPOINTS / "0.pt").touch()
        raise KeyboardInterrupt

    Path("value.txt").write_text("1")
    project, observed = Project("def read(): Path('value.txt').read_text()"), []
    with suppress(KeyboardInterrupt):
        project.is_cached(interrupt_build)
    Path("value.txt").write_text(value)
    project.is_cached(lambda directory: observed.append((directory / CHECKPOINTS).exists()))
    assert observed == [resumes]


@pytest.mark.parametrize("name", ["physics", "physics_engine"])
def test_reinstall_under_the_same_version_changes_the_fingerprint(name):
    plugin_sources._find_distributions.cache_clear()
    metadata = Path(f"site-packages/{name}-1.0.dist-info")
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    Path("site-packages/physics.py").touch()
    sys.path.append(str(metadata.parent.absolute()))
    plugin, fingerprints = Project("def read(): import physics").plugin.plugin, []
    for checksum, installer in [("a", "pip"), ("a", "uv"), ("b", "pip")]:
        records = f"physics.py,sha256={checksum},1\n{metadata.name}/INSTALLER,sha256={installer},1"
        (metadata / "RECORD").write_text(records)
        plugin_sources.hash_library.cache_clear()  # As in a new process.
        fingerprints.append(fingerprint.compute_plugin_fingerprint(plugin))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize("is_tracked", [True, False])
def test_source_replaced_after_import_is_never_cached(is_tracked, monkeypatch):
    plugin = Project("def read(): return 1").plugin.plugin
    if not is_tracked:  # It was imported before modalbridge.
        monkeypatch.setattr(fingerprint, "get_imported_version", lambda _: None)
    Path("reader.py").write_text(PLUGIN_SOURCE.format("def read(): return 2"))
    os.utime("reader.py", (0, 0))
    assert len({fingerprint.compute_plugin_fingerprint(plugin) for _ in range(2)}) == 2


def test_large_file_is_identified_without_reading_it(monkeypatch):
    monkeypatch.setattr(file_versions, "MAX_HASHED_BYTES", 0)
    monkeypatch.setattr(file_versions, "_hash_file", pytest.fail)
    Path("large").write_text("1")
    before, change_time = file_versions.get_file_version("large"), Path("large").stat().st_ctime_ns
    while Path("large").stat().st_ctime_ns == change_time:  # Timestamps advance in ticks.
        replace_keeping_mtime("large", "2")
    assert file_versions.get_file_version("large") != before
