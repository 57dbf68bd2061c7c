"""Generation of plugin packages from the templates in this package."""

import keyword
import re
import sys
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from ..config.registry import Registry, get_plugin_kind
from ..utils.errors import InputError

MAX_NAME_LENGTH = 30


def write_package(kind: str, name: str, out: str | Path | None, registry: Registry) -> Path:
    """Write a package with a working plugin `name` of `kind`, and return its directory.

    The directory is `out`, or `name` if that is None. It must be new or empty.

    Raises:
        InputError: If the directory is unusable, or `name` is invalid or conflicts with a
            plugin in `registry` or a Python module.
    """
    kind = kind.casefold()
    hook, module = get_plugin_kind(kind).hook, to_module_name(name)
    directory = Path(out or name).expanduser()
    stem = module.title().replace("_", "")
    substitutions = {
        "kind": kind,
        "hook": hook,
        "name": module,
        "distribution": module.replace("_", "-"),
        "Class": stem + kind.title(),
        "Config": f"{stem}Config",
    }
    templates = {
        "pyproject.toml": "pyproject",
        "README.md": "readme",
        "recipe.toml": f"{kind}/recipe",
        f"src/{module}/__init__.py": f"{kind}/config",
        f"src/{module}/{kind}.py": f"{kind}/class",
        f"tests/test_{module}.py": "test",
    }
    if kind == "reader":
        templates[f"src/{module}/sample.steps.jsonl"] = "reader/sample"
    try:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise InputError(f"{directory} exists and is not an empty directory. Change --out.")
        _check_name_available(kind, module, registry)
        for path, template in templates.items():
            text = (files(__name__) / "templates" / f"{template}.txt").read_text("utf-8")
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            with (directory / path).open("x", encoding="utf-8") as file:
                file.write(Template(text).substitute(substitutions))
    except OSError as error:
        raise InputError(f"Cannot write {directory}: {error.strerror}. Change --out.") from None
    return directory


def to_module_name(name: str) -> str:
    """Validate `name` and convert it to the module name, which is also the recipe `type`."""
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[A-Za-z]([-_]?[A-Za-z0-9])*", name):
        raise InputError(
            f"{name!r} is not a valid package name. Use up to {MAX_NAME_LENGTH} ASCII letters "
            "and digits, with a letter first and a single - or _ between words."
        )
    return name.lower().replace("-", "_")


def _check_name_available(kind: str, module: str, registry: Registry) -> None:
    hint = f"Choose another name, such as my_{module}."
    if keyword.iskeyword(module):
        raise InputError(f"{module!r} is a Python keyword, so it cannot be imported. {hint}")
    for plugin in registry.list_plugins(kind):
        if plugin.name.casefold() == module:
            raise InputError(f"The {kind} {module!r} is registered by {plugin.package}. {hint}")
    # A namespace package has no origin, and a regular package takes precedence over it.
    if module in sys.stdlib_module_names or getattr(find_spec(module), "origin", None):
        raise InputError(f"The name {module!r} conflicts with an existing Python module. {hint}")
