"""Scores that compare a policy's actions with logged ones, without acting in any world."""

from dataclasses import dataclass
from typing import Any

OFFLINE_CAVEAT = (
    "These are offline measures: they compare the policy's actions with the logged ones on "
    "held-out episodes, and do not show that it succeeds in closed loop."
)


@dataclass(frozen=True)
class OfflineScore:
    """One seed's action error on held-out episodes, in the units of the logged actions.

    Attributes:
        offset: The agent steps from the observation to the predicted action.
        r2: 1 - squared error / variance, both summed over the action's dimensions. It is None for
            discrete actions, which have an `accuracy`, and if the actions never vary.
        fault: The injected fault. Such a score comes from the deployed policy, with `fallback`.
        fault_free: With a fault, the `main_score` of the same replay without it.
        detected: The fraction of the faulty episodes in which the fault was detected.
        false_alarms: The fraction of fault-free observations that were masked.
    """

    seed: int
    method: str
    train: list[str]
    test: list[str]
    episodes: int
    frames: int
    offset: int = 0
    r2: float | None = None
    rmse: float | None = None
    mae: float | None = None
    accuracy: float | None = None
    fault: dict[str, Any] | None = None
    fallback: bool = True
    fault_free: float | None = None
    detected: float | None = None
    false_alarms: float | None = None

    @property
    def main_score(self) -> float | None:
        """`accuracy` for discrete actions, and otherwise `r2`."""
        return self.r2 if self.accuracy is None else self.accuracy
