import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import modalbridge as mb
from modalbridge.artifacts.study_results import StudyResult
from modalbridge.cli import app
from modalbridge.recipes.files import list_bundled_recipes
from tests.support.toys import (
    MINIMAL,
    ROOT,
    STUDIES,
    SignpostConfig,
    SignpostWorld,
    format_flags,
    make_signpost_recipe,
)

STUDY = """
seeds = [0, 1]
[variations.one]
recipe = "base.toml"
[variations.two]
recipe = "base.toml"
protocol.train = ["voice"]
"""


class FailingWorld(SignpostWorld):
    """Seed 1 raises an error, and seed 2 kills its process."""

    def reset(self, rows, seeds):
        if seeds[0] in mb.evaluation_seeds(1, 1):
            raise RuntimeError("simulated failure")
        if seeds[0] in mb.evaluation_seeds(2, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        super().reset(rows, seeds)


def load_study(text=STUDY, world=SignpostWorld, overrides=None):
    registry = mb.Registry.installed()
    registry.add("world", "signpost", SignpostConfig, world)
    short_tables = {"encoder": {"steps": 5}, "agent": {"steps": 200}, "protocol": {"episodes": 6}}
    Path("base.toml").write_text(make_signpost_recipe(registry, **short_tables).to_toml())
    Path("study.toml").write_text(text)
    return mb.Study.load("study.toml", overrides, registry=registry)


def test_study_shares_stages_and_episodes_and_matches_single_runs():
    study = load_study()
    result = mb.run_study(study, jobs=2, progress=False, report=True)
    pages = [Path("runs/study", name, "report.html").read_text() for name in ("", "one", "two")]
    assert [page.count('class="card scatter"') for page in pages] == [2, 1, 1]
    stages = [stage for run in result.runs.values() for stage in run.stages]
    built = [stage.name for stage in stages if not stage.cached]
    assert [built.count(name) for name in ("data", "encoder", "agent")] == [2, 2, 4]

    episode_seeds = set()
    for name in ("one", "two"):
        lines = Path("runs/study", name, "seed-1/episodes.jsonl").read_text().splitlines()
        episodes = [
            episode for episode in map(json.loads, lines) if episode["method"] == "avae+dqn"
        ]
        episode_seeds.add(tuple(episode["seed"] for episode in episodes))
        row = next(row for row in result.runs[name].rows if row["seed"] == 1)
        assert np.mean([episode["won"] for episode in episodes]) == row["win_rate"]
    assert episode_seeds == {tuple(mb.evaluation_seeds(1, 6))}

    single = mb.run(study.variations["two"], "single", cache="empty", progress=False)
    assert single.rows == result.runs["two"].rows

    with pytest.raises(mb.InputError, match="--overwrite"):
        mb.run_study(load_study(overrides={"agent.n_step": 2}), "runs/study")
    with pytest.raises(mb.InputError, match="other variations"):
        mb.run_study(load_study(STUDY.replace("two", "three")), "runs/study")


def test_overwriting_a_study_removes_stale_reports(monkeypatch):
    study = load_study()
    mb.run(study.variations["one"], "single", progress=False)
    monkeypatch.setattr("modalbridge.execution.executors.WorkerPool", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mb.run_study(study, "out")
    mb.write_report("single", "out")
    with pytest.raises(ZeroDivisionError):
        mb.run_study(load_study(overrides={"agent.n_step": 2}), "out", overwrite=True)
    assert list(Path("out").glob("report*")) == []


def test_failed_seeds_are_reported_and_other_seeds_finish():
    study = load_study('seeds = [1, 2, 3]\n[variations.one]\nrecipe = "base.toml"', FailingWorld)
    result = mb.run_study(study, "out", jobs=2, progress=False)
    assert {row["seed"] for row in mb.Result.load("out/one").rows} == {3}
    assert result.failures()[0] == "one, seed 1: RuntimeError: simulated failure"
    assert result.failures()[1].startswith("one, seed 2: worker process terminated")
    mb.write_report(["out"])
    assert "1 (2 failed)" in Path("out/report.md").read_text()

    all_fail = load_study('seeds = [1]\n[variations.one]\nrecipe = "base.toml"', FailingWorld)
    mb.run_study(all_fail, "out", overwrite=True, progress=False, report=True)
    assert not Path("out/report.html").exists()
    with pytest.raises(mb.InputError, match="No seed has finished"):
        mb.write_report("out")


SCRIPT = """
import modalbridge as mb
from tests.support.toys import SignpostConfig, SignpostWorld

class SelfEditingWorld(SignpostWorld):
    def close(self):
        with open(__file__, "a") as file:
            file.write("# edited")

if __name__ == "__main__":
    registry = mb.Registry.installed()
    registry.add("world", "signpost", SignpostConfig, SelfEditingWorld)
    print(*mb.run_study(mb.Study.load("study.toml", registry=registry), jobs=1).failures())
"""


def test_main_module_plugin_runs_until_its_source_changes(monkeypatch):
    load_study('seeds = [0, 1]\n[variations.one]\nrecipe = "base.toml"')
    Path("script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    output = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert output.startswith("one, seed 1: source code changed")


def test_published_score_without_matching_row_is_reported():
    published = '[[published]]\nvariation = "one"\ntest = ["sign"]\nscore = "return"\nmean = 1'
    study = load_study(STUDY + published)
    run = mb.run(study.variations["one"], progress=False)
    tables = mb.write_report(StudyResult(Path(), {"one": run}, study.published))[1]
    assert "No row matches the published figure" in tables[-1].rows[0][0]


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("encoder.latnet_dim = 3", r"variations\.two: .*encoder\.latnet_dim: .*'latent_dim'"),
        ("protocol.episodes = 7", r"two\.protocol\.episodes: 7 here, but 6 in one"),
        ("seeds = [5]", "Set them at the top"),
        ("[variations.three]", r"three\.recipe: must name"),
        ('[variations.three]\nrecipe = "gone.toml"', "neither a file"),
        ('[variations."../up"]', "invalid name"),
        ("[variations.One]", "letter case"),
        ('[[published]]\nvariation = "on"\ntest = []\nscore = "return"\nmean = 1', "mean 'one'"),
    ],
)
def test_invalid_variation_rejects_entire_study(addition, message):
    with pytest.raises(mb.RecipeError, match=rf"study\.toml: .*{message}"):
        load_study(STUDY + addition)


@pytest.mark.parametrize("overrides", [None, {"seeds": list(range(11))}])
def test_seed_limit_is_checked_before_variations_are_loaded(overrides):
    variations = "".join(f'v{n}.recipe = "gone.toml"\n' for n in range(1000))
    seeds = [0] if overrides else list(range(11))
    Path("study.toml").write_text(f"seeds = {seeds}\n[variations]\n{variations}")
    with pytest.raises(mb.RecipeError, match="11,000 seeds to run, and the limit is 10,000"):
        mb.Study.load("study.toml", overrides)


def test_device_string_format_is_validated():
    assert mb.Recipe.load("quick").device == "auto"
    assert 'device = "cuda:1"' in mb.Recipe.load("quick", {"device": "cuda:1"}).to_toml()
    for device in ("gpu", "cuda:", "cuda:-1", "cuda:01", "cpu\n"):
        with pytest.raises(mb.RecipeError, match=r'device: .*use "auto"'):
            mb.Recipe.load("quick", {"device": device})


def test_oversized_variation_fails_before_any_run_starts():
    oversized = (
        "agent = { steps = 1_000_000_000, replay_size = 1_000_000_000 }\nencoder.latent_dim = 4096"
    )
    with pytest.raises(mb.RecipeError, match=r"two: agent\.replay_size"):
        mb.run_study(load_study(STUDY + oversized))
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", STUDIES)
def test_bundled_study_is_valid(name):
    assert len(mb.Study.load(name).variations) > 1


def test_extended_study_inherits_published_scores_and_resolves_recipe_paths():
    study = mb.Study.load("paper/table1_tenth")
    assert study.published == mb.Study.load("studies/table1").published
    encoder = study.variations["avae"].encoder.config
    assert (encoder.steps, encoder.beta) == (7813, 1)


def test_cli_study_run_prints_published_scores():
    study = str(list_bundled_recipes()["studies/table1"])
    flags = format_flags(MINIMAL | {"world.action_repeat": 10})
    process = CliRunner().invoke(app, ["run", study, *flags, "--seeds=0", "--jobs=2"])
    assert process.exit_code == 0, process.output
    for published in ("-2.000 ± 0.970", "-1.410 ± 0.910", "-6.300 ± 0.290"):
        assert published in process.stdout
    assert Path("runs/table1/report.tex").exists()
