"""The sensor audit stage: ablations of the main policy, and the best constant action."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from math import sqrt
from operator import attrgetter
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Self

import torch
from pydantic import TypeAdapter

from ..artifacts.audit import CONSTANT_METHOD, AuditRecord, PairedScore
from ..artifacts.results import Episode, SeedResult
from ..config.faults import FallbackConfig
from ..config.models import DEFAULT_AUDIT_EPISODES, WorldConfig
from ..config.registry import ConfiguredPlugin
from ..config.safe_action import resolve_safe_action
from ..config.specs import DiscreteActions
from ..inference.policy import Policy
from ..interfaces.world import World
from ..monitoring.monitor import Monitor
from ..recipes.recipe import Recipe
from ..rollout.ablations import evaluate_subset, evaluate_swaps
from ..rollout.constant_actions import evaluate_constants, find_best_constant
from ..utils.errors import NoUsableSensorError
from ..utils.seeds import evaluation_seeds, get_validation_seeds
from .scoring import Condition, Evaluation, add_result_rows
from .stage_inputs import Stage
from .stage_runner import StageRunner

DONOR_COUNT = 8
# An ablated policy may never end an episode, so audit episodes are truncated at this multiple of
# the longest evaluated episode, but not before MIN_STEP_LIMIT env steps.
STEP_LIMIT_FACTOR, MIN_STEP_LIMIT = 10, 1000

EvaluatedConditions = Sequence[tuple[Condition, Sequence[Evaluation]]]
"""Conditions, each with its evaluation on every task."""


@dataclass(frozen=True)
class TaskAudit:
    """One task's `records`, and its best constant `action` with that action's test `episodes`."""

    action: int | list[float]
    episodes: list[Episode]
    records: list[AuditRecord]


_AUDIT_FILE = "audit.json"
_AUDIT_JSON = TypeAdapter(list[TaskAudit])


def select_audited_conditions(conditions: Sequence[Condition]) -> list[Condition]:
    """Return the headline test in `conditions`, and the largest tests that cover the rest.

    The headline test is the first with a modality outside `train`, or else the first. The others
    are added, largest first, until every tested modality is in one of them.
    """
    transfers = [x for x in conditions if not set(x.test) <= set(x.train)]
    headline, covered = (transfers or conditions)[0], set[str]()
    selected = [headline]
    for condition in sorted([headline, *conditions], key=lambda x: -len(x.test)):
        if not set(condition.test) <= covered:
            covered |= set(condition.test)
            selected += [] if condition is headline else [condition]
    return selected


@dataclass(frozen=True)
class AuditStage(Stage):
    """Audits the main method's `conditions` on the first `episodes` test episodes.

    Attributes:
        evaluations: Per task, each condition's evaluation on those episodes, which is reused.
        test_episodes: The number of episodes that score the constant action, as for any control.
    """

    conditions: list[Condition]
    evaluations: list[list[Evaluation]]
    worlds: Mapping[str, ConfiguredPlugin[WorldConfig]]
    fallback: FallbackConfig
    episodes: int
    test_episodes: int
    discount: float
    max_steps: int

    @classmethod
    def from_recipe(cls, recipe: Recipe, seed: int, evaluated: EvaluatedConditions) -> Self | None:
        """Create the stage for the first method in `evaluated`, or None if it has no policy."""
        policies = [(x, tasks) for x, tasks in evaluated if x.policy and not x.fault]
        if not (main := [pair for pair in policies if pair[0].method == policies[0][0].method]):
            return None
        config = recipe.protocol.config
        count = min(config.audit_episodes or DEFAULT_AUDIT_EPISODES, config.episodes)
        conditions = [replace(x, train=sorted(x.train), test=sorted(x.test)) for x, _ in main]
        evaluations = [
            [replace(evaluation, episodes=evaluation.episodes[:count]) for evaluation in task]
            for task in zip(*(tasks for _, tasks in main), strict=True)
        ]
        longest = max(x.frames for _, tasks in evaluated for task in tasks for x in task.episodes)
        max_steps = max(STEP_LIMIT_FACTOR * longest, MIN_STEP_LIMIT)
        worlds = {name: task.world for name, task in recipe.tasks.items()}
        settings = recipe.fallback, count, config.episodes, config.discount, max_steps
        return cls(seed, conditions, evaluations, worlds, *settings)

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the result of `run_tasks` to `directory`. An interrupted audit restarts."""
        audits = self.run_tasks(monitor.without_checkpoints())
        (directory / _AUDIT_FILE).write_bytes(_AUDIT_JSON.dump_json(audits))

    def run_tasks(self, monitor: Monitor) -> list[TaskAudit]:
        """Return the audit of each task."""
        audits, set_size = [], max(len(condition.test) for condition in self.conditions)
        max_envs = max(self.test_episodes, self.episodes * set_size)
        for (name, plugin), known in zip(self.worlds.items(), self.evaluations, strict=True):
            with closing(plugin.build(min(max_envs, plugin.config.usual_count))) as world:
                audits.append(self._audit_task(name, world, known, monitor))
        return audits

    def _audit_task(
        self, task: str, world: World, evaluations: Sequence[Evaluation], monitor: Monitor
    ) -> TaskAudit:
        limits = self.max_steps, monitor.with_suffix("constant actions")
        action = find_best_constant(world, get_validation_seeds(self.seed), self.episodes, *limits)
        seeds = evaluation_seeds(self.seed, self.test_episodes)
        [constant] = evaluate_constants(world, action[None], seeds, *limits, self.discount)
        records: list[AuditRecord] = []
        for condition in select_audited_conditions(self.conditions):
            known = {
                tuple(other.test): evaluation
                for other, evaluation in zip(self.conditions, evaluations, strict=True)
                if other.policy is condition.policy
            }
            progress = monitor.with_suffix(f"audit of {'+'.join(condition.test)}")
            records += self._iter_records(task, world, condition, known, constant, progress)
        return TaskAudit(action.tolist(), constant, records)

    def _iter_records(
        self,
        task: str,
        world: World,
        condition: Condition,
        known: Mapping[tuple[str, ...], Evaluation],
        constant: Sequence[Episode],
        monitor: Monitor,
    ) -> Iterator[AuditRecord]:
        """Ablate each modality of `condition`. `known` has its policy's evaluations by test set."""
        assert condition.policy
        # Fault detection would mask a swapped modality, and so turn the swap into a removal.
        policy = condition.policy.value.with_fallback(repetition=[], health_model=False)
        test, seeds = list(condition.test), evaluation_seeds(self.seed, self.episodes)
        intact, limits, swapped = known[tuple(test)], (self.max_steps, monitor), {}
        if not intact.has_identical_episodes:
            donor_seeds = get_validation_seeds(self.seed)[: min(DONOR_COUNT, self.episodes)]
            with suppress(NoUsableSensorError):  # A donor's dropouts can coincide with the others'.
                swapped = evaluate_swaps(policy, world, test, seeds, donor_seeds, *limits)
        for name in test:
            others, removed = tuple(other for other in test if other != name), None
            if required := not policy.can_act_on(others):
                removed = _evaluate_safe_action(policy, world, seeds, *limits)
            elif others in known:
                removed = known[others].episodes
            else:
                try:
                    removed = evaluate_subset(policy, world, others, seeds, *limits)
                except NoUsableSensorError:  # The other modalities have dropouts of their own.
                    required = True
            labels = self.seed, task, condition.method, test, name, self.episodes, required
            ablations = removed, swapped.get(name), constant[: self.episodes]
            yield AuditRecord(*labels, *_compare_episodes(intact.episodes, ablations))


