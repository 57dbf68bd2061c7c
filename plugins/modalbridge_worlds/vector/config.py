"""Configs of the worlds that wrap vector envs."""

from collections.abc import Collection
from functools import cached_property, partial
from typing import Literal

from pydantic import Field

import modalbridge as mb

from ..gym.config import CustomEnvConfig
from ..gym.options import EnvOptions
from .options import VectorFactory, VectorOptions, VectorTraits


class VectorEnvConfig(CustomEnvConfig):
    """A Gymnasium `VectorEnv`. Each key of its observation is a sensor."""

    id: mb.CodeName = Field(
        default="CartPole-v1",
        description='An id for `gymnasium.make_vec`, or "module:callable" that takes the env count '
        "and returns a vector env.",
    )
    envs: mb.Worlds = Field(
        default=64, description="Parallel envs for collection and evaluation; agents set their own."
    )
    concatenate: bool = Field(
        default=False, description="Join all keys into one float32 sensor, named by `observation`."
    )
    max_frames: mb.Steps | None = Field(
        default=None, description="Episode limit in env steps, in addition to the env's own."
    )
    autoreset_mode: Literal["next_step", "same_step", "disabled"] | None = Field(
        default=None, description="The env's autoreset mode, if its metadata does not declare one."
    )

    def find_factory(self) -> VectorFactory:
        """Resolve `id` and `kwargs` to a function from the env count to a vector env."""
        from .factories import find_vector_factory  # noqa: PLC0415

        return find_vector_factory(self.id, self.env_kwargs)

    def build_vector_options(self) -> VectorOptions:
        """Return the factory and the options of the vector env."""
        fields = self.model_dump(include=set(VectorOptions.__dataclass_fields__))
        return VectorOptions(self.label, self.find_factory(), **fields)

    @cached_property
    def _traits(self) -> VectorTraits:
        return VectorTraits()

    @property
    def traits(self) -> VectorTraits:
        """What the inspection observed about the vector env itself."""
        _ = self.inspection
        return self._traits

    def build_options(self) -> EnvOptions:
        """Return the options of a single env that runs the first env of the vector env."""
        from .single_env import SingleEnv  # noqa: PLC0415

        factory = partial(SingleEnv, self.build_vector_options(), self._traits)
        fields = self.model_dump(include={"render", "win", "text_bytes", "check_ranges"})
        return EnvOptions(self.label, factory, **fields)

    def modules(self) -> Collection[str]:
        """List the modules that define the vector env, its wrappers and its sub-envs."""
        return [*super().modules(), *sorted(self.traits.modules)]


class EnvPoolConfig(VectorEnvConfig):
    """An EnvPool task. Each key of its observation is a sensor."""

    id: str = Field(default="CartPole-v1", description="A task id of `envpool.list_all_envs()`.")
    autoreset_mode: Literal["next_step"] | None = Field(
        default=None, description="EnvPool has only this mode."
    )
    skip: int = Field(
        default=1,
        ge=1,
        le=1000,
        description="Steps of the task per env step. Rewards are summed, and only the last "
        "observation is read or rendered.",
    )
    simple_graphics: bool = Field(
        default=False,
        description="Render DeepMind Control tasks without shadows, reflections, antialiasing and "
        "skybox, and with coarser meshes. The physics is unchanged.",
    )

    def find_factory(self) -> VectorFactory:
        """Resolve `id` and `kwargs` to a function that returns a pool."""
        from .factories import find_pool_factory  # noqa: PLC0415

        return find_pool_factory(self.id, self.env_kwargs, self.simple_graphics)
