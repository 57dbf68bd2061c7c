"""`Stage`, whose fields are both a stage's arguments and its cache key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..artifacts.stage_cache import Stored, compute_digest
from ..artifacts.weight_headers import find_encoder_files_by_seed, read_header
from ..config.file_plugins import split_file_type
from ..config.models import Config
from ..config.registry import ConfiguredPlugin
from ..config.teacher import find_teacher_config
from ..data.logs.files import hash_file_contents
from ..monitoring.monitor import Monitor
from ..nn.devices import resolve_device
from ..nn.layers import resolve_precision
from ..recipes.builders import open_logs
from ..recipes.recipe import Recipe
from ..recipes.top_level import Table
from .continuation import hash_source_files
from .fingerprint import compute_core_fingerprint, compute_plugin_fingerprint
from .teacher_stage import hash_teacher


@dataclass(frozen=True)
class Stage(ABC):
    """The inputs of one stage. `build` can read only the fields, and every field is hashed.

    A field's metadata may have "without": a function from a config to its irrelevant keys.
    """

    seed: int

    @abstractmethod
    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the stage's output files to `directory`, reporting to `monitor`."""

    def describe_inputs(self) -> dict[str, Any]:
        """Return the JSON values whose hash is the cache key."""
        return {**describe_value(self), "core": compute_core_fingerprint()}


def describe_value(value: Any, without: Callable[[Any], Collection[str]] = lambda _: ()) -> Any:
    """Convert `value` to JSON values for hashing, omitting the config keys `without(config)`."""
    if isinstance(value, Stored):
        return value.key
    if isinstance(value, ConfiguredPlugin):
        return describe_plugin(value, without(value.config))
    if isinstance(value, BaseModel):
        return value.model_dump(exclude=set(without(value)))
    if is_dataclass(value):
        filters = {item.name: item.metadata.get("without", without) for item in fields(value)}
        return {name: describe_value(getattr(value, name), filters[name]) for name in filters}
    if isinstance(value, Mapping):
        return {key: describe_value(item, without) for key, item in value.items()}
    return [describe_value(x, without) for x in value] if isinstance(value, list | tuple) else value


def store_value[T](value: T, *inputs: Any) -> Stored[T]:
    """Key `value`, which is not cached itself, by the `inputs` that it was built from."""
    return Stored(value, compute_digest(describe_value(inputs)))


def hash_plugin_code(plugin: ConfiguredPlugin[Config]) -> str:
    """Hash the source code of `plugin` and the values from its config's `evidence()`."""
    parts = plugin.list_components()
    unique = dict.fromkeys((part.plugin, tuple(part.config.modules())) for part in parts)
    code = [compute_plugin_fingerprint(*args) for args in unique]
    return compute_digest([code, [part.config.evidence() for part in parts]])


def describe_plugin(plugin: ConfiguredPlugin[Config], without: Collection[str] = ()) -> Table:
    """Return the settings and code hash of `plugin`, excluding `without` and its `speed_keys`."""
    settings = [_describe_settings(part, without) for part in plugin.list_components()]
    return {"settings": settings, "code": hash_plugin_code(plugin)}


def _describe_settings(plugin: ConfiguredPlugin[Config], without: Collection[str]) -> Table:
    excluded = {*without, *plugin.config.speed_keys}
    settings = {key: value for key, value in plugin.to_table().items() if key not in excluded}
    for key, value in settings.items():
        parts = split_file_type(value) if isinstance(value, str) else None
        if parts and parts[0].stem in plugin.config.modules():  # The code hash covers its content.
            settings[key] = f"{parts[0].name}:{parts[1]}"
    return settings


def identify_device(recipe: Recipe, *models: ConfiguredPlugin[Any] | None) -> Stored[str]:
    """Return `recipe.device`, keyed by its resolved type and the precision of `models` on it."""
    device = resolve_device(recipe.device)
    precisions = [resolve_precision(model.config.precision, device) for model in models if model]
    return Stored(recipe.device, " ".join([device.type, *precisions]))


def hash_external_inputs(recipe: Recipe) -> list[str]:
    """Return hashes of the files that `recipe` names: logs, weights and a teacher."""
    hashes = []
    if recipe.data.path:
        hashes.append(compute_digest(hash_file_contents(open_logs(recipe).files)))
    if recipe.encoder_from:
        files = find_encoder_files_by_seed(Path(recipe.encoder_from), recipe.seeds)
        hashes += [read_header(file)[1] for file in files.values()]
    if recipe.agent_from:
        hashes += [hash_source_files(recipe.agent_from, seed) for seed in recipe.seeds]
    if teacher := find_teacher_config(recipe.protocol.config):
        hashes.append(hash_teacher(teacher, recipe.seeds))
    return hashes