def _evaluate_safe_action(
    policy: Policy, world: World, seeds: Sequence[int], max_steps: int, monitor: Monitor
) -> list[Episode] | None:
    if (action := resolve_safe_action(policy.controller.fallback.safe_action, world.spec)) is None:
        return None
    is_discrete = isinstance(world.spec.actions, DiscreteActions)
    actions = torch.tensor([int(action[0]) if is_discrete else action])
    return evaluate_constants(world, actions, seeds, max_steps, monitor)[0]


def _compare_episodes(
    intact: Sequence[Episode], ablations: Sequence[Sequence[Episode] | None]
) -> list[Any]:
    """Return the mean scores of `intact`, followed by the paired scores of each of `ablations`."""
    getters = {"return": attrgetter("total_reward")}
    getters |= {"win_rate": attrgetter("won")} if intact[0].won is not None else {}

    def pair_scores(episodes: Sequence[Episode], key: str) -> PairedScore:
        # `won` is None if an env has its win key only in won episodes, and none was won.
        values = [getters[key](episode) or 0 for episode in episodes]
        drops = [(getters[key](x) or 0) - value for x, value in zip(intact, values, strict=True)]
        error = stdev(drops) / sqrt(len(drops)) if len(drops) > 1 else 0.0
        return PairedScore(fmean(values), fmean(drops), error)

    means = {key: pair_scores(intact, key).mean for key in getters}
    return [means, *(x and {key: pair_scores(x, key) for key in getters} for x in ablations)]


def add_audit_records(result: SeedResult, recipe: Recipe, audits: Sequence[TaskAudit]) -> None:
    """Set the `audit` and `constant_rows` of `result` from `audits`, one per task of `recipe`."""
    evaluations = [Evaluation(audit.episodes) for audit in audits]
    conditions = [Condition(CONSTANT_METHOD)]
    rows = add_result_rows(SeedResult(result.seed), recipe, conditions, evaluations)
    for row, audit in zip(rows, audits, strict=False):  # A suite's aggregate row has no action.
        row["action"] = audit.action
    result.constant_rows = rows
    result.audit = [record for audit in audits for record in audit.records]


def run_audit(recipe: Recipe, runner: StageRunner, evaluated: EvaluatedConditions) -> None:
    """Run the cached audit of `evaluated` and record it, unless `recipe` turns it off."""
    config, result = recipe.protocol.config, runner.result
    if not (config.controls and config.audit_episodes):
        return
    if stage := AuditStage.from_recipe(recipe, result.seed, evaluated):
        content = (runner.run_stage("audit", stage).value / _AUDIT_FILE).read_bytes()
        add_audit_records(result, recipe, _AUDIT_JSON.validate_json(content))
