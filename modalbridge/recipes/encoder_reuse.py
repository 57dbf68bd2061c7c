"""`encoder.from`: reuse of a pretrained encoder's tables and sensor specs in a recipe."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from ..artifacts.weight_headers import EncoderHeader, find_encoder_files_by_seed, read_header
from ..config.models import Config, MemoryConfig, ProtocolConfig
from ..config.references import ConfigSource, RecipePath
from ..config.registry import ConfiguredPlugin, Registry
from ..config.specs import SensorSpec
from ..config.tables import configure_plugin, find_plugin, parse_saved_table
from ..utils.errors import SettingError
from .model import RecipeModel
from .top_level import Table


class ReuseConfig(Config):
    """The `from` key of `[encoder]`, which is removed before the plugin's config is validated."""

    directory: RecipePath = Field(
        alias="from", description="Run or seed directory whose trained encoder is reused."
    )


def read_pretrained_header(directory: str, seeds: Collection[int]) -> EncoderHeader:
    """Validate the encoder header of each of `seeds` under `directory`, and return the first."""
    files = find_encoder_files_by_seed(Path(directory), seeds).values()
    return [read_header(file)[0] for file in dict.fromkeys(files)][0]  # noqa: RUF015 (checks all)


def parse_pretrained_table(
    trained: Table | None,
    registry: Registry,
    kind: str,
    table: Table,
    source: ConfigSource,
    origin: str = "encoder.from",
) -> ConfiguredPlugin[Any]:
    """Parse the saved `trained` table. The recipe's `table` may repeat but not change its keys."""
    if trained is None:
        raise SettingError("", f"{origin} was trained without it. Remove it.")
    # The recipe's `type` may import a file; the saved table's may not.
    plugin = find_plugin(registry, kind, table, source) if "type" in table else None
    saved = parse_saved_table(registry, kind, trained)
    saved_table = saved.to_table()
    changed = ["type"]
    if plugin is None or plugin == saved.plugin:
        merged_table = configure_plugin(saved.plugin, saved_table | table, source).to_table()
        changed = [key for key in table if merged_table.get(key) != saved_table.get(key)]
        if kind == "memory":  # Its training continues, so its optimizer settings may change.
            changed = [key for key in changed if key not in MemoryConfig.model_fields]
            saved = configure_plugin(saved.plugin, saved_table | table, source)
    for key in changed:
        value = json.dumps(saved_table[key]) if key in saved_table else "this key unset"
        raise SettingError(key, f"{origin} was trained with {value}. Remove this key.")
    return saved


def inherit_context(
    protocol: ConfiguredPlugin[ProtocolConfig], modalities: Collection[str], trained: EncoderHeader
) -> ConfiguredPlugin[ProtocolConfig]:
    """Return `protocol` with the context of the `trained` encoder, which cannot encode it."""
    context = {*protocol.config.resolve_context(modalities)}
    if context >= {*trained.context}:
        return protocol
    if protocol.config.context != "auto":
        raise SettingError("context", f"encoder.from has the context {trained.context}. Add it.")
    config = protocol.config.model_copy(update={"context": sorted({*context, *trained.context})})
    return replace(protocol, config=config)


def check_alignment(recipe: RecipeModel, trained: EncoderHeader) -> None:
    """Raise `SettingError` if `recipe` needs a shared latent that `trained` no longer has."""
    protocol = recipe.protocol.config
    tested = {name for test in protocol.get_test_sets(recipe.modalities) for name in test}
    if not (trained.is_aligned or recipe.chosen_student or tested <= set(protocol.train)):
        raise SettingError(
            "from",
            "a student trained its encoder, so its modalities share no latent. Pass a run of "
            "pretrain or zero_shot, or test only the modalities in protocol.train.",
        )


def match_sensor_spec(name: str, trained: SensorSpec, world: dict[str, SensorSpec]) -> SensorSpec:
    """Check sensor `name` of `world` against the `trained` spec, and return the spec to use.

    That is `trained`, whose bounds define the encoder's feature scaling, with the world's dtype.
    """
    if (actual := world.get(name)) is None:
        problem = f"its encoder reads the sensor {name!r}, but the world has only {sorted(world)}."
        hint = "Add that sensor to the world, or train an encoder on the world's sensors."
        raise SettingError("from", f"{problem} {hint}")
    if not trained.can_read(actual):
        expected, received = trained.describe(), actual.describe()
        problem = f"its encoder reads {name!r} as {expected}, but the world provides {received}."
        hint = "Make the specs match, or train the encoder in this world."
        raise SettingError("from", f"{problem} {hint}")
    return trained.model_copy(update={"dtype": actual.dtype})
