"""The base config of protocols that evaluate on any subset of modalities."""

from collections.abc import Collection
from contextlib import suppress
from itertools import combinations
from typing import Any, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

import modalbridge as mb

MAX_MODALITIES_FOR_ALL = 10


class TransferConfig(mb.ProtocolConfig):
    """A protocol config with `test`, the modality subsets to evaluate on."""

    test: list[mb.Subset] | Literal["all"] = Field(
        description='Modality subsets to evaluate on, or "all" for every non-empty subset.'
    )

    @field_validator("test", mode="wrap")
    @classmethod
    def _validate_test(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Replace pydantic's errors for each union member with a single message."""
        with suppress(ValidationError):
            if value or value is None:
                return handler(value)
        raise ValueError(
            'expected "all" or lists of modality names, such as [["sound"], ["image"]]'
        )

    def get_test_sets(self, modalities: Collection[str]) -> list[list[str]]:
        """Return `test`, with "all" expanded to every non-empty subset of `modalities`."""
        if self.test != "all":
            return self.test
        sizes = range(1, len(modalities) + 1)
        return [list(subset) for size in sizes for subset in combinations(sorted(modalities), size)]

    def check_refit_targets(self, modalities: Collection[str]) -> None:
        """Raise SettingError if `train` contains all `modalities`, leaving none to refit."""
        if set(self.train) == set(modalities):
            problem = "lists all modalities, so none can be refitted. Omit one."
            raise mb.SettingError("train", problem)

    def check(self, modalities: Collection[str]) -> None:
        """Raise SettingError unless `test` lists distinct subsets of `modalities`."""
        super().check(modalities)
        if self.test == "all" and len(modalities) > MAX_MODALITIES_FOR_ALL:
            count = 2 ** len(modalities) - 1
            problem = f'"all" expands to {count:,} subsets. List them explicitly.'
            raise mb.SettingError("test", problem)
        tests = self.get_test_sets(modalities)
        for subset in tests:
            self.check_subset("test", subset, modalities)
        if len(set(map(frozenset, tests))) < len(tests):
            problem = "a modality subset is listed twice. Remove the duplicate."
            raise mb.SettingError("test", problem)


class RefitConfig(TransferConfig):
    """A protocol config with an optional refit of the encoder on the pairs."""

    refit_steps: int = Field(
        default=0, ge=0, le=10**10, description="Gradient steps aligning other latents to `train`."
    )
    refit_rate: float = Field(default=1e-3, gt=0, le=1, description="Peak refit learning rate.")

    def check(self, modalities: Collection[str]) -> None:
        """Also require one of `modalities` outside `train` if `refit_steps` is set."""
        super().check(modalities)
        if self.refit_steps:
            self.check_refit_targets(modalities)
