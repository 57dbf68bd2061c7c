"""The `joint` protocol."""

from collections.abc import Collection
from typing import ClassVar, Literal

from pydantic import Field

import modalbridge as mb

from ..config import TransferConfig


class JointConfig(TransferConfig):
    """Train a memory and an agent jointly, on a frozen encoder or on raw sensors."""

    test: list[mb.Subset] | Literal["all"] | None = Field(  # type: ignore[assignment]
        default=None, description='Modality subsets to evaluate on, or "all". Default: `train`.'
    )
    pretrain: bool = Field(default=False, description="Pretrain the memory on the pairs.")

    uses_encoder: ClassVar[bool | None] = None
    needs_memory: ClassVar[bool] = True
    trains_jointly: ClassVar[bool] = True

    @property
    def pretrains_memory(self) -> bool:
        """Whether the memory is pretrained before joint training."""
        return self.pretrain

    def get_test_sets(self, modalities: Collection[str]) -> list[list[str]]:
        """Return the test subsets of `modalities`, or `[train]` if `test` is unset."""
        return super().get_test_sets(modalities) if self.test else [self.train]

    def check_recipe(self, recipe: mb.Recipe) -> None:
        """Raise SettingError if the policy of `recipe` cannot act on a test subset."""
        for test in self.get_test_sets(recipe.modalities):
            recipe.check_test("test", test)


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    """Register the `joint` protocol."""
    register("joint", JointConfig, f"{__name__}.protocol:Joint")
