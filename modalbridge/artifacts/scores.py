"""Evaluation metrics, and helpers that filter and group result rows."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, TypedDict

from pydantic import ConfigDict

CONFIDENCE = 0.95

_RequiredKeys = TypedDict(
    "_RequiredKeys",
    {
        "seed": int,
        "protocol": str,
        "world": str,
        "method": str,
        "train": list[str],
        "test": list[str],
        "fault": dict[str, Any] | None,
        "episodes": int,
        "return": float | None,
        "discounted_return": float | None,
        "reward_per_step": float | None,
        "win_rate": float | None,
    },
)


class ResultRow(_RequiredKeys, total=False):
    """One seed's scores in one condition. Rows with a fault also have the keys of `Detection`."""

    __pydantic_config__ = ConfigDict(extra="allow", strict=True)  # type: ignore[misc]
    discount: float
    fallback: bool
    survivors: list[str]
    normalised: float
    return_se: float
    discounted_return_se: float
    reward_per_step_se: float
    normalised_se: float
    action: int | list[float]
    """The world action of a row in `Result.constant_rows`."""
    test_sensor_frames: int
    labeled_frames: int
    caveats: dict[str, str]
    """Texts by kind: "identical_episodes", "shared_sensor", "not_zero_shot" or "missing_wins"."""


@dataclass(frozen=True)
class Score:
    """The metric at `key` in a result row. It is multiplied by `scale` for display."""

    key: str
    name: str
    unit: str
    scale: int
    decimals: int

    @property
    def error_key(self) -> str:
        """The row key of this score's standard error over episodes."""
        return f"{self.key}_se"

    @property
    def short_name(self) -> str:
        """`name`, followed by `unit` only for a percentage."""
        return f"{self.name} {self.unit}" if self.scale == 100 else self.name

    def collect_values(self, rows: Iterable[Mapping[str, Any]]) -> list[float]:
        """Return this score from each of `rows` that has it."""
        return [row[self.key] for row in rows if row.get(self.key) is not None]

    def format_value(self, mean: float, sd: float | None = None) -> str:
        """Format `mean` in display units, as "mean ± sd" if the standard deviation is passed.

        Except for percentages, at least two significant digits are shown at any magnitude.
        """
        values = [mean] if sd is None else [mean, sd]
        magnitude, style = max(map(abs, values)), f".{self.decimals}f"
        if self.scale == 1 and 0 < magnitude < 10 ** (1 - self.decimals):
            style = ".3g"
        elif magnitude >= 1e6:
            style = ".0f" if magnitude < 1e12 else ".6g"
        return " ± ".join(f"{value * self.scale:z{style}}" for value in values)

    def format_seed_scores(self, values: Sequence[float], spread: bool = True) -> str:
        """Format the mean of per-seed `values`, with their standard deviation if `spread`."""
        if not values:
            return "-"
        sd = stdev(values) if spread and len(values) > 1 else None
        return self.format_value(fmean(values), sd)


SCORES = {
    score.key: score
    for score in (
        Score("win_rate", "wins", "(%)", 100, 1),
        Score("return", "return", "per episode", 1, 2),
        Score("discounted_return", "discounted", "return", 1, 2),
        Score("reward_per_step", "reward", "per frame", 1, 3),
        Score("normalised", "normalised", "(%)", 100, 1),
        Score("capped_mean", "capped mean", "(%)", 100, 1),
        Score("median", "median", "(%)", 100, 1),
    )
}


def fill_missing_win_rates(rows: Sequence[Any]) -> None:
    """Set a missing win rate in `rows` to 0 if another row shows that the world reports wins.

    An env may have its win key only in the episodes that are won.
    """
    worlds = {row["world"] for row in rows if row["win_rate"] is not None}
    for row in rows:
        if row["world"] in worlds and row.get("caveats", {}).pop("missing_wins", None):
            row["win_rate"] = 0.0
            if not row["caveats"]:
                del row["caveats"]


def list_caveats(rows: Iterable[ResultRow]) -> list[str]:
    """Return the distinct caveat texts of `rows`."""
    return list(dict.fromkeys(text for row in rows for text in row.get("caveats", {}).values()))


def filter_fault_free_rows(rows: Iterable[ResultRow]) -> list[ResultRow]:
    """Return the `rows` that were evaluated without fault injection."""
    return [row for row in rows if row["fault"] is None]


def group_rows_by_condition(rows: Iterable[ResultRow]) -> list[list[ResultRow]]:
    """Group `rows` by evaluation condition, so that rows in a group differ only in seed."""
    groups: dict[str, list[ResultRow]] = {}
    for row in rows:
        keys = "world", "protocol", "method", "train", "test", "fault", "fallback"
        groups.setdefault(json.dumps([row.get(key) for key in keys]), []).append(row)
    return list(groups.values())
