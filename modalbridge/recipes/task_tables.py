"""Parses the `[tasks.NAME]` tables, each of which overrides `[world]`."""

from collections.abc import Callable

from pydantic import Field

from ..config.models import Config
from ..config.references import ConfigSource
from ..config.registry import Registry
from ..config.tables import parse_plugin_table, parse_table
from ..utils.errors import SettingError, suggest_name
from .error_collector import ErrorCollector
from .files import has_same_type
from .tasks import Reference, Task
from .top_level import RecipeTables

SourceGetter = Callable[..., ConfigSource]


class TaskConfig(Config):
    """The keys of a task that are removed before its world's config is validated."""

    reference: Reference | None = Field(default=None, description="Returns that normalize scores.")


def parse_tasks(
    tables: RecipeTables, registry: Registry, get_source: SourceGetter, errors: ErrorCollector
) -> dict[str, Task]:
    """Return the tasks in `tables` that `only_tasks` selects, recording failures in `errors`.

    `get_source` maps a table's key path to its `ConfigSource`.
    """
    with errors.collect_at("only_tasks"):
        for name in tables.only_tasks:
            if name not in tables.tasks:
                hint = suggest_name(name, tables.tasks)
                raise SettingError("", f"there is no task {name!r}. {hint}")
    tasks = {}
    for name, table in tables.tasks.items():
        if tables.only_tasks and name not in tables.only_tasks:
            continue
        overrides, base = dict(table), tables.world if has_same_type(tables.world, table) else {}
        with errors.collect_at("tasks", name):
            task_config = parse_table(TaskConfig, {"reference": overrides.pop("reference", None)})
            source = _merge_sources(get_source("tasks", name), get_source("world"), set(overrides))
            world = parse_plugin_table(registry, "world", base | overrides, source)
            tasks[name] = Task(world, task_config.reference)
            world.config.spec()
    with errors.collect_at("tasks"):
        missing = [name for name, task in tasks.items() if task.reference is None]
        if 0 < len(missing) < len(tasks):
            raise SettingError(missing[0], "no `reference`. Set it in all tasks or in none.")
    return tasks


def _merge_sources(task: ConfigSource, world: ConfigSource, keys: set[str]) -> ConfigSource:
    return ConfigSource(lambda k: (task if k in keys else world).get_directory(k), task.allowed)
