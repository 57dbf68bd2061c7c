"""Entry points that resolve a plugin and run the contract rules for its kind."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

import modalbridge as mb

from ..config.file_plugins import get_config_class
from ..config.registry import KINDS, ConfiguredPlugin, Plugin
from ..config.tables import parse_table
from ..recipes.files import Draft
from . import agents, encoders, memories, modalities, protocols, readers, worlds
from .rules import ContractError, Report

CONTRACTS = {
    "world": worlds,
    "modality": modalities,
    "encoder": encoders,
    "memory": memories,
    "agent": agents,
    "protocol": protocols,
    "reader": readers,
}


def check(
    plugin: str | type, config: mb.Config | Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """Call `examine(plugin, config, **options)`, and raise ContractError if a rule fails."""
    __tracebackhide__ = True
    report = examine(plugin, config, **options)
    if report.broken:
        raise ContractError(report)
    return report


def examine(
    plugin: str | type,
    config: mb.Config | Mapping[str, Any] | None = None,
    *,
    kind: str | None = None,
    sensor: mb.SensorSpec | None = None,
    readings: ArrayLike | None = None,
    data: str | Path | None = None,
    registry: mb.Registry | None = None,
) -> Report:
    """Run all contract rules on a plugin and return the report, even if rules fail.

    Args:
        plugin: The name of an installed plugin, "FILE.py:Class" or a class.
        config: A config object, or settings by dotted key.
        kind: The plugin kind. Required if several kinds have a plugin of that name.
        sensor: Modalities only: the sensor to test with. Defaults to all sample sensors that
            the config accepts.
        readings: Observations of `sensor`, [batch, *shape]. Defaults to random values.
        data: Readers only: the data set to test with. Defaults to the config's `sample_path`.
        registry: The registry to look up `plugin` in. Defaults to the installed plugins.
    """
    if isinstance(plugin, str):
        entry = (registry or mb.Registry.installed()).find(plugin, kind)
    else:
        entry = _build_plugin_entry(plugin, config)
    if entry.kind != "modality" and not (sensor is None and readings is None):
        raise mb.InputError(f"{entry.name} is not a modality. Omit `sensor` and `readings`.")
    if entry.kind != "reader" and data is not None:
        raise mb.InputError(f"{entry.name} is not a reader. Omit `data`.")

    draft = Draft(entry.name)
    if entry.kind == "protocol":
        draft.apply_overrides(protocols.get_default_settings(entry))
    if isinstance(config, mb.Config):
        config = config.model_dump(mode="json", exclude_unset=True)
    draft.apply_overrides(config or {})
    configured = ConfiguredPlugin(entry, parse_table(entry.config, draft.values))

    arguments = {"modality": (sensor, readings), "reader": (data,)}.get(entry.kind, ())
    report: Report = CONTRACTS[entry.kind].run_contract(configured, *arguments)
    return report


def _build_plugin_entry(cls: type, config: object) -> Plugin:
    for name, kind in KINDS.items():
        if isinstance(cls, type) and issubclass(cls, kind.interface):
            config_class = type(config) if isinstance(config, mb.Config) else get_config_class(cls)
            registry = mb.Registry()
            registry.add(name, cls.__name__, config_class or kind.config, cls)
            return registry.get(name, cls.__name__)
    bases = ", ".join(f"mb.{kind.interface_name}" for kind in KINDS.values())
    hint = f"Pass a plugin name or a subclass of one of {bases}."
    raise mb.InputError(f"{cls!r} is not a plugin. {hint}")
