"""`agent.from`: the tables and specs that a recipe inherits from the policy that it continues."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from ..artifacts.weight_headers import PolicyHeader, find_policy_files_by_seed, read_policy_header
from ..config.models import AgentConfig, ProtocolConfig
from ..config.references import ConfigSource, RecipePath
from ..config.registry import ConfiguredPlugin, Registry
from ..config.tables import configure_plugin, find_plugin, parse_saved_table
from ..utils.errors import InputError, SettingError
from .encoder_reuse import ReuseConfig
from .error_collector import ErrorCollector
from .model import RecipeModel
from .top_level import Table


class ContinuationConfig(ReuseConfig):
    """The `from` key of `[agent]`, which is removed before the plugin's config is validated."""

    directory: RecipePath = Field(
        alias="from", description="Run, seed or policy directory whose training is continued."
    )


SOURCE_CONFIGS = {"encoder": ReuseConfig, "agent": ContinuationConfig}


def read_source_header(directory: str, seeds: Collection[int]) -> PolicyHeader:
    """Validate the policy header of each of `seeds` under `directory`, and return the first."""
    files = dict.fromkeys(find_policy_files_by_seed(Path(directory), seeds).values())
    return [read_policy_header(file)[0] for file in files][0]  # noqa: RUF015 (checks all)


def parse_agent_table(
    trained: Table, registry: Registry, table: Table, source: ConfigSource
) -> ConfiguredPlugin[Any]:
    """Parse the recipe's `table`, with the saved `trained` one as its defaults."""
    plugin = find_plugin(registry, "agent", table, source) if "type" in table else None
    saved = parse_saved_table(registry, "agent", trained)
    inherited = {k: x for k, x in saved.to_table().items() if k != "critic_warm_up"}
    if "normalize_rewards" in inherited and "normalize_rewards" not in trained:
        inherited["normalize_rewards"] = False  # It is from a version without normalization.
    plugin = plugin or saved.plugin
    config: type[AgentConfig] = plugin.config  # type: ignore[assignment]
    fixed_keys = config.actor_keys & type(saved.config).model_fields.keys()
    if plugin != saved.plugin:
        if saved.plugin.name not in config.source_agents:
            raise SettingError("type", _explain_type_mismatch(saved.plugin.name, registry))
        # A student's encoder was trained after its cross-modal noise was measured.
        inherited = {key: inherited[key] for key in fixed_keys} | {"latent_noise": 0}
    agent = configure_plugin(plugin, inherited | table, source)
    for key in sorted(fixed_keys):
        if agent.to_table().get(key) != inherited.get(key):
            value = json.dumps(inherited[key]) if key in inherited else "this key unset"
            raise SettingError(key, f"agent.from was trained with {value}. Remove this key.")
    return agent


def _explain_type_mismatch(name: str, registry: Registry) -> str:
    plugins = registry.list_plugins("agent")
    others = [x.name for x in plugins if name in x.config.source_agents]  # type: ignore[attr-defined]
    return f"agent.from was trained with {name}. Use {' or '.join([name, *others])}."


def check_encoder_use(protocol: ProtocolConfig, trained: PolicyHeader) -> None:
    """Raise `SettingError` unless `protocol` and the `trained` policy agree on using an encoder."""
    if protocol.uses_agent and protocol.uses_encoder not in (None, bool(trained.encoder)):
        article, verb = ("an", "ignores") if trained.encoder else ("no", "needs")
        problem = f"agent.from has {article} encoder, and this protocol {verb} one."
        raise SettingError("type", f"{problem} Use a protocol such as that of its run.")


def match_source[R: RecipeModel](recipe: R, trained: PolicyHeader, errors: ErrorCollector) -> R:
    """Return `recipe` with the context of the `trained` policy, or raise through `errors`."""
    protocol = recipe.protocol.config
    with errors.collect_at("protocol", fail_fast=True):
        if not trained.encoder and sorted(protocol.train) != sorted(trained.modalities):
            problem = f"agent.from has no shared latent, so it must be {sorted(trained.modalities)}"
            raise SettingError("train", f"{problem}.")
        if protocol.context != "auto" and sorted(protocol.context) != trained.context:
            raise SettingError("context", f"agent.from has {trained.context}. Remove this key.")
        tests = protocol.get_test_sets(recipe.modalities)
        for key, subsets in {"train": [protocol.train], "test": tests}.items():
            if ignored := [x for x in trained.ignored if any(x in names for names in subsets)]:
                raise SettingError(key, f"agent.from never learned {ignored}. Omit them.")
    with errors.collect_at("agent", "from"):
        for name in sorted(set(map(recipe.get_sensor_name, trained.modalities))):
            _check_sensor(recipe, name, trained)
        if recipe.chosen_student and not protocol.trains_agent:
            raise InputError("with protocol.teacher, [agent] is not trained. Remove this key.")
        if (spec := recipe.world_spec) and spec.actions != trained.world.actions:
            raise InputError(
                f"its actions are {trained.world.actions!r}, but the world's are {spec.actions!r}. "
                "Use the world settings that it was trained with."
            )
    with errors.collect_at("world", "action_repeat"):
        if recipe.chosen_world and recipe.world.config.action_repeat != trained.action_repeat:
            raise InputError(
                f"agent.from was trained with {trained.action_repeat}. Set it to that."
            )
    errors.raise_if_any()
    config = protocol.model_copy(update={"context": trained.context})
    return replace(recipe, protocol=replace(recipe.protocol, config=config))


def _check_sensor(recipe: RecipeModel, name: str, trained: PolicyHeader) -> None:
    expected, actual = trained.sensors[name], recipe.sensors.get(name)
    # Only an encoder's file keeps the bounds that its features were scaled by.
    bounds = {"low": expected.low, "high": expected.high} if trained.encoder else {}
    if not (actual and expected.matches(actual.model_copy(update=bounds))):
        raise InputError(
            f"it reads the sensor {name!r} as {expected!r}, but gets {actual!r}. Use the settings "
            "that it was trained with."
        )
