"""Renders configuration.md from the config models, with each inherited key listed once."""

import tomllib
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import tomli_w

import modalbridge as mb
from modalbridge.config.models import SupervisedConfig
from modalbridge.config.published import PublishedScore
from modalbridge.config.registry import KINDS, Plugin
from modalbridge.recipes.agent_reuse import SOURCE_CONFIGS
from modalbridge.recipes.slurm_config import SlurmConfig
from modalbridge.recipes.study import StudyTables
from modalbridge.recipes.task_tables import TaskConfig
from modalbridge.recipes.top_level import CommonKeys, RecipeTables

from .markdown import format_page, format_table, unwrap_text

type Model = type[mb.Config]
type Schema = dict[str, Any]
type Row = tuple[str, str, str]

HEADINGS = ("Key", "Default", "Description")
INTRODUCTION = """# Configuration

The keys of [recipes](../guides/recipes.md) and [studies](../guides/studies-and-reports.md). In a
plugin table, `type` selects the plugin. A plugin accepts the table's keys, the shared keys that
name it, and its own; a key is repeated only where its default changes. `modalbridge schema` prints
each key's type and range, for all installed plugins."""


def render_page() -> str:
    """Return the page: top-level keys, the plugin tables, and then the other tables."""
    blocks = [
        INTRODUCTION,
        "## Top level",
        _format_keys(RecipeTables, described_only=True),
        "## Optimizer keys",
        "`[encoder]` and `[memory]` accept these keys.",
        _format_keys(SupervisedConfig),
    ]
    registry = _load_builtin_plugins()
    for kind in KINDS:
        blocks += _render_plugin_table(kind, registry.list_plugins(kind))
    tables: dict[str, Model] = {
        "`[data]`": mb.DataConfig,
        "`[tasks.NAME]`": TaskConfig,
        "`[fallback]`": mb.FallbackConfig,
        "`[[faults]]`": mb.FaultConfig,
        "`[slurm]`": SlurmConfig,
    }
    for title, model in tables.items():
        blocks += [f"## {title}", _format_keys(model)]
    blocks += [
        "## Studies",
        "A study also accepts `extends`, `description`, `seeds`, `threads` and `[slurm]`. Each "
        "`[variations.NAME]` table has a `recipe`, and any recipe keys to override.",
        _format_keys(StudyTables, [CommonKeys], described_only=True),
        "### `[[published]]`",
        _get_summary(PublishedScore),
        _format_keys(PublishedScore),
    ]
    return format_page(blocks)


def _load_builtin_plugins() -> mb.Registry:
    # Reading pyproject.toml, not the installed entry points, excludes third-party plugins.
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    registry = mb.Registry()
    for module_name in project["project"]["entry-points"]["modalbridge"].values():
        registry.add_hooks(import_module(module_name), "modalbridge")
    return registry


def _render_plugin_table(kind: str, plugins: Sequence[Plugin]) -> Iterator[str]:
    base = KINDS[kind].config
    rows = _list_rows(base, [SupervisedConfig])
    yield "## `[modalities.NAME]`" if kind == "modality" else f"## `[{kind}]`"
    rows += _list_rows(SOURCE_CONFIGS[kind]) if kind in SOURCE_CONFIGS else []
    yield format_table(HEADINGS, rows)

    documented = [base]
    for model, names in _find_shared_bases(base, plugins).items():
        yield f"### Shared by {', '.join(f'`{name}`' for name in names)}"
        yield _format_keys(model, documented)
        documented.append(model)
    for plugin in plugins:
        yield f"### `{plugin.name}`"
        yield plugin.summary
        yield _format_keys(plugin.config, documented)


def _find_shared_bases(base: Model, plugins: Sequence[Plugin]) -> dict[Model, list[str]]:
    """Map each subclass of `base` that several `plugins` extend to their names, parents first."""
    names: dict[Model, list[str]] = {}
    for plugin in plugins:
        for model in reversed(plugin.config.__mro__):
            if issubclass(model, base) and model is not base:
                names.setdefault(model, []).append(plugin.name)
    return {model: users for model, users in names.items() if len(users) > 1}


def _format_keys(
    model: Model, documented: Sequence[Model] = (), *, described_only: bool = False
) -> str:
    # At the top level, the keys without a description are tables, which have their own sections.
    rows = _list_rows(model, documented)
    return format_table(HEADINGS, [row for row in rows if row[2] or not described_only])


def _list_rows(model: Model, documented: Sequence[Model] = ()) -> list[Row]:
    """Return the keys that `model` adds to its `documented` bases, or whose default it changes."""
    inherited = {
        row[0]: row[1]
        for base in reversed(model.__mro__)
        if base in documented
        for row in _list_rows(base)
    }
    schema = model.model_json_schema()
    rows = _iter_schema_rows(schema, schema.get("$defs", {}))
    return [row for row in rows if inherited.get(row[0]) != row[1]]


def _iter_schema_rows(schema: Schema, definitions: Schema, prefix: str = "") -> Iterator[Row]:
    for key, field in schema["properties"].items():
        variants = field.get("anyOf", [field])
        description = field.get("description", "")
        choices = [f"`{value}`" for variant in variants for value in variant.get("enum", [])]
        if any(literal not in description for literal in choices):
            description = f"{description} One of {', '.join(choices)}.".lstrip()
        # `encoder.from` is required only by the model that parses it.
        default = "unset" if key == "from" else _format_default(field)
        yield f"`{prefix}{key}`", default, description
        for variant in variants:
            if reference := variant.get("items", variant).get("$ref"):
                nested_prefix = f"{key}[]." if "items" in variant else f"{key}."
                nested_schema = definitions[reference.rpartition("/")[2]]
                if description:
                    yield from _iter_schema_rows(nested_schema, definitions, nested_prefix)


def _format_default(field: Schema) -> str:
    if "default" not in field:
        return "required"
    value = field["default"]
    if value is None or value == {}:
        return "unset"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return f"{len(value)} tables"
    text = unwrap_text(tomli_w.dumps({"key": value}).removeprefix("key = "))
    return f"`{text.replace('[ ', '[').replace(', ]', ']')}`"


def _get_summary(model: Model) -> str:
    return (model.__doc__ or "").partition("\n")[0]
