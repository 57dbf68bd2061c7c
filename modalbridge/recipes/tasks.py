"""Multitask suites, and the normalization of scores across their tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any, Self

from pydantic import Field, model_validator

from ..config.models import Config, WorldConfig
from ..config.registry import ConfiguredPlugin
from ..config.specs import WorldSpec
from ..utils.errors import SettingError

ALL_TASKS = "all tasks"


class Reference(Config):
    """The two returns that define a task's normalized score."""

    random: float = Field(description="Return that normalizes to 0.")
    best: float = Field(description="Return that normalizes to 1, such as a human score.")

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.best <= self.random:
            raise SettingError("best", f"{self.best:g} must exceed random={self.random:g}.")
        return self

    def normalize_score(self, score: float) -> float:
        """Rescale the return `score` linearly, so that `random` maps to 0 and `best` to 1."""
        return (score - self.random) / (self.best - self.random)


def aggregate_task_scores(scores: Sequence[float]) -> dict[str, float]:
    """Return the mean, capped mean and median of the tasks' normalized `scores`.

    Capping each score at 1 keeps an outlier task from dominating the mean.
    """
    capped_mean = fmean(min(score, 1) for score in scores)
    return {"normalised": fmean(scores), "capped_mean": capped_mean, "median": median(scores)}


@dataclass(frozen=True)
class Task:
    """One task of a suite: its world, and optional reference returns."""

    world: ConfiguredPlugin[WorldConfig]
    reference: Reference | None


class SuiteConfig(WorldConfig):
    """The world config of a suite: its `shared` spec and default environment `count`."""

    shared: WorldSpec
    count: int

    def spec(self) -> WorldSpec:
        """Return the spec that all tasks share."""
        return self.shared

    @property
    def label(self) -> str:
        """The suite's name in results."""
        return ALL_TASKS

    @property
    def usual_count(self) -> int:
        """The default number of parallel environments, a multiple of the task count."""
        return self.count


@dataclass(frozen=True)
class Suite(ConfiguredPlugin[WorldConfig]):
    """Several tasks as one world, with the sensors whose specs are equal in all of them."""

    tasks: Mapping[str, Task] = field(default_factory=dict)

    @classmethod
    def from_tasks(cls, tasks: Mapping[str, Task], required_sensors: Sequence[str]) -> Suite:
        """Combine `tasks`, which must agree in actions, `action_repeat` and `required_sensors`."""
        (first, first_world), *others = ((name, task.world) for name, task in tasks.items())
        spec, repeat = first_world.config.resolve_spec(), first_world.config.action_repeat
        sensors = dict(spec.sensors)
        for name, world in others:
            task_spec = world.config.spec()
            comparisons: dict[str, tuple[object, object]] = {
                "actions": (task_spec.actions, spec.actions),
                "action_repeat": (world.config.action_repeat, repeat),
            }
            for key in required_sensors:
                comparisons[f"sensor {key!r}"] = task_spec.sensors.get(key), spec.sensors.get(key)
            for label, (actual, expected) in comparisons.items():
                if actual != expected:
                    raise SettingError(
                        name,
                        f"all tasks share one agent, but they differ in {label}: {actual!r} here, "
                        f"and {expected!r} in {first}. Make them match, or remove one.",
                    )
            sensors = {k: v for k, v in sensors.items() if task_spec.sensors.get(k) == v}
        count = max(first_world.config.usual_count // len(tasks), 1) * len(tasks)
        rates = {task.world.config.resolve_spec().frames_per_second for task in tasks.values()}
        rate = spec.frames_per_second if len(rates) == 1 else None
        shared = spec.model_copy(update={"sensors": sensors, "frames_per_second": rate})
        if any(world.config.spec().action_space != spec.action_space for _, world in others):
            shared = shared.model_copy(update={"env_actions": None})
        config = SuiteConfig(action_repeat=repeat, shared=shared, count=count)
        return cls(first_world.plugin, config, tasks)

    def list_components(self) -> Sequence[ConfiguredPlugin[WorldConfig]]:
        """Return the configured world of each task."""
        return [task.world for task in self.tasks.values()]

    def build(self, *arguments: Any) -> Any:
        """Instantiate a `MultitaskWorld` over the tasks, passing `arguments` on."""
        from ..wrappers.multitask import MultitaskWorld  # noqa: PLC0415 (imports NumPy)

        worlds = {name: task.world for name, task in self.tasks.items()}
        return MultitaskWorld(self.config, worlds, *arguments)

    def to_tables(self, directory: Path | None) -> dict[str, Any]:
        """Serialize to `[world]` and `[tasks]`, with plugin file paths relative to `directory`.

        Values common to all tasks go in `[world]`, so that one override applies to every task.
        """
        tables = {name: task.world.to_table(directory) for name, task in self.tasks.items()}
        first, *others = tables.values()
        one_type = all(table["type"] == first["type"] for table in others)
        common = {k: v for k, v in first.items() if one_type and all(x.get(k) == v for x in others)}
        for name, task in self.tasks.items():
            tables[name] = {k: v for k, v in tables[name].items() if k not in common}
            tables[name] |= {"reference": task.reference.model_dump()} if task.reference else {}
        return {"world": common, "tasks": tables}
