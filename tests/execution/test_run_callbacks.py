"""Tests of the `callback` argument of `mb.run` and `mb.evaluate_run`."""

from dataclasses import replace
from pathlib import Path

import pytest

import modalbridge as mb
from tests.support.toys import create_registry, hash_weights, make_signpost_recipe

SHORT_TABLES = {"encoder": {"steps": 5}, "agent": {"steps": 200}, "protocol": {"episodes": 6}}


def run_recipe(callback, out="out", cache=None, **tables):
    recipe = make_signpost_recipe(**SHORT_TABLES, **tables)
    return mb.run(recipe, out, cache=cache, progress=False, callback=callback)


def select_metrics(events, suffix):
    items = (item for event in events for item in event.metrics.items())
    return [(name, value) for name, value in items if name.endswith(suffix)]


def test_callback_receives_every_stage_and_cached_stages_replay_their_metrics():
    fresh, replayed, reevaluated = [], [], []
    result = run_recipe(fresh.append, seeds=[3])
    assert {event.stage for event in fresh} == {"data", "encoder", "agent", "evaluate"}
    assert {(event.seed, event.cached) for event in fresh} == {(3, False)}
    names = ["avae+dqn/voice/win_rate", "untrained/voice/win_rate", "random/win_rate"]
    expected = [(name, row["win_rate"]) for name, row in zip(names, result.rows, strict=True)]
    assert select_metrics(fresh, "/win_rate") == expected

    run_recipe(replayed.append, seeds=[3])
    logged = [event for event in fresh if "progress" not in event.metrics]
    assert replayed == [replace(event, cached=True) for event in logged]

    mb.evaluate_run("out", registry=create_registry(), callback=reevaluated.append)
    assert select_metrics(reevaluated, "/win_rate") == expected[:1]


FAULT = {"kind": "dead", "sensor": "sign"}


@pytest.mark.parametrize(
    ("tables", "stage", "name"),
    [
        ({"tasks": {"a": {}, "b": {}}}, "evaluate", "avae+dqn/voice/b/win_rate"),
        (
            {"faults": [FAULT, FAULT | {"onset": 0}]},
            "faults",
            "avae+dqn/sign+voice/sign-dead-1/fallback_off/win_rate",
        ),
    ],
)
def test_score_names_are_unique_across_tasks_and_faults(tables, stage, name):
    events = []
    result = run_recipe(events.append, **tables)
    scores = select_metrics(events, "/win_rate")
    assert len(dict(scores)) == len(scores) == len(result.rows)
    assert [event.stage for event in events if name in event.metrics] == [stage]


@pytest.mark.parametrize("stage", ["data", "encoder", "agent", "evaluate"])
def test_rerun_after_a_stop_matches_an_uninterrupted_run(stage):
    with pytest.raises(mb.RunStopped, match=stage):
        run_recipe(lambda event: event.stage != stage or event.metrics.get("progress", 0) < 0.5)
    result, expected = run_recipe(None), run_recipe(None, "expected", cache="other")
    assert next(record.name for record in result.stages if not record.cached) == stage
    assert result.rows == expected.rows
    policies = (mb.Policy.load(f"{name}/seed-0/policy") for name in ("out", "expected"))
    assert len({hash_weights(policy.controller) for policy in policies}) == 1


def test_callback_exception_propagates_unchanged():
    error = ValueError("pruned")

    def raise_in_agent_stage(event):
        if event.stage == "agent":
            raise error

    with pytest.raises(ValueError, match="pruned") as raised:
        run_recipe(raise_in_agent_stage)
    assert raised.value is error


@pytest.mark.parametrize("options", [{"jobs": 2}, {"executor": "slurm"}])
def test_callback_with_other_processes_is_rejected_before_any_work(options):
    with pytest.raises(mb.InputError, match=r"other processes.*jobs=1"):
        mb.run("quick", "out", callback=print, **options)
    assert not list(Path().iterdir())
