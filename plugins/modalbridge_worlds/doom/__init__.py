"""ViZDoom's first-person scenarios, with stereo sound."""

from functools import partial
from typing import Literal

from pydantic import Field

import modalbridge as mb

from ..gym import EnvConfig, EnvOptions

SAMPLE_RATE, TICS_PER_SECOND = 22_050, 35
Button = Literal[
    "attack", "use", "move_left", "move_right", "move_forward", "move_backward", "turn_left",
    "turn_right",
]  # fmt: skip


class DoomConfig(EnvConfig):
    """A ViZDoom scenario, from the `doom` extra. Sensors: image, sound."""

    scenario: str = Field(default="basic", description="Name of a scenario bundled with ViZDoom.")
    skip: int = Field(default=4, ge=1, le=35, description="Game tics per env step.")
    colour: bool = Field(default=False, description="Return RGB (HWC) instead of grayscale (HW).")
    sound: bool = Field(default=True, description="Enable audio, which requires OpenAL.")
    buttons: list[Button] | None = Field(
        default=None,
        min_length=1,
        description="Action n presses button n; action 0 presses none. Defaults to the scenario's.",
    )

    name_key = "scenario"

    def build_options(self) -> EnvOptions:
        """Return the options that create a `DoomEnv` for `scenario`."""
        mb.require_extra("doom", "vizdoom")
        from .env import DoomEnv  # noqa: PLC0415

        return EnvOptions(self.scenario, partial(DoomEnv, self), sample_rate=float(SAMPLE_RATE))


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `doom` world."""
    register("doom", DoomConfig, "modalbridge_worlds.gym.world:EnvWorld")
