"""The entry point: summarize the logs at a path, and derive a starting recipe."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.models import DataConfig
from ..config.registry import Registry
from ..config.tables import parse_plugin_table, parse_table
from ..data.logs.dataset import LogDataset
from ..data.logs.discovery import detect_reader, find_recordings
from ..recipes.recipe import Recipe
from ..utils.errors import InputError
from .selection import find_complete_steps, select_sensors
from .starting_recipe import build_recipe_tables, write_recipe_file
from .streams import StreamSummary, list_sensor_names, load_streams, summarize_stream


@dataclass
class LogInspection:
    """The contents of the logs at `path`.

    Attributes:
        readers: The names of the readers that detected a format.
        recording_count: The number of files or episodes that the readers listed.
        sensors: The shape, row count, rate and gaps of each sensor, by name.
        actions: The same for the actions, or None.
        episode_lengths: The step count of each episode, or None if the sensors cannot be aligned.
        skipped: The files and topics that were not used.
        errors: The error of each stream that cannot be read, by name.
        recipe: The tables of a starting recipe, or None.
        recipe_problem: The reason that `recipe` is None.
    """

    path: str
    readers: list[str]
    recording_count: int
    sensors: dict[str, StreamSummary]
    actions: StreamSummary | None
    episode_lengths: list[int] | None = None
    skipped: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    recipe: dict[str, Any] | None = None
    recipe_problem: str | None = None

    def write_recipe(self, path: str | Path | None = None) -> Path:
        """Write `recipe` to `path`, by default in the working directory. Never overwrites."""
        if self.recipe is None:
            raise InputError(f"There is no recipe for {self.path}. {self.recipe_problem}")
        file = None if path is None else Path(path).expanduser()
        return write_recipe_file(self.recipe, file, Path(self.path).resolve().stem)


def inspect_logs(
    path: str | Path,
    *,
    data: Mapping[str, Any] | None = None,
    reader: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> LogInspection:
    """List the sensors, episodes and gaps of the logs at `path`, with a recipe that trains on them.

    Args:
        path: A data set in any reader's format, or a directory of them.
        data: Keys of the recipe's `[data]` table, such as `time_unit`.
        reader: Its `[reader]` table. `type` defaults to the detected reader.
        registry: The readers and other plugins. By default, the installed ones.

    Raises:
        InputError: If `path` has no logs, or they cannot be listed.
    """
    path, registry = Path(path).expanduser(), registry or Registry.installed()
    config = parse_table(DataConfig, {**(data or {}), "path": str(path.absolute())})
    readers, tables = registry.configure_readers(), {}
    if reader:
        table = {"type": reader.get("type") or detect_reader(path, readers).plugin.name, **reader}
        readers, tables = [parse_plugin_table(registry, "reader", table)], {"reader": table}
    found = find_recordings(path, (), readers)
    found.recordings, errors = load_streams(found.recordings)
    summaries = {
        name: summarize_stream(found.recordings, name, config.time_unit)
        for name in list_sensor_names(found.recordings)
    }
    sensors = {name: summary for name, summary in summaries.items() if summary}
    actions = summarize_stream(found.recordings, None, config.time_unit)
    formats = [x.plugin.name for x in found.readers]
    result = LogInspection(str(path), formats, len(found.recordings), sensors, actions)
    result.skipped, result.errors = found.skipped, errors
    try:
        selected, config = select_sensors(found, list(sensors.values()), config)
        logs = LogDataset(config, names := [sensor.name for sensor in selected], found=found)
        masks = find_complete_steps(logs, names)
        result.episode_lengths = list(map(len, masks))
        tables = {"data": config.model_dump(exclude_defaults=True), **tables}
        is_complete = [logs.has_actions and bool(mask.any()) for mask in masks]
        tables |= build_recipe_tables(selected, is_complete)
        Recipe.from_dict(tables, registry=registry)
        result.recipe = tables
    except InputError as error:
        result.recipe_problem = str(error)
    if result.episode_lengths is None and sensors:
        longest = max(sensors.values(), key=lambda sensor: sensor.row_count)
        with suppress(InputError):
            logs = LogDataset(config, [longest.name], found=found)
            result.episode_lengths = list(map(len, find_complete_steps(logs, [])))
    return result
