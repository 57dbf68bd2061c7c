"""Tests of a run's output directory and of stage caching."""

import json
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import modalbridge as mb
from modalbridge.artifacts.results import summarize_episodes
from modalbridge.reporting.score_table import build_score_table
from tests.support.toys import (
    SignpostConfig,
    SignpostWorld,
    create_registry,
    hash_weights,
    make_signpost_recipe,
)

SHORT_TABLES = {"encoder": {"steps": 5}, "agent": {"steps": 200}, "protocol": {"episodes": 6}}


def make_recipe(**tables):
    merged = {
        name: SHORT_TABLES.get(name, {}) | table
        for name, table in tables.items()
        if name != "seeds"
    }
    return make_signpost_recipe(**(SHORT_TABLES | tables | merged))


def run_recipe(out=None, overwrite=False, cache=None, **tables):
    return mb.run(make_recipe(**tables), out, overwrite=overwrite, cache=cache, progress=False)


def list_rebuilt_stages(result):
    return [stage.name for stage in result.stages if not stage.cached]


def test_output_directory_contains_recipe_results_and_policies():
    result = run_recipe("out", seeds=[3, 4])
    results = json.loads(Path("out/results.json").read_text())
    assert results["format"] == 1
    assert results["rows"] == result.rows
    labels = {"seed": 3, "world": "signpost", "method": "avae+dqn", "protocol": "zero_shot"}
    labels |= {"train": ["sign"], "test": ["voice"], "fault": None, "episodes": 6}
    labels |= {"discount": 0.99}
    scores = {"return", "discounted_return", "reward_per_step"}
    scores |= {"win_rate", *(f"{key}_se" for key in scores)}
    assert {key: value for key, value in result.rows[0].items() if key not in scores} == labels
    assert scores < result.rows[0].keys()
    assert [row["method"] for row in result.rows] == ["avae+dqn", "untrained", "random"] * 2
    assert [(stage["seed"], stage["name"]) for stage in results["stages"]] == [
        (seed, name) for seed in (3, 4) for name in ("data", "encoder", "agent", "evaluate")
    ]
    assert mb.Recipe.load("out/recipe.toml", registry=create_registry()) == make_recipe(
        seeds=[3, 4]
    )
    first, second = (mb.Policy.load(f"out/seed-{seed}/policy").controller for seed in (3, 4))
    assert hash_weights(first) != hash_weights(second)


def test_cached_stages_rewrite_jsonl_and_tensorboard_metrics():
    run_recipe("fresh")
    run_recipe("reused")
    text = Path("fresh/seed-0/metrics.jsonl").read_text()
    assert Path("reused/seed-0/metrics.jsonl").read_text() == text
    records = [json.loads(line) for line in text.splitlines()]
    assert {record["stage"] for record in records} == {"encoder", "agent"}
    [point] = EventAccumulator("reused/seed-0/tensorboard").Reload().Scalars("encoder/loss")
    assert (point.step, point.value) == (5, pytest.approx(records[0]["loss"]))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"protocol": {"episodes": 7}}, ["evaluate"]),
        ({"protocol": {"train": ["voice"]}}, ["agent", "evaluate"]),
        ({"agent": {"n_step": 2}}, ["agent", "evaluate"]),
        ({"world": {"action_repeat": 2}}, ["agent", "evaluate"]),
        ({"encoder": {"alpha": 1}}, ["encoder", "agent", "evaluate"]),
        ({"modalities": {"sign": {"type": "vector"}}}, ["encoder", "agent", "evaluate"]),
        ({"data": {"hold": 0}}, ["data", "encoder", "agent", "evaluate"]),
        ({"seeds": [1]}, ["data", "encoder", "agent", "evaluate"]),
    ],
)
def test_recipe_change_reruns_only_downstream_stages_and_matches_uncached_run(change, expected):
    run_recipe()
    cached, uncached = run_recipe(**change), run_recipe("uncached", cache="empty", **change)
    assert list_rebuilt_stages(cached) == expected
    assert cached.rows == uncached.rows
    policies = [
        mb.Policy.load(next(result.folder.glob("*/policy"))) for result in (cached, uncached)
    ]
    assert hash_weights(policies[0].controller) == hash_weights(policies[1].controller)


def test_default_output_directory_gets_suffix_for_different_recipe():
    directories = [run_recipe().folder, run_recipe(agent={"n_step": 2}).folder, run_recipe().folder]
    assert directories == [Path("runs/recipe"), Path("runs/recipe-2"), Path("runs/recipe")]


