"""The `pixel_control` memory."""

from collections.abc import Mapping

from pydantic import Field

import modalbridge as mb

from ..config import AuxiliaryConfig, Weight, require_raw_sensors

LEVELS, MAX_ACTIONS = 3, 256


class PixelControlConfig(AuxiliaryConfig):
    """Auxiliary Q-learning of the pixel change that each action causes in each image cell."""

    weight: Weight = Field(default=0.1, description="Auxiliary loss weight. The agent's is 1.")
    images: mb.Subset = Field(default=["image"], description="Names of the image modalities.")
    cell: int = Field(default=4, ge=1, le=256, description="Cell side, in resized pixels.")
    discount: float = Field(default=0.9, ge=0, le=1, description="Discount factor per agent step.")

    def check(self, sensors: Mapping[str, mb.SensorSpec], actions: mb.ActionSpec) -> None:
        """Validate `images` against `sensors`, and limit `actions` to MAX_ACTIONS."""
        require_raw_sensors(sensors)
        for name in self.images:
            if name not in sensors:
                hint = mb.suggest_name(name, sensors)
                raise mb.SettingError("images", f"the agent does not train on {name!r}. {hint}")
            if sensors[name].sample_rate or len(sensors[name].shape) not in (2, 3):
                raise mb.SettingError("images", f"{name!r} is not an image. Remove it.")
        if (action_count := self.count_actions(actions)) > MAX_ACTIONS:
            raise mb.SettingError(
                "type",
                f"pixel_control supports at most {MAX_ACTIONS} actions, got {action_count} (with "
                f"{LEVELS} bins per continuous dimension). Use another memory.",
            )

    @staticmethod
    def count_actions(actions: mb.ActionSpec) -> int:
        """Count the discrete `actions`, binning each continuous dimension into LEVELS values."""
        if isinstance(actions, mb.DiscreteActions):
            return actions.count
        return int(LEVELS ** len(actions.low))


@mb.hookimpl
def register_memories(register: mb.Register) -> None:
    """Register the `pixel_control` memory."""
    register("pixel_control", PixelControlConfig, f"{__name__}.memory:PixelControl")
