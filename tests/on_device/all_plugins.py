"""A registry of the built-in plugins, the lidar example and the `modalbridge new` scaffolds."""

import atexit
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from modalbridge.scaffold import write_package
from tests.support.toys import ROOT, create_registry

REGISTRY = create_registry()
_directory = TemporaryDirectory()
atexit.register(_directory.cleanup)
_packages = {"modalbridge_lidar": ROOT / "examples/lidar"}
for _kind in ("modality", "encoder", "memory", "agent"):
    _name = f"new_{_kind}"
    _packages[_name] = write_package(_kind, _name, Path(_directory.name, _kind), REGISTRY)
for _name, _package in _packages.items():
    sys.path.append(str(_package / "src"))
    REGISTRY.add_hooks(import_module(_name), _name)


def list_plugin_names(kind):
    return [plugin.name for plugin in REGISTRY.list_plugins(kind)]


def filter_settings(kind, name, **settings):
    """Return the `settings` that are fields of the plugin's config."""
    fields = REGISTRY.get(kind, name).config.model_fields
    return {key: value for key, value in settings.items() if key in fields}


def build_plugin(kind, name, *arguments, **settings):
    plugin = REGISTRY.get(kind, name)
    return plugin.load()(plugin.config(**filter_settings(kind, name, **settings)), *arguments)
