"""Evaluates conditions and converts their episodes to result rows."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import hypot
from pathlib import Path
from statistics import fmean
from typing import Any, Self, cast

from pydantic import TypeAdapter

from ..artifacts.results import Detection, Episode, SeedResult, summarize_episodes
from ..artifacts.scores import SCORES, ResultRow, fill_missing_win_rates
from ..artifacts.stage_cache import Stored
from ..config.faults import FallbackConfig, Fault
from ..config.models import WorldConfig
from ..config.registry import ConfiguredPlugin
from ..inference.policy import Policy
from ..interfaces.world import World
from ..monitoring.monitor import Monitor
from ..recipes.recipe import Recipe
from ..recipes.tasks import ALL_TASKS, aggregate_task_scores
from ..rollout.evaluation import evaluate, evaluate_random
from ..rollout.fault_evaluation import evaluate_faults
from ..rollout.seed_dependence import has_identical_episodes
from ..teachers.base import Teacher
from ..teachers.evaluation import evaluate_teacher
from ..utils.seeds import evaluation_seeds
from .caveats import describe_distillation, describe_identical_episodes, describe_shared_sensor
from .stage_inputs import Stage


@dataclass(frozen=True)
class Condition:
    """One evaluation setting, which produces one result row per task.

    Attributes:
        method: Label of the row.
        policy: The policy to evaluate. None selects random actions.
        train: The modalities that the policy was trained on.
        test: The modalities that it observes during evaluation.
        fault: A sensor fault to inject.
        fallback: Whether the policy masks observations that it detects as faulty.
        teacher: A teacher to evaluate on its own sensors, if `policy` is None.
    """

    method: str
    policy: Stored[Policy] | None = None
    train: Sequence[str] = ()
    test: Sequence[str] = ()
    fault: Fault | None = None
    fallback: bool = True
    teacher: Stored[Teacher] | None = None


@dataclass(frozen=True)
class Evaluation:
    """The episodes of one condition on one task, with detection metrics if it has a fault."""

    episodes: list[Episode]
    detection: Detection | None = None
    has_identical_episodes: bool = False


def build_fault_conditions(recipe: Recipe, baselines: Sequence[Condition]) -> list[Condition]:
    """Build the fault conditions of `recipe` for the first policy in `baselines`.

    Any fault-free condition that is needed for comparison and is not in `baselines` is included.
    """
    if (base := next((condition for condition in baselines if condition.policy), None)) is None:
        return []
    seen = {frozenset(other.test) for other in baselines if other.policy is base.policy}
    conditions = []
    for table in recipe.faults:
        test = table.test or recipe.policy_modalities
        for fault in recipe.expand_faults(table):
            for names in (test, recipe.list_unaffected_modalities(test, fault)):
                if names and frozenset(names) not in seen:
                    seen.add(frozenset(names))
                    conditions.append(replace(base, test=names))
            for fallback in [True, False] if table.fallback_off else [True]:
                condition = replace(base, test=test, fault=fault, fallback=fallback)
                if condition not in conditions:
                    conditions.append(condition)
    return conditions


_EVALUATIONS_FILE = "episodes.json"
_EVALUATIONS_JSON = TypeAdapter(list[Evaluation])


@dataclass(frozen=True)
class EvaluationStage(Stage):
    """Evaluates `conditions`, whose policies use `fallback`, on the seed's held-out episodes."""

    conditions: list[Condition]
    worlds: list[ConfiguredPlugin[WorldConfig]]
    fallback: FallbackConfig
    episodes: int
    discount: float

    @classmethod
    def from_recipe(cls, recipe: Recipe, seed: int, conditions: Sequence[Condition]) -> Self:
        """Create the stage that evaluates `conditions` on every task of `recipe` for `seed`."""
        worlds, config = [task.world for task in recipe.tasks.values()], recipe.protocol.config
        # The key needs JSON values, and a protocol may pass any collection of names.
        conditions = [replace(x, train=(), test=sorted(x.test)) for x in conditions]
        return cls(seed, conditions, worlds, recipe.fallback, config.episodes, config.discount)

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the result of `run_conditions` to `directory`."""
        content = _EVALUATIONS_JSON.dump_json(self.run_conditions(monitor))
        (directory / _EVALUATIONS_FILE).write_bytes(content)

    def run_conditions(self, monitor: Monitor) -> list[Evaluation]:
        """Return one result per task and condition, ordered by task and then by condition."""
        batches, results = _batch_conditions(self.conditions), []
        max_envs = self.episodes * max(map(len, batches), default=1)
        for plugin in self.worlds:
            by_index: dict[int, Evaluation] = {}
            with closing(plugin.build(min(max_envs, plugin.config.usual_count))) as world:
                for indices in batches:
                    batch = [self.conditions[index] for index in indices]
                    by_index |= zip(indices, self._run_batch(world, batch, monitor), strict=True)
            results += [by_index[index] for index in range(len(self.conditions))]
        return results

    def _run_batch(
        self, world: World, batch: list[Condition], monitor: Monitor
    ) -> list[Evaluation]:
        seeds, discount = evaluation_seeds(self.seed, self.episodes), self.discount
        first, faults = batch[0], [condition.fault for condition in batch if condition.fault]
        suffix = f", {faults[0].sensor} faults" if faults else ""
        suffix += "" if first.fallback else ", fallback off"
        progress = monitor.with_suffix(f"{first.method} {'+'.join(first.test)}".strip() + suffix)
        if first.teacher:
            return [
                Evaluation(evaluate_teacher(first.teacher.value, world, seeds, discount, progress))
            ]
        if first.policy is None:
            return [Evaluation(evaluate_random(world, seeds, discount=discount, monitor=progress))]
        args = first.policy.value, world, first.test, seeds
        if not faults:
            episodes = evaluate(*args, discount=discount, monitor=progress)
            # A control that stands still can see one episode in a world that has many.
            is_control = first.method != self.conditions[0].method
            return [Evaluation(episodes, None, not is_control and has_identical_episodes(*args))]
        tests = evaluate_faults(*args, faults, first.fallback, discount, progress)
        return [Evaluation(test.episodes, test.detection) for test in tests]


def read_evaluations(directory: Path) -> list[Evaluation]:
    """Read the evaluations that an `EvaluationStage` wrote to `directory`."""
    return _EVALUATIONS_JSON.validate_json((directory / _EVALUATIONS_FILE).read_bytes())


def group_by_condition(
    conditions: Sequence[Condition], evaluations: Sequence[Evaluation]
) -> list[tuple[Condition, Sequence[Evaluation]]]:
    """Pair each of `conditions` with its `evaluations` from `run_conditions`, one per task."""
    return [(x, evaluations[index :: len(conditions)]) for index, x in enumerate(conditions)]


def _batch_conditions(conditions: Sequence[Condition]) -> list[list[int]]:
    """Group the indices of `conditions` that differ only in the fault applied to one sensor."""
    batches: dict[object, list[int]] = {}
    for index, condition in enumerate(conditions):
        policy, test, fault = condition.policy, tuple(condition.test), condition.fault
        key = (id(policy), test, fault.sensor, condition.fallback) if fault else index
        batches.setdefault(key, []).append(index)
    return list(batches.values())


def add_result_rows(
    result: SeedResult,
    recipe: Recipe,
    conditions: Sequence[Condition],
    evaluations: list[Evaluation],
) -> list[ResultRow]:
    """Append the rows and episodes of `evaluations`, from `run_conditions`, to `result`.

    Returns the new rows. A recipe with several tasks also gets one aggregate row per condition.
    """
    rows, cases = [], product(recipe.tasks.items(), conditions)
    plugin, config = recipe.protocol.plugin, recipe.protocol.config
    run_labels = {"seed": result.seed, "protocol": plugin.name, "discount": config.discount}
    for ((name, task), condition), evaluation in zip(cases, evaluations, strict=True):
        labels: dict[str, Any] = {"world": name, "method": condition.method}
        labels |= {"train": list(condition.train), "test": list(condition.test)}
        labels["fault"] = condition.fault and condition.fault.model_dump()
        if condition.fault:
            labels["fallback"] = condition.fallback
        result.episodes += [labels | asdict(episode) for episode in evaluation.episodes]
        row = summarize_episodes(evaluation.episodes, **run_labels, **labels)
        if condition.fault and evaluation.detection:
            row |= asdict(evaluation.detection)
            row["survivors"] = recipe.list_unaffected_modalities(condition.test, condition.fault)
        if task.reference:
            row["normalised"] = task.reference.normalize_score(row["return"])
            if "return_se" in row:
                span = task.reference.best - task.reference.random
                row["normalised_se"] = row["return_se"] / span
        caveats = {
            "identical_episodes": evaluation.has_identical_episodes
            and describe_identical_episodes(name),
            "shared_sensor": describe_shared_sensor(recipe, condition.train, condition.test),
            "not_zero_shot": condition.method == recipe.method and describe_distillation(recipe),
            "missing_wins": row["win_rate"] is None and task.world.config.explain_missing_wins(),
        }
        rows.append(_replace_caveats(row, caveats))
    fill_missing_win_rates(rows)
    if len(recipe.tasks) > 1:
        stride = len(conditions)
        rows += [_aggregate_task_rows(rows[index::stride]) for index in range(stride)]
    result.rows += (typed_rows := cast(list[ResultRow], rows))
    return typed_rows


def notify_scores(
    monitor: Monitor, recipe: Recipe, rows: Sequence[Mapping[str, Any]], cached: bool = False
) -> None:
    """Send each of `rows` to the callbacks of `monitor`, as metrics METHOD/TEST/SCORE.

    Before SCORE come the task if `recipe` has several, any fault, and `fallback_off`.
    """
    for row in rows:
        parts = [row["method"], "+".join(row["test"]), row["world"] * (len(recipe.tasks) > 1)]
        if fault := row["fault"]:
            parts += [_format_fault(fault), "" if row["fallback"] else "fallback_off"]
        prefix = "/".join(filter(None, parts))
        keys = [*SCORES, *Detection.__annotations__]
        metrics = {f"{prefix}/{key}": row[key] for key in keys if row.get(key) is not None}
        monitor.notify_callbacks(row["episodes"], metrics, cached)


def _aggregate_task_rows(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Average the per-task `rows` of one condition, weighting tasks equally."""
    means = {
        key: None if None in (values := [row[key] for row in rows]) else fmean(values)
        for key in SCORES
        if key in rows[0]
    }
    for key in (score.error_key for score in SCORES.values()):
        if key in rows[0]:
            means[key] = hypot(*(row[key] for row in rows)) / len(rows)
    if "normalised" in means:
        means |= aggregate_task_scores([row["normalised"] for row in rows])
    caveats = {x: rows[0].get("caveats", {}).get(x) for x in ("shared_sensor", "not_zero_shot")}
    return _replace_caveats(rows[0] | means | {"world": ALL_TASKS}, caveats)


def _replace_caveats(row: Mapping[str, Any], texts: Mapping[str, object]) -> dict[str, Any]:
    """Return `row` with the non-empty `texts` as its `caveats`, or without that key if none is."""
    caveats = {kind: text for kind, text in texts.items() if text}
    others = {key: value for key, value in row.items() if key != "caveats"}
    return others | ({"caveats": caveats} if caveats else {})


def _format_fault(values: Mapping[str, Any]) -> str:
    """Format a fault as SENSOR-KIND-SEVERITY, followed by its other non-default settings."""
    prefix_keys = {"sensor", "kind", "severity"}
    settings = Fault(**values).model_dump(exclude=prefix_keys, exclude_defaults=True)
    suffixes = [f"-{key}={value}".replace(" ", "") for key, value in settings.items()]
    return "{sensor}-{kind}-{severity:g}".format(**values) + "".join(suffixes)