def test_replacing_a_run_requires_overwrite_and_preserves_user_files():
    run_recipe("out", seeds=[1, 2])
    Path("out/seed-1/notes.txt").write_text("user notes")
    before = Path("out/results.json").read_text()
    with pytest.raises(mb.InputError, match="--overwrite"):
        run_recipe("out")
    assert Path("out/results.json").read_text() == before
    run_recipe("out", overwrite=True)
    assert [path.parent.name for path in Path("out").glob("*/policy")] == ["seed-0"]
    assert Path("out/seed-1/notes.txt").read_text() == "user notes"


@pytest.mark.parametrize("name", ["recipe.toml", "results.json"])
def test_directory_with_unrelated_files_is_not_overwritten(name):
    Path("out").mkdir()
    Path("out", name).write_text("[]")
    with pytest.raises(mb.InputError, match="not a run"):
        run_recipe("out", overwrite=True)
    assert [path.read_text() for path in Path("out").iterdir()] == ["[]"]


def test_locked_output_directory_is_rejected():
    Path("out").mkdir()
    with FileLock("out/.lock"), pytest.raises(mb.InputError, match="locked by another run"):
        run_recipe("out")


def test_score_table_shows_mean_and_standard_deviation_over_seeds():
    labels = {"method": "[bold]m", "train": ["a"], "test": ["a", "b"], "win_rate": None}
    scores = {"protocol": "p", "fault": None, "discounted_return": 0, "reward_per_step": 0}
    labels |= {"world": "w", "episodes": 1}
    rows = [{**labels, **scores, "seed": value, "return": value} for value in (1, 2, 3)]
    [cells] = build_score_table(rows).rows
    assert cells == ["p", "[bold]m", "a", "a+b", "2.00 ± 1.00", "0.00 ± 0.00", "0.000 ± 0.000"]


def test_scores_are_unweighted_means_over_episodes():
    episodes = [mb.Episode(0, 2, 10.0, 9.0, True), mb.Episode(1, 10, -1.0, -0.5, False)]
    scores = {"return": 4.5, "discounted_return": 4.25, "reward_per_step": 2.45, "win_rate": 0.5}
    # The standard error of two values is half their difference.
    scores |= {"return_se": 5.5, "discounted_return_se": 4.75, "reward_per_step_se": 2.55}
    assert summarize_episodes(episodes) == pytest.approx({"episodes": 2, **scores})


def interrupt_seed(monkeypatch, seed):
    evaluate = mb.Trial.evaluate

    def evaluate_or_interrupt(trial, *arguments):
        if trial.seed == seed:
            raise KeyboardInterrupt
        evaluate(trial, *arguments)

    monkeypatch.setattr(mb.Trial, "evaluate", evaluate_or_interrupt)
    return pytest.raises(KeyboardInterrupt)


def test_interrupted_rerun_preserves_rows_and_recipe_comments(monkeypatch):
    rows = run_recipe("out", seeds=[0, 1, 2]).rows
    Path("out/recipe.toml").write_text(
        edited_toml := "# comment\n" + Path("out/recipe.toml").read_text()
    )
    with interrupt_seed(monkeypatch, 1):
        run_recipe("out", seeds=[0, 1, 2])
    assert mb.Result.load("out").rows == rows
    assert Path("out/recipe.toml").read_text() == edited_toml


def test_overwrite_interrupted_in_first_seed_preserves_previous_run(monkeypatch):
    run_recipe("out")
    files = [Path("out", name) for name in ("results.json", "recipe.toml")]
    files += [Path("out/seed-0", name) for name in ("policy/policy.safetensors", "metrics.jsonl")]
    before = [file.read_bytes() for file in files]
    with interrupt_seed(monkeypatch, 0):
        run_recipe("out", overwrite=True, agent={"n_step": 2})
    assert [file.read_bytes() for file in files] == before


def test_overwrite_interrupted_in_second_seed_removes_stale_metrics(monkeypatch):
    run_recipe("out", seeds=[0, 1])
    with interrupt_seed(monkeypatch, 1):
        run_recipe("out", overwrite=True, seeds=[0, 1], encoder={"steps": 6})
    [metrics] = Path("out").glob("*/metrics.jsonl")
    assert json.loads(metrics.read_text().splitlines()[0])["step"] == 6


