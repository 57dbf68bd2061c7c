"""A cue-recall task that requires memory."""

from pydantic import Field

import modalbridge as mb


class CorridorConfig(mb.WorldConfig):
    """A cue, visible only in the first step, indicates the rewarded door. Sensor: view."""

    length: int = Field(
        default=10, ge=1, le=1000, description="Minimum env steps between the cue and the doors."
    )
    doors: int = Field(default=2, ge=2, le=100, description="Number of doors and actions.")

    def spec(self) -> mb.WorldSpec:
        """Return the `view` sensor and one discrete action per door."""
        view = mb.SensorSpec(shape=(self.doors + 2,), dtype="float32", low=0, high=1)
        return mb.WorldSpec(sensors={"view": view}, actions=mb.DiscreteActions(count=self.doors))


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `corridor` world."""
    register("corridor", CorridorConfig, f"{__name__}.world:Corridor")
