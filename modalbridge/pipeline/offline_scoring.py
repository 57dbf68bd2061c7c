"""The stages that score policies on the held-out episodes of a logged dataset."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from ..artifacts.offline_scores import OfflineScore
from ..artifacts.stage_cache import Stored
from ..config.faults import FallbackConfig
from ..config.specs import WorldSpec
from ..data.logs.dataset import LogDataset
from ..data.pairs import Indices
from ..monitoring.monitor import SILENT, Monitor
from ..recipes.builders import open_logs
from ..recipes.recipe import Recipe
from ..rollout.evaluation import evaluate
from ..rollout.fault_evaluation import evaluate_faults
from ..training.logged_actions import LogIndex
from ..training.offline_evaluation import (
    ReplayWorld,
    convert_logged_observations,
    measure_errors,
    predict_actions,
)
from .logged_data import HeldOutData, LoggedData
from .scoring import Condition, build_fault_conditions
from .stage_inputs import Stage
from .stage_runner import StageRunner

# Fault tests replay raw observations, so they use only the first held-out frames that fit in this.
MAX_REPLAY_BYTES = 500 * 10**6
MAX_REPLAY_ENVS = 128
_SCORES_FILE, _SCORES_JSON = "scores.json", TypeAdapter(list[OfflineScore])


@dataclass(frozen=True)
class _OfflineStage(Stage):
    """Scores `conditions` on the held-out frames that have all of `modalities`."""

    data: Stored[HeldOutData]
    conditions: list[Condition]
    modalities: list[str]
    action_repeat: int

    def run(self, runner: StageRunner, name: str) -> list[OfflineScore]:
        """Run this stage as `name`, and return its scores."""
        directory = runner.run_stage(name, self).value
        return _SCORES_JSON.validate_json((directory / _SCORES_FILE).read_bytes())

    def create_score(
        self, condition: Condition, indices: Indices, predicted: NDArray[Any], **fields: Any
    ) -> OfflineScore:
        """Compare the `predicted` world actions with the logged ones at `indices`."""
        steps = self.data.value.steps
        labels = condition.method, list(condition.train), list(condition.test)
        fields |= measure_errors(predicted, steps.actions[indices])
        return OfflineScore(self.seed, *labels, len(np.unique(steps.episodes[indices])), **fields)


@dataclass(frozen=True)
class PredictionStage(_OfflineStage):
    """Scores each offset of an action chunk of length `chunk`, beside the untrained controls."""

    chunk: int

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the scores to `directory`."""
        data, scores = self.data.value, []
        is_agent_step = data.steps.steps[data.indices] % self.action_repeat == 0
        is_scored = is_agent_step & data.pairs.has_all(data.indices, self.modalities)
        for condition, actions in self._iter_predictions(is_agent_step, is_scored):
            for offset in range(self.chunk):
                delay = offset * self.action_repeat
                targets = data.steps.find_later_indices(data.indices[is_scored], delay)
                if (is_valid := targets >= 0).any():
                    predicted = actions[is_valid, min(offset, actions.shape[1] - 1)]
                    scores.append(
                        self.create_score(condition, targets[is_valid], predicted, offset=offset)
                    )
        (directory / _SCORES_FILE).write_bytes(_SCORES_JSON.dump_json(scores))

    def _iter_predictions(
        self, is_agent_step: NDArray[np.bool_], is_scored: NDArray[np.bool_]
    ) -> Iterator[tuple[Condition, NDArray[Any]]]:
        data = self.data.value
        for condition in self.conditions:
            assert condition.policy
            is_seen = is_agent_step & data.pairs.has_all(data.indices, condition.test)
            args = condition.policy.value, data.pairs, data.indices[is_seen], condition.test
            yield condition, predict_actions(*args)[is_scored[is_seen]]
        constant = np.repeat(data.constant_action[None, None], is_scored.sum(), axis=0)
        yield Condition("mean action" if constant.ndim > 2 else "most frequent action"), constant
        for name, values in data.states.items():
            copied = values[is_scored, None]
            yield (
                Condition("copy state", test=[name]),
                np.where(np.isfinite(copied), copied, constant),
            )


