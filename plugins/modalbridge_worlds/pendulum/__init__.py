"""Pendulum with Doppler sound, after Silva et al., "Playing Games in the Dark" (AAMAS 2020)."""

import math
from typing import Self

from pydantic import Field, model_validator

import modalbridge as mb

IMAGE_SIZE = 60
MAX_TORQUE, MAX_SPEED = 2.0, 8.0


class Place(mb.Config):
    """The position of one microphone, in rod lengths from the pivot."""

    up: float = Field(ge=-1000, le=1000, description="Rod lengths above the pivot.")
    left: float = Field(ge=-1000, le=1000, description="Rod lengths to the left of the pivot.")

    @model_validator(mode="after")
    def _check_distance(self) -> Self:
        if abs(math.hypot(self.up, self.left) - 1) < 0.01:
            raise ValueError("the rod's tip would hit it, so move it off the unit circle")
        return self


class PendulumConfig(mb.WorldConfig):
    """Swing up and balance a rod whose tip emits a tone. Sensors: image, sound, state."""

    microphones: list[Place] = Field(
        default=[Place(up=-2.2, left=2.2), Place(up=-2.2, left=-2.2), Place(up=2.2, left=0)],
        min_length=1,
        max_length=64,
        description="Microphone positions. Each measures a frequency and an amplitude.",
    )

    def spec(self) -> mb.WorldSpec:
        """Return the image, sound and state sensors and the torque action."""
        sensors = {
            "image": mb.SensorSpec(shape=(IMAGE_SIZE, IMAGE_SIZE), dtype="uint8"),
            "sound": mb.SensorSpec(shape=(len(self.microphones), 2), dtype="float32", low=0),
            "state": mb.SensorSpec(shape=(3,), dtype="float32", low=-MAX_SPEED, high=MAX_SPEED),
        }
        actions = mb.ContinuousActions(low=(-MAX_TORQUE,), high=(MAX_TORQUE,))
        return mb.WorldSpec(sensors=sensors, actions=actions, frames_per_second=20)


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `pendulum` world."""
    register("pendulum", PendulumConfig, f"{__name__}.world:Pendulum")
