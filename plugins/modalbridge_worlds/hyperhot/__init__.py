"""Hyperhot, after the game of Silva et al., "Playing Games in the Dark" (AAMAS 2020)."""

from typing import Literal

from pydantic import Field

import modalbridge as mb

IMAGE_SIZE = 80
SAMPLE_RATE = 31_400
SAMPLES = 1047
# In hertz. Only overtones exceed it.
BANDWIDTH = 1900
STATE_SIZE = 31


class Microphone(mb.Config):
    """The position of one microphone, in screen pixels."""

    x: float = Field(ge=-10_000, le=10_000, description="Pixels to the right of the origin.")
    y: float = Field(ge=-10_000, le=10_000, description="Pixels below the origin.")
    on_ship: bool = Field(
        default=False, description="Use the ship's center as the origin, not the top left corner."
    )


class HyperhotConfig(mb.WorldConfig):
    """A ship must shoot four enemies and dodge their bullets. Sensors: image, sound, state."""

    wave: Literal["square", "sine"] = Field(
        default="square", description="`square` as in the released game, `sine` as in the paper."
    )
    microphones: list[Microphone] = Field(
        default=[
            Microphone(x=0, y=210),
            Microphone(x=160, y=210),
            Microphone(x=-12, y=0, on_ship=True),
            Microphone(x=12, y=0, on_ship=True),
        ],
        min_length=1,
        max_length=64,
        description="Microphone positions, one per sound channel.",
    )

    def spec(self) -> mb.WorldSpec:
        """Return the image, sound and state sensors and the six discrete actions."""
        sound_shape, actions = (len(self.microphones), SAMPLES), mb.DiscreteActions(count=6)
        sensors = {
            "image": mb.SensorSpec(shape=(IMAGE_SIZE, IMAGE_SIZE), dtype="uint8"),
            "sound": mb.SensorSpec(
                shape=sound_shape, dtype="int16", sample_rate=SAMPLE_RATE, bandwidth=BANDWIDTH
            ),
            "state": mb.SensorSpec(shape=(STATE_SIZE,), dtype="float32", low=-1, high=1),
        }
        return mb.WorldSpec(sensors=sensors, actions=actions, frames_per_second=30)


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `hyperhot` world."""
    register("hyperhot", HyperhotConfig, f"{__name__}.world:Hyperhot")
