"""Validates a recipe table against its pydantic model, and formats the errors."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, PydanticSerializationError, to_json

from ..utils.errors import InputError, PluginError, SettingError, suggest_name
from .file_plugins import split_file_type
from .references import ConfigSource, parse_path
from .registry import KINDS, ConfiguredPlugin, Plugin, Registry

MAX_LISTED_ERRORS = 50

_EXPECTED_BY_ERROR_TYPE = {
    "int_type": "an integer, without quotes or a decimal point",
    "float_type": "a number, without quotes",
    "finite_number": "a finite number",
    "bool_type": "true or false, without quotes",
    "string_type": "a string in quotes",
    "list_type": "a list in square brackets",
    "dict_type": "a table",
    "model_type": "a table",
    "greater_than": "a value above {gt}",
    "greater_than_equal": "a value of at least {ge}",
    "less_than": "a value below {lt}",
    "less_than_equal": "a value of at most {le}",
    "too_short": "at least {min_length} item(s)",
    "too_long": "at most {max_length} item(s)",
    "literal_error": "one of {expected}",
}


class TableErrors(SettingError):
    """All `errors` of one table. Its key and message are those of `errors[0]`."""

    def __init__(self, errors: list[SettingError]) -> None:
        super().__init__(errors[0].key, errors[0].problem)
        self.errors = errors


class UnknownKeyError(SettingError):
    """The key `name`, at the dotted path `key`, is not among its table's `valid_keys`."""

    def __init__(self, key: str, name: str, valid_keys: Sequence[str]) -> None:
        super().__init__(key, f"unknown key. {suggest_name(name, valid_keys)}")
        self.name, self.valid_keys = name, valid_keys


def parse_table[M: BaseModel](
    model: type[M],
    table: Mapping[str, Any],
    extra_keys: Sequence[str] = (),
    source: ConfigSource | None = None,
) -> M:
    """Validate `table` as an instance of `model`.

    It is validated as JSON, where strict mode converts lists to tuples and strings to paths or
    enums. `extra_keys` are also suggested for an unknown key, and `source` resolves paths.

    Raises:
        SettingError: If any value is invalid. A `TableErrors` lists several.
    """
    fields = {field.alias or key: field for key, field in model.model_fields.items()}
    optional = [(key, field) for key, field in fields.items() if not field.is_required()]
    defaults = {key: field.get_default(call_default_factory=True) for key, field in optional}
    try:
        values = {**defaults, **table}
        text = to_json(values, inf_nan_mode="constants", fallback=lambda array: array.tolist())
    except (PydanticSerializationError, AttributeError) as error:
        raise SettingError("", f"a value has no TOML type: {error}. Replace it.") from None
    try:
        return model.model_validate_json(text, context=source)
    except ValidationError as error:
        details = error.errors(include_url=False)[:MAX_LISTED_ERRORS]
        raise TableErrors([_to_setting_error(model, x, extra_keys) for x in details]) from None


def parse_plugin_table(
    registry: Registry, kind: str, table: Mapping[str, Any], source: ConfigSource | None = None
) -> ConfiguredPlugin[Any]:
    """Look up the `kind` plugin that `table["type"]` names, and validate the other keys."""
    return configure_plugin(find_plugin(registry, kind, table, source), table, source)


def parse_saved_table(
    registry: Registry, kind: str, table: Mapping[str, Any]
) -> ConfiguredPlugin[Any]:
    """Parse a `table` from a weight file, which may import no code and may predate some keys."""
    source = ConfigSource(allowed=registry.allowed_code)
    plugin = find_plugin(registry, kind, table, source)
    return configure_plugin(plugin, {**plugin.config.saved_defaults, **table}, source)


def configure_plugin(
    plugin: Plugin, table: Mapping[str, Any], source: ConfigSource | None
) -> ConfiguredPlugin[Any]:
    """Validate the keys of `table`, except `type`, against the config class of `plugin`."""
    settings = {key: value for key, value in table.items() if key != "type"}
    extra_keys = ["type", "from"] if plugin.kind in ("encoder", "agent") else ["type"]
    return ConfiguredPlugin(plugin, parse_table(plugin.config, settings, extra_keys, source))


def find_plugin(
    registry: Registry, kind: str, table: Mapping[str, Any], source: ConfigSource | None
) -> Plugin:
    """Return the `kind` plugin in `registry` that `table["type"]` names.

    A type such as "mine.py:Mine" imports that file, but only if `source` allows all code.
    """
    name = table.get("type")
    if not isinstance(name, str):
        names = ", ".join(plugin.name for plugin in registry.list_plugins(kind))
        raise SettingError("type", f"expected a string that names the {kind}, one of: {names}.")
    if file_type := split_file_type(name):
        try:
            file, class_name = parse_path(str(file_type[0])), file_type[1]
        except ValueError as error:
            raise SettingError("type", f"{name!r} is invalid: {error}.") from None
        name = f"{file.name}:{class_name}"
        if source is not None and source.allowed is None:
            path = source.get_directory("type") / file
            name = _register_file_class(registry, kind, path, class_name)
    return registry.get(kind, name)


def _register_file_class(registry: Registry, kind: str, file: Path, class_name: str) -> str:
    try:
        plugins = [plugin for plugin in registry.add_file(file) if plugin.kind == kind]
    except (InputError, PluginError, OSError) as error:
        raise SettingError("type", str(error)) from error
    names = {plugin.load().__name__: plugin.name for plugin in plugins}
    if class_name not in names:
        problem = f"{file} defines no {class_name!r} that extends mb.{KINDS[kind].interface_name}."
        raise SettingError("type", f"{problem} {suggest_name(class_name, names)}")
    return names[class_name]


def _to_setting_error(
    model: type[BaseModel], details: ErrorDetails, extra_keys: Sequence[str]
) -> SettingError:
    location, kind = details["loc"], details["type"]
    key = ".".join(map(str, location))
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        return SettingError(f"{key}.{cause.key}".strip("."), cause.problem)
    if kind == "extra_forbidden":
        valid_keys = [*_list_keys_at(model, location[:-1]), *([] if location[1:] else extra_keys)]
        return UnknownKeyError(key, str(location[-1]), valid_keys)
    if kind == "missing":
        return SettingError(key, "missing required key. Add it.")
    value = json.dumps(details["input"], default=str, ensure_ascii=False, skipkeys=True)
    value = value if len(value) <= 60 else f"{value[:57]}..."
    if kind in _EXPECTED_BY_ERROR_TYPE:
        expected = _EXPECTED_BY_ERROR_TYPE[kind].format(**details.get("ctx", {}))
        return SettingError(key, f"{value} is invalid. Expected {expected}.")
    return SettingError(key, f"{value} is invalid: {cause or details['msg']}.")


def _list_keys_at(type_hint: Any, location: tuple[int | str, ...]) -> list[str]:
    """List the keys of the model nested at `location`, through any lists, dicts and unions."""
    if not (isinstance(type_hint, type) and issubclass(type_hint, BaseModel)):
        return [key for inner in get_args(type_hint) for key in _list_keys_at(inner, location)]
    for depth, name in enumerate(location):
        if field := type_hint.model_fields.get(str(name)):
            return _list_keys_at(field.annotation, location[depth + 1 :])
    return list(type_hint.model_fields)
