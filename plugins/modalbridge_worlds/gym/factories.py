"""Resolve an env id to a factory that can run in this process or in a worker."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

import modalbridge as mb

from .envs import wrap_env_errors
from .generators import seed_generators
from .options import EnvFactory

# Without a display, MuJoCo's default backend cannot render, and pygame prints warnings.
HEADLESS = {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}


def find_env_factory(name: str, kwargs: Mapping[str, Any], has_limit: bool) -> EnvFactory:
    """Return a factory for the env `name`, with `kwargs` bound.

    If `has_limit`, the caller truncates episodes, so an id's registered limit is dropped.
    """
    target = resolve_env_name(name)
    if not isinstance(target, EnvSpec):
        return partial(target, **kwargs)
    spec = replace(target, max_episode_steps=None) if has_limit else target
    # Pass the spec, not the id: workers lack this process's Gymnasium registrations.
    return partial(gymnasium.make, spec, disable_env_checker=True, **kwargs)


def resolve_env_name(name: str) -> EnvSpec | Callable[..., Any]:
    """Return what `name` refers to: a registered id, "module:Id-v0" or "module:callable"."""
    set_headless_defaults()
    module_name, _, member = name.rpartition(":")
    with wrap_env_errors(name), seed_generators(0):  # A module may sample constants on import.
        module = mb.import_code(module_name) if module_name else None
        if "mujoco" in sys.modules or "envpool" in sys.modules:
            preload_triton()
        if module and member.isidentifier() and member not in gymnasium.registry:
            factory: Callable[..., Any] | None = getattr(module, member, None)
            if callable(factory):
                return factory
            if find_highest_version(None, member) is None:
                hint = mb.suggest_name(member, (key for key in vars(module) if key[0] != "_"))
                raise mb.PluginError(f"{module_name} has no callable {member!r}. {hint}")
        spec = gymnasium.spec(_add_latest_version(member))
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        mb.require_extra("mujoco", "mujoco", "imageio")
        preload_triton()
    return spec


def set_headless_defaults() -> None:
    """On Linux without a display, set the HEADLESS environment variables that are unset."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
        for variable, value in HEADLESS.items():
            os.environ.setdefault(variable, value)


def _add_latest_version(env_id: str) -> str:
    """Return `env_id` with the highest registered version if it has none, like `gymnasium.make`."""
    namespace, name, version = parse_env_id(env_id)
    version = find_highest_version(namespace, name) if version is None else version
    return get_env_id(namespace, name, version)


def preload_triton() -> None:
    """Import Triton before MuJoCo renders, if it is installed.

    Mesa's software renderer loads its LLVM globally, and importing Triton after that segfaults.
    `torch.optim` and the ONNX exporter both import it.
    """
    with suppress(ImportError):
        import_module("triton")
