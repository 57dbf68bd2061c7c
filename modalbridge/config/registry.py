"""Discovers plugins through entry points, and imports their classes lazily."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, cast

import pluggy

from ..utils.errors import InputError, PluginError, SettingError, suggest_name
from . import models
from .file_plugins import import_file, iter_plugin_classes, split_file_type
from .models import Config
from .references import format_path

GROUP = "modalbridge"
hookimpl = pluggy.HookimplMarker(GROUP)


class PluginKind(NamedTuple):
    """A plugin category: its registration hook, config base class and interface class name."""

    hook: str
    config: type[Config]
    interface_name: str

    @property
    def interface(self) -> type:
        """The plugins' base class, resolved lazily because importing it loads torch."""
        return cast("type", resolve_name(f"modalbridge:{self.interface_name}"))


KINDS = {
    "world": PluginKind("register_worlds", models.WorldConfig, "World"),
    "modality": PluginKind("register_modalities", models.ModalityConfig, "Modality"),
    "encoder": PluginKind("register_encoders", models.EncoderConfig, "MultimodalEncoder"),
    "memory": PluginKind("register_memories", models.MemoryConfig, "Memory"),
    "agent": PluginKind("register_agents", models.AgentConfig, "Agent"),
    "protocol": PluginKind("register_protocols", models.ProtocolConfig, "TransferProtocol"),
    "reader": PluginKind("register_readers", models.ReaderConfig, "DatasetReader"),
}


def get_plugin_kind(name: str) -> PluginKind:
    """Return the plugin kind called `name`, or raise `InputError`."""
    if name not in KINDS:
        raise InputError(f"There is no plugin kind {name!r}. {suggest_name(name, KINDS)}")
    return KINDS[name]


class Register(Protocol):
    """The callback that a `register_*` hook calls once for each plugin.

    It takes the plugin's `name` in recipes, its `config` class, and its implementation as
    `target`. A "module:Class" string as `target` avoids importing torch at startup.
    """

    def __call__(self, name: str, config: type[Config], target: str | type) -> None: ...


@pluggy.HookspecMarker(GROUP)
def _register_plugins(register: Register) -> None:
    """The signature of every `register_*` hook."""


_HOOK_SPECS = SimpleNamespace(**{kind.hook: _register_plugins for kind in KINDS.values()})


@dataclass(frozen=True)
class Plugin:
    """A registered plugin. `file` is set if its class comes from a standalone Python file."""

    kind: str
    name: str
    config: type[Config]
    target: str | type
    package: str
    file: Path | None = None

    def __post_init__(self) -> None:
        base = get_plugin_kind(self.kind).config
        if not (isinstance(self.config, type) and issubclass(self.config, base)):
            raise PluginError(
                f"The config of the {self.kind} {self.name!r} must extend mb.{base.__name__}."
            )

    @property
    def summary(self) -> str:
        """The first line of the config class's docstring."""
        return (self.config.__doc__ or "").strip().partition("\n")[0]

    def load(self) -> type:
        """Import and return the implementation class, or raise `PluginError`."""
        if not isinstance(self.target, str):
            return self.target
        try:
            return cast("type", resolve_name(self.target))
        except Exception as error:  # A third-party module may raise anything.
            raise PluginError(
                f"The {self.kind} {self.name!r} from {self.package} cannot load {self.target}: "
                f"{type(error).__name__}: {error}. Repair or reinstall that package."
            ) from error


@dataclass(frozen=True)
class ConfiguredPlugin[C: Config]:
    """A plugin and its validated config: one table of a recipe."""

    plugin: Plugin
    config: C

    def build(self, *arguments: Any) -> Any:
        """Instantiate the plugin's class with `config`, followed by `arguments`."""
        cls = self.plugin.load()
        if inspect.isabstract(cls):
            missing = ", ".join(sorted(vars(cls)["__abstractmethods__"]))
            raise PluginError(f"{cls.__name__}, from {self.plugin.package}, must define {missing}.")
        return cls(self.config, *arguments)

    def list_components(self) -> Sequence[ConfiguredPlugin[Any]]:
        """Return the configured plugins that this one consists of: by default, only itself."""
        return [self]

    def to_table(self, directory: Path | None = None) -> dict[str, Any]:
        """Serialize to a recipe table. Paths are written relative to `directory`."""
        name, file = self.plugin.name, self.plugin.file
        if file and directory:
            name = format_path(file, directory) + name.removeprefix(file.name)
        context = {"directory": directory}
        settings = self.config.model_dump(mode="json", exclude_none=True, context=context)
        return {"type": name, **settings}


