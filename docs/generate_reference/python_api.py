"""Renders python-api.md from the signatures and docstrings of the public names."""

import ast
import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, is_protocol

import modalbridge as mb
from modalbridge import testing

from .markdown import format_page, unwrap_text

METHOD_TYPES = (FunctionType, classmethod, staticmethod)
PROPERTY_TYPES = (property, cached_property)
INTRODUCTION = """# Python API

Every name is an attribute of `import modalbridge as mb`. Methods, and all names from
[Stages](#stages) on, show only their summary; `help(mb.NAME)` has the full docstring and the type
annotations. [Configuration](configuration.md) lists the config classes' fields. For examples, see
[Python](../guides/python.md) and [plugin interfaces](../extending/plugin-interfaces.md)."""


class Topic(NamedTuple):
    """A section of the page, for the names that `modules` and their submodules export."""

    title: str
    modules: tuple[str, ...]
    summaries_only: bool = False


# A name belongs to the topic with the longest matching module name.
TOPICS = (
    Topic("Runs and studies", ("recipes", "execution", "reporting", "monitoring.metrics")),
    Topic(
        "Policies",
        (
            "inference.encoding",
            "inference.policy",
            "inference.policy_batch",
            "inference.policy_files",
            "export",
            "viewer",
        ),
    ),
    Topic("Inspecting logs", ("inspection",)),
    Topic("Gymnasium integration", ("envs", "integrations")),
    Topic("Teachers", ("teachers",)),
    Topic("Stages", ("training", "rollout", "inference", "monitoring", "artifacts"), True),
    Topic("Plugin interfaces", ("interfaces", "pipeline", "config.registry"), True),
    Topic("Configs and specs", ("config",), True),
    Topic("Data", ("data",), True),
    Topic("Networks", ("nn",), True),
    Topic("Errors and utilities", ("utils",), True),
    Topic("Contract tests", ("testing",), True),
)


def render_page() -> str:
    """Return the page: the names in `modalbridge/__init__.pyi` and `modalbridge.testing`."""
    sections: dict[Topic, list[str]] = {topic: [f"## {topic.title}"] for topic in TOPICS}
    for name, module_name in _list_exports().items():
        topic = _find_topic(module_name)
        sections[topic] += _render_export(name, module_name, topic.summaries_only)
    return format_page([INTRODUCTION, *(block for blocks in sections.values() for block in blocks)])


def _list_exports() -> dict[str, str]:
    """Map each public name to the module that exports it, both relative to `modalbridge`."""
    stub = ast.parse(Path(mb.__file__).with_suffix(".pyi").read_text("utf-8"))
    exports = {
        alias.name: str(node.module)
        for node in stub.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    return exports | {f"testing.{name}": "testing" for name in testing.__all__}


def _find_topic(module_name: str) -> Topic:
    topics = {module: topic for topic in TOPICS for module in topic.modules}
    matches = [module for module in topics if f"{module_name}.".startswith(f"{module}.")]
    if not matches:
        raise LookupError(f"No topic covers modalbridge.{module_name}. Add it to TOPICS.")
    return topics[max(matches, key=len)]


def _render_export(name: str, module_name: str, summary_only: bool) -> Iterator[str]:
    module = import_module(f"modalbridge.{module_name}")
    value = getattr(module, name.rpartition(".")[2])
    if not (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))):
        yield f"**`{name}`**: `{_find_definition(name, inspect.getsource(module))}`"
        return
    docstring = value.__doc__ or ""
    description = _get_summary(docstring) if summary_only else _format_docstring(docstring)
    parameters = _format_parameters(value) if _shows_parameters(value) else ""
    yield f"**`{name}{parameters}`**: {description}"
    if inspect.isclass(value):
        yield "\n".join(_render_members(value))


def _find_definition(name: str, source: str) -> str:
    """Return the expression that `source` assigns to the type alias or constant `name`."""
    for node in ast.parse(source).body:
        match node:
            case (
                ast.Assign(targets=[ast.Name(target)], value=value)
                | ast.AnnAssign(target=ast.Name(target), value=ast.expr() as value)
                | ast.TypeAlias(name=ast.Name(target), value=value)
            ) if target == name:
                return ast.unparse(value)
    raise LookupError(f"{name} is not assigned in the module that __init__.pyi imports it from.")


def _render_members(cls: type) -> Iterator[str]:
    """Yield list items for the members of `cls`. A config's members are listed by name only."""
    abridged_names = []
    for name, member in _find_members(cls).items():
        # Members of unexported base classes mostly serve the core.
        if name not in vars(cls) or issubclass(cls, mb.Config):
            abridged_names.append(f"`{name}`")
        else:
            # Binding drops the first parameter, which a delegated function does not call `self`.
            is_property = isinstance(member, PROPERTY_TYPES)
            parameters = "" if is_property else _format_parameters(member.__get__(cls, cls))
            yield f"- `{name}{parameters}`: {_get_summary(member.__doc__ or '')}"
    if abridged_names:
        yield f"- Also: {', '.join(abridged_names)}."


def _find_members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties of `cls` and of its unexported base classes."""
    members: dict[str, Any] = {}
    for base in cls.__mro__:
        if base is not cls and getattr(mb, base.__name__, None) is base:
            break
        if base.__module__.startswith("modalbridge."):
            members |= {name: value for name, value in vars(base).items() if name not in members}
    return {
        name: member
        for name, member in members.items()
        if not name.startswith("_") and isinstance(member, METHOD_TYPES + PROPERTY_TYPES)
    }


def _shows_parameters(value: Any) -> bool:
    """Return False for the classes that users load, catch, or configure through a recipe."""
    if not inspect.isclass(value):
        return True
    if issubclass(value, mb.Config):
        return value.__module__ == mb.SensorSpec.__module__
    return not (
        issubclass(value, Exception | dict | mb.Recipe | mb.Result | mb.Trial) or is_protocol(value)
    )


def _format_parameters(value: Any) -> str:
    """Return the parameter list of the function or class `value`, without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(
            value, annotation_format=Format.STRING
        ).parameters.values()
    ]
    # The repr of any other default may contain an address, or depend on hash order.
    literal_types = (type(None), bool, int, float, str, tuple)
    parameters = [
        parameter
        if parameter.default is parameter.empty or type(parameter.default) in literal_types
        else parameter.replace(default=...)
        for parameter in parameters
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _get_summary(docstring: str) -> str:
    return unwrap_text(docstring.partition("\n\n")[0])


def _format_docstring(docstring: str) -> str:
    """Convert a Google-style `docstring` to Markdown, with a list for each section."""
    blocks = []
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading in ("Args:", "Attributes:", "Raises:"):
            verb = "Raises " if heading == "Raises:" else ""
            entries = re.findall(r"^    (\S[^:]*):(.*(?:\n {5,}.*)*)", body, re.MULTILINE)
            blocks.append(
                "\n".join(f"- {verb}`{key}`: {unwrap_text(text)}" for key, text in entries)
            )
        else:
            blocks.append(unwrap_text(paragraph))
    return "\n\n".join(blocks)
