"""The `probe` protocol."""

from typing import Annotated, ClassVar

from pydantic import Field

import modalbridge as mb


class ProbeConfig(mb.ProtocolConfig):
    """Pretrain and freeze a memory, then decode an occluded object's position from its state."""

    sensor: str = Field(
        default="object", description="Target sensor: [cell index, env steps since last visible]."
    )
    pairs: int = Field(
        default=300_000, ge=100, le=10**7, description="Env steps: 3:1:1 train, validation, test."
    )
    steps: mb.Steps = Field(default=3_000, description="Gradient steps of the decoder.")
    hidden: mb.Layers = Field(default=[128], description="Hidden layer sizes of the decoder.")
    unseen: list[Annotated[int, Field(ge=0)]] = Field(
        default=[0, 1, 2, 5, 10, 20], min_length=1, description="Occlusion lengths, in env steps."
    )

    uses_encoder: ClassVar[bool | None] = None
    uses_agent: ClassVar[bool] = False
    needs_memory: ClassVar[bool] = True

    # ClassVar removes these inherited settings, which apply only to a policy.
    episodes: ClassVar[int] = 0  # type: ignore[misc]
    discount: ClassVar[float] = 1  # type: ignore[misc]
    controls: ClassVar[bool] = False  # type: ignore[misc]

    def check_recipe(self, recipe: mb.Recipe) -> None:
        """Require a target `sensor` that no modality of `recipe` reads, and no action repeat."""
        spec = recipe.sensors.get(self.sensor)
        if spec is None or spec.shape != (2,) or "int" not in spec.dtype:
            raise mb.SettingError(
                "sensor",
                f"the world has no integer sensor {self.sensor!r} of shape [2]. Name a sensor of "
                "[cell index from 0, env steps since last visible or -1 if never].",
            )
        if self.sensor in map(recipe.get_sensor_name, recipe.policy_modalities):
            raise mb.SettingError("sensor", "a modality reads the probe target. Remove it.")
        if recipe.world.config.action_repeat > 1:
            raise mb.SettingError("type", "probe labels each env step. Set world.action_repeat=1.")


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    """Register the `probe` protocol."""
    register("probe", ProbeConfig, f"{__name__}.protocol:Probe")