def test_core_fingerprint_change_invalidates_all_stages(monkeypatch):
    run_recipe()
    monkeypatch.setattr(
        "modalbridge.pipeline.stage_inputs.compute_core_fingerprint", lambda: "edited"
    )
    assert list_rebuilt_stages(run_recipe()) == ["data", "encoder", "agent", "evaluate"]


class MirroredActionWorld(SignpostWorld):
    def step(self, rows, actions):
        return super().step(rows, 2 - actions)


class RotatedActionWorld(SignpostWorld):
    def step(self, rows, actions):
        return super().step(rows, (actions + 1) % 3)


def test_different_plugin_class_with_same_name_invalidates_cache():
    results = []
    for world in (MirroredActionWorld, RotatedActionWorld):
        registry = mb.Registry.installed()
        registry.add("world", "signpost", SignpostConfig, world)
        results.append(mb.run(make_signpost_recipe(registry, **SHORT_TABLES), progress=False))
    assert list_rebuilt_stages(results[1]) == ["data", "encoder", "agent", "evaluate"]
    assert results[0].folder != results[1].folder


def test_warning_is_printed_when_progress_is_disabled(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monitor = mb.Monitor(progress=False)
    with monitor.show_progress("work", 1):
        monitor.warn("Example text.")
    assert capsys.readouterr().err == "Warning: Example text.\n"


def test_host_program_can_filter_warnings_through_the_modalbridge_logger(caplog, capsys):
    run_recipe("out")
    run_recipe("out", overwrite=True, protocol={"episodes": 7})
    assert "Overwriting the previous run in out" in caplog.messages
    capsys.readouterr()
    with caplog.at_level("ERROR", logger="modalbridge"):
        run_recipe("out", overwrite=True)
    assert capsys.readouterr().err == ""


def test_finished_run_with_other_code_requires_overwrite(monkeypatch):
    run_recipe("out")
    monkeypatch.setattr("modalbridge.execution.seed_runner.hash_plugin_code", lambda _: "edited")
    with pytest.raises(mb.InputError, match=r"different code.*--overwrite"):
        run_recipe("out")


def test_rerun_that_trains_other_weights_keeps_the_saved_policy(monkeypatch):
    run_recipe("out")
    before = Path("out/seed-0/policy/policy.safetensors").read_bytes()
    monkeypatch.setattr(SignpostWorld, "CODES", {k: 2 * v for k, v in SignpostWorld.CODES.items()})
    with pytest.raises(mb.ModalbridgeError, match=r"weights differ.*--overwrite"):
        run_recipe("out", cache="empty")
    assert Path("out/seed-0/policy/policy.safetensors").read_bytes() == before
    assert list_rebuilt_stages(run_recipe("out", overwrite=True, cache="empty")) == []
    assert Path("out/seed-0/policy/policy.safetensors").read_bytes() != before


def test_rerun_that_trains_other_weights_uses_the_next_default_directory(monkeypatch):
    first = run_recipe().folder
    before = (first / "seed-0/policy/policy.safetensors").read_bytes()
    monkeypatch.setattr(SignpostWorld, "CODES", {k: 2 * v for k, v in SignpostWorld.CODES.items()})
    second = mb.run(make_recipe(), no_cache=True, progress=False).folder
    assert second.name == f"{first.name}-2"
    assert run_recipe().folder == second
    assert (first / "seed-0/policy/policy.safetensors").read_bytes() == before
    assert (second / "seed-0/policy/policy.safetensors").read_bytes() != before


def test_policy_warns_when_its_plugin_source_has_changed(caplog):
    source = "from modalbridge_agents.dqn.agent import DQN\nclass Agent(DQN):\n    pass\n"
    Path("my_agent.py").write_text(source)
    run_recipe("out", agent={"type": "my_agent.py:Agent"})
    warnings = []
    for directory, text in {"same": source, "edited": source + "# edited"}.items():
        Path(directory).mkdir()
        Path(directory, "my_agent.py").write_text(text)
        del sys.modules["my_agent"]
        sys.path.insert(0, str(Path(directory).resolve()))
        registry = mb.Registry.installed()
        registry.add_file(Path(directory, "my_agent.py"))
        caplog.clear()
        mb.Policy.load("out/seed-0/policy", registry=registry)
        warnings.append(caplog.text)
    assert not warnings[0]
    assert 'source of the agent "my_agent.py:Agent" has changed' in warnings[1]
