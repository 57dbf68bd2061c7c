"""A world over a vector env that the caller has already created."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import PrivateAttr, ValidationError

import modalbridge as mb

from .config import VectorEnvConfig
from .drivers import check_vector_env
from .options import VectorFactory, VectorOptions
from .world import VectorWorld


class _InstanceConfig(VectorEnvConfig):
    _env: Any = PrivateAttr()

    def find_factory(self) -> VectorFactory:
        return lambda _: self._env

    def build_vector_options(self) -> VectorOptions:
        return replace(super().build_vector_options(), is_instance=True)


def build_instance_world(env: Any, settings: Mapping[str, Any]) -> mb.World:
    """Implement `wrap_vector_env`."""
    check_vector_env(env)
    if keys := sorted({"id", "kwargs"} & settings.keys()):
        raise mb.InputError(f"{keys} describe how to create an env, but it exists. Omit them.")
    try:
        config = _InstanceConfig(id=type(env.unwrapped).__name__, **settings)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors())
        raise mb.InputError(f"Invalid settings. {'; '.join(problems)}.") from None
    config._env = env
    return VectorWorld(config, env.num_envs)
