"""Config base classes of the worlds that wrap Gymnasium envs."""

import math
from abc import abstractmethod
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field

import modalbridge as mb

from .options import EnvOptions

if TYPE_CHECKING:
    from .inspection import EnvInspection

Name = Annotated[str, Field(min_length=1)]


class InspectedConfig(mb.WorldConfig):
    """Settings of a world whose sensors are found by running a Gymnasium env."""

    envs: mb.Worlds = Field(
        default=16, description="Parallel envs for collection and evaluation; agents set their own."
    )

    # The recipe key that names the env. A failed inspection is reported under it.
    name_key: ClassVar[str]

    @abstractmethod
    def build_options(self) -> EnvOptions:
        """Return the factory and options that create one env."""

    @property
    def label(self) -> str:
        """The value of `name_key`, which identifies this world in results."""
        return str(getattr(self, self.name_key))

    @cached_property
    def inspection(self) -> EnvInspection:
        """The result of a short random rollout. Raises SettingError if the env fails it."""
        from .inspection import inspect_env  # noqa: PLC0415 (avoids importing Gymnasium early)

        try:
            return inspect_env(self.build_options())
        except mb.PluginError as error:
            raise mb.SettingError(self.name_key, str(error)) from error

    def spec(self) -> mb.WorldSpec:
        """Return the sensors and actions that the inspection found."""
        return self.inspection.spec

    def modules(self) -> Collection[str]:
        """List the modules that define the env and its wrappers."""
        return self.inspection.modules

    def evidence(self) -> str:
        """Return the hash of the inspection's rollout, for stage cache keys."""
        return self.inspection.digest

    @property
    def playback_rate(self) -> float | None:
        """The env's `render_fps`."""
        return self.inspection.render_fps

    @property
    def usual_count(self) -> int:
        """The default number of parallel envs."""
        return self.envs


class EnvConfig(InspectedConfig):
    """Settings shared by the worlds that step Gymnasium envs one by one."""

    workers: int | None = Field(
        default=None,
        ge=0,
        le=1024,
        description="Worker processes. Defaults to one per core for a slow env, else 0.",
    )

    speed_keys = frozenset({"workers"})
    endless_episode_steps = math.inf  # Every env has a time limit.


class CustomEnvConfig(InspectedConfig):
    """Settings shared by the worlds that wrap an env which the recipe names."""

    id: mb.CodeName
    kwargs: dict[str, Any] = Field(default={}, description="Keyword arguments for the env.")
    observation: Name = Field(
        default="observation", description="Sensor name, if the observation space is not a Dict."
    )
    render: Name | None = Field(
        default=None, description="Name of an additional sensor for the rendered frame."
    )
    win: Name | None = Field(
        default=None, description='Key of the final `info` that marks a win, such as "is_success".'
    )
    text_bytes: int | None = Field(
        default=None,
        ge=1,
        le=65_536,
        description="Maximum bytes of a text observation. Default: fits its space, at least 256.",
    )
    check_ranges: bool = Field(
        default=True, description="At load time, reject observations outside their space's bounds."
    )

    name_key = "id"

    @property
    def env_kwargs(self) -> dict[str, Any]:
        """`kwargs`, with the `render_mode` that `render` needs."""
        return self.kwargs | ({"render_mode": "rgb_array"} if self.render else {})

    def enable_rendering(self) -> Self:
        """Return a config that passes render_mode="rgb_array" to the env, if it needs that."""
        if self.inspection.render_mode == "rgb_array":
            return self
        return self.model_copy(update={"kwargs": self.kwargs | {"render_mode": "rgb_array"}})

    def explain_missing_wins(self) -> str | None:
        """Name the `win` key and the keys that `info` has instead."""
        return self.win and (
            f"world.win = {self.win!r} was in no episode's final `info`, so there is no win rate. "
            f"In validation, `info` had the keys {self.inspection.info_keys}."
        )

    @property
    def label(self) -> str:
        """The env `id`, with a file path shortened to its stem."""
        module, _, member = self.id.rpartition(":")
        return f"{Path(module).stem}:{member}" if module.endswith(".py") else self.id

    def modules(self) -> Collection[str]:
        """List the modules that define the env, including the one named in `id`."""
        module = self.label.rpartition(":")[0]
        return [*super().modules(), *([module] if module else [])]
