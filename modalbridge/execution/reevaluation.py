"""Re-evaluates the saved policies of a finished run, without modifying the run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ..artifacts.results import Result, SeedResult
from ..artifacts.scores import Score, group_rows_by_condition
from ..artifacts.stage_cache import Stored
from ..config.registry import Registry
from ..monitoring.metrics import Callback
from ..monitoring.monitor import Monitor
from ..pipeline import scoring
from ..pipeline.audit import AuditStage, add_audit_records
from ..pipeline.saved_run import SavedRun
from ..pipeline.scoring import Condition
from ..recipes.recipe import Recipe
from ..reporting.final_report import is_report_enabled, write_page
from ..utils.errors import InputError
from ..utils.text import join_names
from .run_directory import RunDirectory, lock_output_directory
from .seed_runner import create_result

_PROTOCOL_KEYS = ("protocol.episodes", "protocol.discount", "protocol.audit_episodes")
_OVERRIDABLE_KEYS = ("world", "tasks", "only_tasks", "fallback", "seeds", *_PROTOCOL_KEYS)


def evaluate_run(
    folder: str | Path,
    *,
    tests: Sequence[Sequence[str]] = (),
    faults: Sequence[Mapping[str, Any]] = (),
    audit: bool = False,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    registry: Registry | None = None,
    progress: bool = True,
    report: bool | None = None,
    callback: Callback | None = None,
) -> Result:
    """Evaluate each seed's saved policy on that seed's evaluation episodes.

    If `tests` and `faults` are both empty, the run's original tests and faults are repeated.

    Args:
        folder: Output directory of a finished run.
        tests: The modality subsets to evaluate on.
        faults: `[[faults]]` tables. Each is evaluated on every subset in `tests`.
        audit: Whether to also run the sensor audit, even if the recipe turns it off.
        overrides: Recipe values by dotted key. Keys that affect training are rejected.
        out: New directory for the results. None writes no files.
        registry: Plugins to load the run with. Defaults to the installed plugins.
        progress: Whether to show progress bars.
        report: As for `run`. Used only with `out`.
        callback: As for `run`. Every event has the stage "evaluate".
    """
    overrides = dict(overrides or {})
    for key in overrides:
        if not any(f"{key}.".startswith(f"{prefix}.") for prefix in _OVERRIDABLE_KEYS):
            raise _make_override_error(key)
    if any(isinstance(test, str) for test in tests):
        raise InputError('Each test must be a list of modalities, as in tests=[["sound"]].')
    if tests or faults:
        test_tables = [{"test": list(test)} for test in tests] or [{}]
        overrides["faults"] = [{**test, **fault} for fault in faults for test in test_tables]
    run = SavedRun.open(folder, overrides, registry)
    for test in tests:
        run.recipe.check_test("test", list(test))
    seeds = run.recipe.seeds if "seeds" in overrides else tuple(run.seeds)
    recipe = replace(run.recipe, seeds=seeds)
    if faults and not tests:
        tests = [table.test or recipe.policy_modalities for table in recipe.faults]
    baselines = {seed: _build_conditions(run, recipe, seed, tests) for seed in seeds}

    result = replace(create_result(recipe, training=False), folder=run.result.folder)
    with ExitStack() as stack:
        record_seed: Callable[[SeedResult], None] = result.replace_seed
        if out is not None:
            conflict = "is not empty. Pass a new directory as --out."
            lock = lock_output_directory(out, recipe.name, lambda _: conflict)
            result.folder = stack.enter_context(lock)
            record_seed = RunDirectory(result, recipe.to_toml(result.folder)).record_seed
        for seed in seeds:
            conditions = baselines[seed] + scoring.build_fault_conditions(recipe, baselines[seed])
            monitor = Monitor(f"seed {seed} ", progress=progress)
            monitor = monitor.with_callback(callback, "evaluate", seed)
            stage = scoring.EvaluationStage.from_recipe(recipe, seed, conditions)
            seed_result, evaluations = SeedResult(seed), stage.run_conditions(monitor)
            rows = scoring.add_result_rows(seed_result, recipe, conditions, evaluations)
            scoring.notify_scores(monitor, recipe, rows)
            evaluated = scoring.group_by_condition(conditions, evaluations)
            if audit and (audit_stage := AuditStage.from_recipe(recipe, seed, evaluated)):
                add_audit_records(seed_result, recipe, audit_stage.run_tasks(monitor))
            record_seed(seed_result)
        if out is not None and is_report_enabled(report):
            write_page(result)
    return result


def _build_conditions(
    run: SavedRun, recipe: Recipe, seed: int, tests: Sequence[Sequence[str]]
) -> list[Condition]:
    policy = Stored(run.load_policy(seed).with_fallback(**recipe.fallback.model_dump()), "")
    if policy.value.controller.action_repeat != recipe.world.config.action_repeat:
        raise _make_override_error("world.action_repeat")
    rows = [row for row in run.result.fault_free_rows if row["method"] == recipe.method]
    tests = tests or [row["test"] for row in rows] or [recipe.policy_modalities]
    unique = {frozenset(test): test for test in tests}.values()
    train = rows[0]["train"] if rows else recipe.protocol.config.train
    return [Condition(recipe.method, policy, train, test) for test in unique]


def _make_override_error(key: str) -> InputError:
    return InputError(
        f"{key} cannot change after training. Override only world.*, fallback.*, "
        f"{join_names(_PROTOCOL_KEYS)}, or rerun the recipe."
    )


def find_scores_below_minimum(result: Result, score: Score, minimum: float) -> list[str]:
    """Return a message per condition in `result` whose mean `score` is below `minimum`.

    The mean is over seeds, and conditions with fallback disabled are ignored. A fault that was
    injected in no episode is untested, so it is also reported.
    """
    failures = []
    for rows in group_rows_by_condition(row for row in result.rows if row.get("fallback", True)):
        first = rows[0]
        if first.get(score.key) is None:
            raise InputError(f"The results have no {score.key} metric. Pass another --score.")
        label, fault = "+".join(first["test"]), first["fault"]
        label += " with {sensor} {kind} at {severity:g}".format(**fault) if fault else ""
        if (mean := fmean(score.collect_values(rows))) < minimum:
            failures.append(f"{label}: {mean:.4g}")
        elif fault and fault["severity"] and all(row.get("detected") is None for row in rows):
            failures.append(f"{label}: all episodes ended before the fault. Lower its onset.")
    return failures
