"""The sensor audit's records, and the role of each modality that follows from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import hypot
from statistics import fmean
from typing import Literal

from .scores import CONFIDENCE, SCORES, Score

CONSTANT_METHOD = "constant"
# A drop is negligible below this fraction of the policy's gain over the best constant action.
NEGLIGIBLE_FRACTION = 0.25
# With fewer episodes, equal paired differences can give an interval of zero width by chance.
MIN_EPISODES = 10

Role = Literal["needed", "redundant", "ignored", "removable", "untested", "inconclusive"]


@dataclass(frozen=True)
class PairedScore:
    """A `mean` score, its `drop` from the intact policy's, and the paired standard error."""

    mean: float
    drop: float
    drop_se: float


@dataclass(frozen=True)
class AuditRecord:
    """One seed's ablations of `modality` in the set `test`. Scores are keyed as in result rows.

    Attributes:
        required: Whether the policy cannot act without `modality`.
        intact: The scores with no ablation, on the same `episodes`.
        removed: The scores without `modality`. If it is `required`, those of the safe action, or
            None if there is no safe action.
        swapped: The scores with its observations taken from another episode. None if that changed
            no observation, or left the policy with no usable sensor.
        constant: The scores of the best constant action.
    """

    seed: int
    world: str
    method: str
    test: list[str]
    modality: str
    episodes: int
    required: bool
    intact: dict[str, float]
    removed: dict[str, PairedScore] | None
    swapped: dict[str, PairedScore] | None
    constant: dict[str, PairedScore]


@dataclass(frozen=True)
class Effect:
    """A `mean` score over all seeds, and its `drop` with the 95% interval `low` to `high`."""

    mean: float
    drop: float
    low: float
    high: float


@dataclass(frozen=True)
class AuditSummary:
    """The audit of the set `test` in `world`, pooled over the `episodes` of all seeds.

    `removed`, `swapped` and `roles` are by modality. The other fields are as in `AuditRecord`.
    """

    world: str
    test: list[str]
    score: Score
    episodes: int
    required: list[str]
    intact: float
    constant: Effect
    removed: dict[str, Effect]
    swapped: dict[str, Effect]

    @property
    def roles(self) -> dict[str, Role]:
        """The role of each modality in `test`."""
        return {name: self._infer_role(name) for name in self.test}

    def _is_negligible(self, effect: Effect) -> bool:
        return effect.high <= NEGLIGIBLE_FRACTION * max(self.constant.drop, 0)

    def _is_removable(self, name: str) -> bool:
        return name not in self.required and self._is_negligible(self.removed[name])

    def _infer_role(self, name: str) -> Role:
        if self.episodes < MIN_EPISODES:
            return "inconclusive"
        swapped, is_removable = self.swapped.get(name), self._is_removable(name)
        is_used = swapped is not None and swapped.low > 0
        # Of two modalities, one that suffices alone is informative even if the other dominates it.
        suffices_alone = len(self.test) == 2 and all(map(self._is_removable, self.test))
        if is_removable and (is_used or (suffices_alone and self.constant.low > 0)):
            return "redundant"
        if swapped and not is_used and self._is_negligible(swapped):
            return "ignored"
        if is_removable:
            return "removable"
        # The safe action's score says nothing about what the policy uses.
        if is_used if name in self.required else self.removed[name].low > 0:
            return "needed"
        return "inconclusive" if swapped else "untested"


def summarize_audit(records: Iterable[AuditRecord]) -> list[AuditSummary]:
    """Pool `records` over seeds, into one summary per world and audited set."""
    groups: dict[tuple[str, ...], list[AuditRecord]] = {}
    for record in records:
        groups.setdefault((record.world, *record.test), []).append(record)
    return [_summarize_set(group) for group in groups.values()]


def _summarize_set(records: Sequence[AuditRecord]) -> AuditSummary:
    first, key = records[0], _select_score_key(records)
    seeds = [record for record in records if record.modality == first.modality]
    removed, swapped = {}, {}
    for name in first.test:
        group = [record for record in records if record.modality == name]
        if len(scores := [x.removed[key] for x in group if x.removed]) == len(group):
            removed[name] = _pool_scores(scores, first.episodes)
        if scores := [x.swapped[key] for x in group if x.swapped]:
            swapped[name] = _pool_scores(scores, first.episodes)
    return AuditSummary(
        first.world,
        first.test,
        SCORES[key],
        episodes=first.episodes * len(seeds),
        required=sorted({record.modality for record in records if record.required}),
        intact=fmean(record.intact[key] for record in seeds),
        constant=_pool_scores([record.constant[key] for record in seeds], first.episodes),
        removed=removed,
        swapped=swapped,
    )


def _select_score_key(records: Sequence[AuditRecord]) -> str:
    """Return "win_rate", or "return" if there are no wins or all episodes have the same outcome."""
    if any("win_rate" not in record.intact for record in records):
        return "return"
    ablations = [x for r in records for x in (r.removed, r.swapped, r.constant) if x]
    values = {x.intact["win_rate"] for x in records} | {x["win_rate"].mean for x in ablations}
    return "return" if values in ({0}, {1}) else "win_rate"


def _pool_scores(scores: Sequence[PairedScore], episode_count: int) -> Effect:
    """Average `scores`, one per seed of `episode_count` episodes, with Student's t interval."""
    from scipy.special import stdtrit  # noqa: PLC0415 (loading a result must stay fast)

    quantile = float(stdtrit(max(episode_count - 1, 1) * len(scores), (1 + CONFIDENCE) / 2))
    margin = quantile * hypot(*(score.drop_se for score in scores)) / len(scores)
    drop = fmean(score.drop for score in scores)
    return Effect(fmean(score.mean for score in scores), drop, drop - margin, drop + margin)
