"""The `imitation` protocol."""

from typing import Literal

from pydantic import Field

import modalbridge as mb

from ..config import RefitConfig


class ImitationProtocolConfig(RefitConfig, mb.ImitationConfig):
    """Clone the actions in `data.path` from `train`, and score each `test` subset offline."""

    start: Literal["auto", "latent", "scratch"] = Field(
        default="auto",
        description="The initial encoder: the shared latent's, or random weights. `auto` is "
        "`scratch`, unless the encoder is frozen, refitted or reused.",
    )

    def is_zero_shot(self, recipe: mb.Recipe) -> bool:
        """Return whether a test modality is not in `train`, which keeps the encoder frozen."""
        return not set(recipe.policy_modalities) <= set(self.train)

    def needs_latent(self, recipe: mb.Recipe) -> bool:
        """Return whether `recipe` has settings that only a pretrained encoder can satisfy."""
        is_frozen = self.is_zero_shot(recipe) or not recipe.student.config.encoder_lr_scale
        return bool(is_frozen or self.refit_steps or recipe.encoder_from or recipe.agent_from)

    def check_recipe(self, recipe: mb.Recipe) -> None:
        """Raise `SettingError` if `start` contradicts `recipe`."""
        if self.start == "scratch" and self.needs_latent(recipe):
            problem = "a frozen, refitted or reused encoder must be pretrained. Remove this key."
            raise mb.SettingError("start", problem)


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    """Register the `imitation` protocol."""
    register("imitation", ImitationProtocolConfig, f"{__name__}.protocol:Imitation")
