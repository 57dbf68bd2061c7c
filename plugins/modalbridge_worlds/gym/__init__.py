"""The `gymnasium` world, which wraps any Gymnasium env."""

from pydantic import Field

import modalbridge as mb

from .config import CustomEnvConfig, EnvConfig
from .options import EnvOptions

__all__ = ["EnvConfig", "EnvOptions", "GymnasiumConfig"]


class GymnasiumConfig(CustomEnvConfig, EnvConfig):
    """Any Gymnasium env. Each key of its observation is a sensor."""

    id: mb.CodeName = Field(
        default="CartPole-v1",
        description='A registered id, "module:Id-v0", or "module:callable" that returns an env.',
    )
    max_frames: int | None = Field(
        default=None,
        ge=1,
        le=10**9,
        description="Episode limit in env steps, which replaces a registered one. Default: the "
        "env's `TimeLimit`, or else 10,000.",
    )

    def build_options(self) -> EnvOptions:
        """Resolve `id` and `kwargs` to an env factory, and return it with the other options."""
        from .factories import find_env_factory  # noqa: PLC0415

        fields = {"observation", "render", "win", "max_frames", "text_bytes", "check_ranges"}
        factory = find_env_factory(self.id, self.env_kwargs, has_limit=self.max_frames is not None)
        return EnvOptions(self.label, factory, **self.model_dump(include=fields))


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `gymnasium` world."""
    register("gymnasium", GymnasiumConfig, f"{__name__}.world:EnvWorld")
