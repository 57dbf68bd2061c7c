"""A study's `[[published]]` tables."""

from typing import Literal

from pydantic import Field

from .models import Config


class PublishedScore(Config):
    """A published score, reported beside the study's result for the same `variation` and `test`."""

    variation: str
    method: str | None = Field(default=None, description="Name of the control, if it is one.")
    test: list[str]
    score: Literal["win_rate", "return", "discounted_return", "reward_per_step"]
    mean: float
    sd: float | None = Field(default=None, ge=0)
