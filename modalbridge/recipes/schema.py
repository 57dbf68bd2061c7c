"""The JSON Schema of a recipe, assembled from the installed plugins."""

from typing import Any

from pydantic.json_schema import models_json_schema

from ..config.faults import FaultConfig
from ..config.models import Config
from ..config.registry import KINDS, Registry
from .agent_reuse import SOURCE_CONFIGS
from .top_level import SETTINGS_TABLES, RecipeTables


def build_recipe_schema(registry: Registry) -> dict[str, Any]:
    """Return the JSON Schema of a recipe that uses the plugins in `registry`.

    With `extends`, any table or key may be inherited, so none is required.
    """
    models: list[type[Config]] = [*SETTINGS_TABLES.values(), FaultConfig]
    models += [plugin.config for plugin in registry]
    references, combined = models_json_schema([(model, "validation") for model in models])
    definitions = combined["$defs"]
    reuse_keys = {kind: x.model_json_schema()["properties"] for kind, x in SOURCE_CONFIGS.items()}

    def build_table_schema(kind: str) -> dict[str, Any]:
        cases = []
        for plugin in registry.list_plugins(kind):
            config = definitions[references[plugin.config, "validation"]["$ref"].split("/")[-1]]
            type_key = {"type": {"const": plugin.name}}
            keys = type_key | reuse_keys.get(kind, {})
            then = {**config, "properties": keys | config["properties"], "required": []}
            cases.append({"if": {"properties": type_key, "required": ["type"]}, "then": then})
        names = [plugin.name for plugin in registry.list_plugins(kind)]
        allowed = {"anyOf": [{"enum": names}, {"type": "string", "pattern": r"\.py:\w+$"}]}
        return {"type": "object", "properties": {"type": allowed}, "allOf": cases}

    schema = RecipeTables.model_json_schema()
    schema["properties"] |= {
        **{kind: build_table_schema(kind) for kind in KINDS if kind != "modality"},
        "modalities": {"type": "object", "additionalProperties": build_table_schema("modality")},
        **{name: references[model, "validation"] for name, model in SETTINGS_TABLES.items()},
        "faults": {"type": "array", "items": references[FaultConfig, "validation"]},
    }
    schema["anyOf"] = [{"required": ["extends"]}, {"required": schema.pop("required")}]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "modalbridge recipe",
        "$defs": definitions,
    }
