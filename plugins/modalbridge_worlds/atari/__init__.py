"""Atari 2600 games, with emulator audio."""

from functools import partial

from pydantic import Field

import modalbridge as mb

from ..gym import EnvConfig, EnvOptions

# The emulator runs at 60 frames per second, and returns 512 samples of 31,400 Hz audio per frame.
FRAME_RATE, SAMPLES, SAMPLE_RATE = 60.0, 512, 31_400.0
MAX_EMULATOR_FRAMES = 108_000  # 30 minutes.


class AtariConfig(EnvConfig):
    """An Atari game, from the `atari` extra. Sensors: image, sound, ram."""

    game: str = Field(default="boxing", description='ROM name, such as "space_invaders".')
    skip: int = Field(
        default=4, ge=1, le=60, description="Emulator frames per env step; all audio is kept."
    )
    sticky: float = Field(
        default=0.25, ge=0, lt=1, description="Sticky action probability per emulator frame."
    )
    colour: bool = Field(default=False, description="Return RGB (HWC) instead of grayscale (HW).")
    all_actions: bool = Field(default=False, description="Use all 18 actions, not the minimal set.")
    max_frames: int | None = Field(
        default=None, ge=1, description="Env steps per episode. Defaults to 30 minutes."
    )

    name_key = "game"

    def build_options(self) -> EnvOptions:
        """Return the options that create an `AtariEnv` for `game`."""
        mb.require_extra("atari", "ale_py")
        from .env import AtariEnv  # noqa: PLC0415

        limit = self.max_frames or MAX_EMULATOR_FRAMES // self.skip
        factory = partial(AtariEnv, self)
        return EnvOptions(self.game, factory, max_frames=limit, sample_rate=SAMPLE_RATE)


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `atari` world."""
    register("atari", AtariConfig, "modalbridge_worlds.gym.world:EnvWorld")
