"""Resolve an id to a function from the env count to a vector env."""

import re
import shutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

import modalbridge as mb

from ..gym.envs import wrap_env_errors
from ..gym.factories import preload_triton, resolve_env_name, set_headless_defaults
from .options import VectorFactory

_CONTROL_ASSETS = "mujoco/assets_dmc"
_QUALITY = '<quality shadowsize="0" offsamples="0" numslices="12" numstacks="6" numquads="2"/>'
# Each shared file of the DeepMind Control models, a pattern in it, and the replacement.
_SIMPLE_GRAPHICS = {
    "visual.xml": (r"<quality[^>]*>", _QUALITY),
    "skybox.xml": (r"<texture[^>]*>", ""),
    "materials.xml": (r'reflectance="[^"]*"', ""),
}


def find_vector_factory(name: str, kwargs: Mapping[str, Any]) -> VectorFactory:
    """Return a factory for `name`, which is as in `resolve_env_name`, with `kwargs` bound."""
    _reject_keys(kwargs, {"num_envs"})
    target = resolve_env_name(name)
    if isinstance(target, EnvSpec):
        return lambda count: gymnasium.make_vec(target, count, **kwargs)
    return lambda count: target(count, **kwargs)


def find_pool_factory(
    task_id: str, kwargs: Mapping[str, Any], simple_graphics: bool
) -> VectorFactory:
    """Return a factory for a pool of one env, which `PoolDriver` copies at any size."""
    _reject_keys(kwargs, {"num_envs", "batch_size", "seed", "env_seed"})
    set_headless_defaults()
    with wrap_env_errors(task_id):
        mb.require_extra("envpool", "envpool")
        envpool = import_module("envpool")
        if task_id not in (task_ids := envpool.list_all_envs()):
            raise mb.InputError(f"EnvPool has no such task. {mb.suggest_name(task_id, task_ids)}")
        spec = envpool.make_spec(task_id)
        if simple_graphics:
            if not type(spec).__name__.startswith("Dmc"):
                raise mb.InputError("simple_graphics is only for DeepMind Control tasks. Unset it.")
            base_path = kwargs.get("base_path", spec.config.base_path)
            kwargs = {**kwargs, "base_path": _copy_simplified_assets(base_path).name}
    if "render_mode" in kwargs or kwargs.get("from_pixels"):
        preload_triton()
    return lambda _: envpool.make_gymnasium(task_id, **kwargs)


def _reject_keys(kwargs: Mapping[str, Any], keys: set[str]) -> None:
    if rejected := sorted(keys & kwargs.keys()):
        raise mb.SettingError(
            "kwargs",
            f"remove {rejected}. Each stage sets its seeds, and takes its env count from "
            "world.envs or agent.worlds.",
        )


@cache
def _copy_simplified_assets(base_path: str) -> TemporaryDirectory[str]:
    """Return a directory that replaces `base_path` until exit, with `_SIMPLE_GRAPHICS` applied."""
    directory = TemporaryDirectory(prefix="modalbridge-assets-")
    source, target = (Path(root, _CONTROL_ASSETS) for root in (base_path, directory.name))
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for name, (pattern, replacement) in _SIMPLE_GRAPHICS.items():
        text = (source / "common" / name).read_text()
        (target / "common" / name).write_text(re.sub(pattern, replacement, text))
    return directory
