"""Every name that the released docs show still exists."""

import inspect
import json
import re
from annotationlib import Format, get_annotations
from operator import attrgetter

import gymnasium
import pytest

import modalbridge as mb
import modalbridge.testing  # noqa: F401

from .constants import FROZEN

NAMES = json.loads((FROZEN / "names.json").read_text())


def test_exports_exist():
    for name in NAMES["exports"]:
        attrgetter(name)(mb)


@pytest.mark.parametrize("name", NAMES["members"])
def test_class_members_exist(name):
    cls = attrgetter(name)(mb)
    # An instance attribute counts if it is annotated on a class or assigned in its source.
    members = set(dir(cls))
    for base in cls.__mro__:
        if base.__module__.startswith("modalbridge"):
            members |= set(get_annotations(base, format=Format.STRING))
            members |= set(getattr(base, "__static_attributes__", ()))
    assert set(NAMES["members"][name]) - members == set()


@pytest.mark.parametrize("name", NAMES["parameters"])
def test_parameters_exist(name):
    function = attrgetter(name)(mb)
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    assert set(NAMES["parameters"][name]) - set(parameters) == set()


def test_input_error_is_a_value_error():
    assert issubclass(mb.InputError, ValueError)


def test_gymnasium_id_resolves():
    with gymnasium.make("modalbridge.envs:modalbridge/hyperhot-v0") as env:
        assert {"image", "sound"} <= env.reset(seed=0)[0].keys()


@pytest.mark.parametrize("command", NAMES["commands"])
def test_command_flags_exist(command, run_main):
    flags = re.findall(r"--[a-z-]+", run_main("modalbridge", command, "--help"))
    assert set(NAMES["commands"][command]) - set(flags) == set()


def find_properties(schema, node, plugin=None):
    """Return the properties of a JSON Schema `node`, for the table whose type is `plugin`."""
    if not isinstance(node, dict):
        return {}
    if "$ref" in node:
        return find_properties(schema, schema["$defs"][node["$ref"].split("/")[-1]], plugin)
    properties = dict(node.get("properties", {}))
    if properties.get("type", {}).get("const", plugin) != plugin:
        return {}
    children = [node.get(key) for key in ("then", "items", "additionalProperties")]
    children += [child for key in ("allOf", "anyOf", "oneOf") for child in node.get(key, [])]
    for child in children:
        properties |= find_properties(schema, child, plugin)
    return properties


def test_recipe_keys_exist(run_main):
    schema = json.loads(run_main("modalbridge", "schema"))
    missing = []
    for section, keys in NAMES["recipe_keys"].items():
        table, _, plugin = section.partition(":")
        table_schema = schema["properties"][table] if table else schema
        if plugin:
            assert find_properties(schema, table_schema, plugin)["type"].get("const") == plugin
        for key in keys:
            node = table_schema
            for part in key.split("."):
                node = find_properties(schema, node, plugin or None).get(part)
            if node is None:
                missing.append((section, key))
    assert missing == []