def _iter_search_path_versions() -> Iterator[tuple[Path, int]]:
    """Yield each entry of `sys.path` and its mtime, which installing a package there changes."""
    for path in map(Path, sys.path):
        with suppress(OSError):
            yield path.absolute(), path.stat().st_mtime_ns


@lru_cache(maxsize=8)
def _list_entry_points(path_versions: object) -> list[tuple[EntryPoint, str]]:
    """List each entry point with its package's name. `path_versions` is only a cache key."""
    entries = sorted(entry_points(group=GROUP), key=lambda entry: entry.value)
    # Each access to `dist.name` parses the package's full metadata, including its README.
    names = {dist: dist.name for dist in {entry.dist for entry in entries} if dist}
    return [(entry, names[entry.dist] if entry.dist else entry.value) for entry in entries]


class Registry:
    """The plugins that recipes and saved policies can refer to by name.

    Attributes:
        failures: An error message for each entry point that failed to load.
        allowed_code: The file and module names that a saved run may import.
    """

    def __init__(self) -> None:
        self._plugins: list[Plugin] = []
        self.failures: list[str] = []
        self.allowed_code: set[str] = set()

    @classmethod
    def installed(cls) -> Registry:
        """Build a registry from the installed entry points, and list load errors in `failures`."""
        registry = cls()
        for entry, package in _list_entry_points(tuple(_iter_search_path_versions())):
            try:
                registry.add_hooks(entry.load(), package)
            except Exception as error:  # One broken package must not disable the others.
                registry.failures.append(
                    f"The entry point {entry.name!r} of {package} failed to load: "
                    f"{type(error).__name__}: {error}"
                )
        return registry

    def add_hooks(self, namespace: object, package: str) -> None:
        """Call the `register_*` hooks in `namespace`, and attribute their plugins to `package`."""
        manager = pluggy.PluginManager(GROUP)
        manager.add_hookspecs(_HOOK_SPECS)  # type: ignore[arg-type]
        manager.register(namespace)
        manager.check_pending()
        for kind, (hook, *_) in KINDS.items():
            getattr(manager.hook, hook)(register=partial(self.add, kind, package=package))

    def add(
        self,
        kind: str,
        name: str,
        config: type[Config],
        target: str | type,
        package: str = "this program",
    ) -> None:
        """Register a plugin that has no entry point, such as a class defined in a notebook.

        Args:
            kind: "world", "modality", "encoder", "memory", "agent", "protocol" or "reader".
            name: The value of `type` that selects it in a recipe.
            config: Its config class.
            target: Its class, or a "module:Class" string to import lazily.
            package: The origin shown in listings and error messages.
        """
        self._plugins.append(Plugin(kind, name, config, target, package))

    def add_file(self, file: str | Path) -> list[Plugin]:
        """Import `file`, register each plugin class in it as "FILE.py:Class", and return them."""
        path = Path(file).expanduser().resolve()
        module = import_file(path)
        self.allowed_code.add(path.name)
        if all(plugin.file != path for plugin in self._plugins):
            self._plugins += [
                Plugin(
                    name, f"{path.name}:{cls.__name__}", config or kind.config, cls, str(path), path
                )
                for name, kind in KINDS.items()
                for cls, config in iter_plugin_classes(module, kind.interface)
            ]
        return [plugin for plugin in self._plugins if plugin.file == path]

    def allow(self, code: str) -> None:
        """Allow saved runs to import `code`: the path of a Python file, or a module name."""
        if code.casefold().endswith(".py"):
            self.add_file(code)
        else:
            self.allowed_code.add(code)

    def __iter__(self) -> Iterator[Plugin]:
        return (plugin for kind in KINDS for plugin in self.list_plugins(kind))

    def list_plugins(self, kind: str) -> list[Plugin]:
        """Return the plugins of one `kind`, sorted by name."""
        return sorted((x for x in self._plugins if x.kind == kind), key=lambda x: x.name)

    def configure_readers(self) -> list[ConfiguredPlugin[Any]]:
        """Return the readers that can detect a format: those whose keys all have defaults."""
        return [
            ConfiguredPlugin(plugin, plugin.config())
            for plugin in self.list_plugins("reader")
            if not any(field.is_required() for field in plugin.config.model_fields.values())
        ]

    def get(self, kind: str, name: str) -> Plugin:
        """Return the `kind` plugin called `name`, ignoring case, or raise `SettingError`."""
        plugins = self.list_plugins(kind)
        matches = [plugin for plugin in plugins if plugin.name.casefold() == name.casefold()]
        if len(matches) > 1:
            packages = " and ".join(plugin.package for plugin in matches)
            problem = f"the {kind} {name!r} comes from both {packages}. Remove or rename one."
            raise SettingError("type", problem)
        if not matches and (file_type := split_file_type(name)):
            raise SettingError(
                "type",
                f"the {kind} is a class in {file_type[0].name}, and loading a saved run never "
                "imports a file implicitly. If you trust it, pass --plugin with its path, or in "
                "Python call registry.add_file(path).",
            )
        if not matches:
            hint = suggest_name(name, (plugin.name for plugin in plugins))
            problem = f"no {kind} plugin called {name!r} is installed. {hint}"
            raise SettingError("type", " ".join([problem, *self.failures]))
        if inspect.isabstract(matches[0].config):
            raise SettingError(
                "type",
                f"the config of the {kind} {name!r} lacks spec(). Register a config class that "
                "defines it, or annotate the plugin class with `config: MyConfig`.",
            )
        return matches[0]

    def find(self, name: str, kind: str | None = None) -> Plugin:
        """Return the plugin called `name`, of any kind if `kind` is None, or raise `InputError`.

        A `name` of the form "FILE.py:Class" imports that file.
        """
        if kind is not None:
            get_plugin_kind(kind)
        plugins, missing = list(self), f"No {kind or 'plugin'} called {name!r} is installed."
        if name.casefold().endswith(".py"):
            raise InputError(f"Name a class in that file, as in {name}:MyClass.")
        if file_type := split_file_type(name):
            plugins = self.add_file(file_type[0])
            name = f"{file_type[0].expanduser().resolve().name}:{file_type[1]}"
            missing = f"{file_type[0]} defines no {kind or 'plugin'} class {file_type[1]!r}."
        plugins = [plugin for plugin in plugins if kind in (None, plugin.kind)]
        kinds = sorted({p.kind for p in plugins if p.name.casefold() == name.casefold()})
        if not kinds:
            hint = suggest_name(name, (plugin.name for plugin in plugins))
            raise InputError(" ".join([missing, hint, *self.failures]))
        if len(kinds) > 1:
            raise InputError(f"{name!r} matches the kinds {' and '.join(kinds)}. Pass --kind.")
        try:
            return self.get(kinds[0], name)
        except SettingError as error:
            raise InputError(error.problem) from None

    def find_configured_plugin(self, kind: str, part: Any) -> ConfiguredPlugin[Any]:
        """Return the registered `kind` plugin and the config that rebuild `part`."""
        config = part.config
        for plugin in self.list_plugins(kind):
            if plugin.config is type(config) and plugin.load() is type(part):
                return ConfiguredPlugin(plugin, config)
        name = type(part).__name__
        raise InputError(
            f"{name} is not a registered {kind}, so it could not be reloaded. Pass a registry "
            f"that contains it: registry.add({kind!r}, NAME, {type(config).__name__}, {name})."
        )