@dataclass(frozen=True)
class ReplayStage(_OfflineStage):
    """Replays raw observations from `logs` to the deployed policy, with each condition's fault."""

    logs: Stored[LogDataset]
    spec: WorldSpec
    fallback: FallbackConfig

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the scores to `directory`."""
        data, specs = self.data.value, self.spec.sensors
        policy = self.conditions[0].policy.value  # type: ignore[union-attr]
        sensors = policy.sensors
        frame_bytes = sum(
            math.prod(specs[x].shape) * np.dtype(specs[x].dtype).itemsize for x in sensors
        )
        indices = data.indices[data.pairs.has_all(data.indices, self.modalities)]
        indices = indices[: max(MAX_REPLAY_BYTES // frame_bytes, 1)]
        observations = {
            x: np.zeros((len(indices), *specs[x].shape), specs[x].dtype) for x in sensors
        }
        with TemporaryDirectory() as scratch_directory:
            index = LogIndex(self.logs.value, data.origins, Path(scratch_directory))
            for sensor, output in observations.items():
                index.read_observations(sensor, indices, output)
        convert_logged_observations(policy, observations)
        starts = np.flatnonzero(data.pairs.starts[indices] | (np.diff(indices, prepend=-2) != 1))
        segments = [range(*bounds) for bounds in pairwise([*starts, len(indices)])]
        world = ReplayWorld(self.spec, observations, segments, MAX_REPLAY_ENVS)
        scores: list[OfflineScore] = []
        with monitor.show_progress("offline faults", len(self.conditions)) as update_progress:
            for score in self._iter_scores(world, range(len(segments)), indices):
                scores.append(score)
                update_progress(len(scores))
        (directory / _SCORES_FILE).write_bytes(_SCORES_JSON.dump_json(scores))

    def _iter_scores(
        self, world: ReplayWorld, seeds: range, indices: Indices
    ) -> Iterator[OfflineScore]:
        is_labeled = self.data.value.steps.has_action[indices]

        def get_batch_key(condition: Condition) -> tuple[Any, ...]:
            return (
                condition.test,
                condition.fault and condition.fault.sensor,
                not condition.fallback,
            )

        def iter_batch_scores(batch: list[Condition]) -> Iterator[OfflineScore]:
            for condition, actions in zip(batch, world.get_last_actions(len(batch)), strict=True):
                yield self.create_score(condition, indices[is_labeled], actions[is_labeled])

        ordered = sorted(self.conditions, key=get_batch_key)
        for test, conditions in groupby(ordered, lambda condition: condition.test):
            first, *_ = group = list(conditions)
            args = first.policy.value, world, test, seeds  # type: ignore[union-attr]
            evaluate(*args)
            fault_free = next(iter_batch_scores([first])).main_score
            for (_, _, is_off), members in groupby(group, get_batch_key):
                batch = list(members)
                faults = [condition.fault for condition in batch if condition.fault]
                results = evaluate_faults(*args, faults, not is_off, 1, SILENT)
                for score, fault, result in zip(
                    iter_batch_scores(batch), faults, results, strict=True
                ):
                    yield replace(
                        score,
                        fault=fault.model_dump(),
                        fallback=not is_off,
                        fault_free=fault_free,
                        detected=result.detection.detected,
                        false_alarms=result.detection.false_alarms,
                    )


def evaluate_offline(
    recipe: Recipe, runner: StageRunner, data: LoggedData, conditions: Sequence[Condition]
) -> None:
    """Implement `Trial.evaluate_offline`."""
    result, held_out = runner.result, data.held_out
    conditions = [replace(x, train=sorted(x.train), test=sorted(x.test)) for x in conditions]
    settings = recipe.policy_modalities, recipe.action_repeat
    stage = PredictionStage(
        result.seed, held_out, conditions, *settings, recipe.student.config.chunk
    )
    scores = stage.run(runner, "offline")
    monitor = runner.create_monitor("offline")
    for score in (x for x in scores if not x.offset):
        prefix = "/".join(filter(None, ["offline", score.method, "+".join(score.test)]))
        values = {key: getattr(score, key) for key in ("r2", "rmse", "mae", "accuracy")}
        monitor.notify_callbacks(
            score.frames, {f"{prefix}/{k}": x for k, x in values.items() if x is not None}
        )
    if faults := [
        replace(x, test=sorted(x.test))
        for x in build_fault_conditions(recipe, conditions)
        if x.fault
    ]:
        logs = Stored(open_logs(recipe), held_out.key)
        replay = ReplayStage(
            result.seed, held_out, faults, *settings, logs, data.spec, recipe.fallback
        )
        scores += replay.run(runner, "offline_faults")
    result.offline_scores += scores
