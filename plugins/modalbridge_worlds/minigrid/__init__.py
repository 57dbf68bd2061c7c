"""MiniGrid and BabyAI levels, with a small RGB image of the agent's view."""

from functools import partial

from pydantic import Field

import modalbridge as mb

from ..gym import EnvConfig, EnvOptions


class MiniGridConfig(EnvConfig):
    """A level from the `minigrid` extra. Sensors: image, codes, direction, mission."""

    level: str = Field(default="MiniGrid-Empty-5x5-v0", description="Gymnasium id of the level.")
    tile: int = Field(default=4, ge=1, le=32, description="Pixels per cell side.")
    text_bytes: int = Field(default=256, ge=1, le=65_536, description="Maximum mission bytes.")

    name_key = "level"

    def build_options(self) -> EnvOptions:
        """Return the options that create `level` with image observations."""
        mb.require_extra("minigrid", "minigrid")
        from .env import TileImageWrapper  # noqa: PLC0415

        factory = partial(TileImageWrapper, self.level, self.tile)
        return EnvOptions(self.level, factory, win="won", text_bytes=self.text_bytes)


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `minigrid` world."""
    register("minigrid", MiniGridConfig, "modalbridge_worlds.gym.world:EnvWorld")
