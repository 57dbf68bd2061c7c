"""The `released_world` world: its settings and its hook."""

from pydantic import Field

import modalbridge as mb


class ReleasedWorldConfig(mb.WorldConfig):
    """Walk along a line to its middle. Sensors: position, beacons."""

    stride: float = Field(default=0.1, gt=0, le=1, description="The line runs from -1 to 1.")
    time_limit: int = Field(default=20, ge=1, description="Frames before an episode is cut off.")

    def spec(self) -> mb.WorldSpec:
        return mb.WorldSpec(
            sensors={
                "position": mb.SensorSpec(shape=(1,), dtype="float32", low=-1, high=1),
                "beacons": mb.SensorSpec(shape=(2,), dtype="float32", low=0, high=1),
            },
            actions=mb.DiscreteActions(count=2),
        )


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    target = f"{__name__}.world:ReleasedWorldWorld"
    register("released_world", ReleasedWorldConfig, target)
