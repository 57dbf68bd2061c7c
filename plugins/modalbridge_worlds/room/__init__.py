"""A partially observable gridworld for probing a memory's state."""

from pydantic import Field

import modalbridge as mb

VIEW, TILE = 3, 4


class RoomConfig(mb.WorldConfig):
    """A reward-free gridworld with one object that is rarely in view. Sensors: image, object."""

    size: int = Field(default=6, ge=3, le=64, description="Side of the grid, in cells.")
    frames: int = Field(default=60, ge=1, le=10_000, description="Env steps per episode.")

    def spec(self) -> mb.WorldSpec:
        """Return the image and object sensors and the four movement actions."""
        sensors = {
            "image": mb.SensorSpec(shape=(VIEW * TILE, VIEW * TILE, 3), dtype="uint8"),
            "object": mb.SensorSpec(shape=(2,), dtype="int64", low=-1),
        }
        return mb.WorldSpec(sensors=sensors, actions=mb.DiscreteActions(count=4))


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `object_room` world."""
    register("object_room", RoomConfig, f"{__name__}.world:Room")
