"""The `vector_env` and `envpool` worlds, which step many envs in one call."""

from typing import Any

import modalbridge as mb

from .config import EnvPoolConfig, VectorEnvConfig

__all__ = ["EnvPoolConfig", "VectorEnvConfig", "wrap_vector_env"]


def wrap_vector_env(env: Any, **settings: Any) -> mb.World:
    """Return the Gymnasium vector env or EnvPool pool `env` as a world of `env.num_envs` envs.

    `settings` are keys of the `vector_env` world, except `id` and `kwargs`. Closing the world
    closes `env`.
    """
    from .instances import build_instance_world  # noqa: PLC0415

    return build_instance_world(env, settings)


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `vector_env` and `envpool` worlds."""
    register("vector_env", VectorEnvConfig, f"{__name__}.world:VectorWorld")
    register("envpool", EnvPoolConfig, f"{__name__}.world:VectorWorld")
