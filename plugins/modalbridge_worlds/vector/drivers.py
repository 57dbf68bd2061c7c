"""Creation of a vector env, and the choice of its driver."""

from contextlib import ExitStack
from typing import Any

from gymnasium.vector import VectorEnv

import modalbridge as mb

from ..gym.generators import seed_generators
from .base_driver import Driver
from .lockstep_driver import LockstepDriver
from .options import VectorOptions
from .pool_driver import PoolDriver, is_pool


def check_vector_env(env: Any) -> None:
    """Raise InputError unless `env` has Gymnasium's vector API."""
    if not isinstance(getattr(env, "unwrapped", None), VectorEnv):
        raise mb.InputError(
            f"Expected a gymnasium.vector.VectorEnv, got {type(env).__name__}. For a single env, "
            "use the `gymnasium` world. For EnvPool, call envpool.make_gymnasium."
        )


def create_driver(options: VectorOptions, count: int, shares_generator: bool) -> Driver:
    """Return a driver of `count` new envs. `shares_generator` is as in `LockstepDriver`."""
    with seed_generators(0):  # Parameters that `__init__` samples must be equal in every stage.
        env = options.make_env(count)
    check_vector_env(env)
    if is_pool(env):
        return PoolDriver(env, count, options)
    with ExitStack() as stack:
        if not options.is_instance:
            stack.callback(env.close)
            if env.num_envs != count:
                raise mb.InputError(
                    f"Expected {count} envs, got num_envs={env.num_envs}. The factory must take "
                    "the env count as its first argument."
                )
        driver = LockstepDriver(env, options, shares_generator)
        stack.pop_all()
    return driver
