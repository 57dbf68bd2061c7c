"""The result records that a run writes to `results.json`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, singledispatch
from math import sqrt
from operator import attrgetter, itemgetter
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, cast

from pydantic import TypeAdapter
from pydantic_core import to_json

from ..utils.errors import InputError
from ..utils.formats import CORRUPT_FILE_ERRORS, RUN_FORMAT, NewerFormatError, read_versioned_json
from .audit import AuditRecord, AuditSummary, summarize_audit
from .latent_report import LatentCheck
from .offline_scores import OfflineScore
from .scores import SCORES, ResultRow, Score, fill_missing_win_rates, filter_fault_free_rows

RESULTS = "results.json"
# LIVE_METRICS is renamed to METRICS when the seed's results are saved, so the two always match.
METRICS, LIVE_METRICS = "metrics.jsonl", "metrics-live.jsonl"

_get_adapter = cache(TypeAdapter)  # Building the schema takes longer than loading a file.


@singledispatch
def render_notebook_html(result: object) -> str | None:
    """Return the notebook view of `result`. The reporting package registers the views."""
    return None


@dataclass(frozen=True)
class Episode:
    """One episode: its reset `seed`, its length in env steps (`frames`) and its returns.

    `won` is None if the environment has no win condition.
    """

    seed: int
    frames: int
    total_reward: float
    discounted_reward: float
    won: bool | None


@dataclass(frozen=True)
class Detection:
    """Fault detection metrics of one evaluation condition.

    Attributes:
        detected: Fraction of the episodes with a fault in which the observation was masked.
        detection_delay: Mean number of env steps from fault onset to masking.
        false_alarms: Fraction of fault-free observations that were masked.
    """

    detected: float | None
    detection_delay: float | None
    false_alarms: float | None


@dataclass(frozen=True)
class StageRecord:
    """Wall-clock duration of the stage `name` for one seed, and whether it was a cache hit."""

    seed: int
    name: str
    seconds: float
    cached: bool


@dataclass(frozen=True)
class LatentRecord:
    """The latent check of the encoder that `stage` produced for `seed`."""

    seed: int
    stage: str
    check: LatentCheck


@dataclass(frozen=True)
class WarningRecord:
    """A warning that `stage` emitted for `seed`."""

    seed: int
    stage: str
    text: str


@dataclass(frozen=True)
class Curve:
    """The metric `name` as (x, y) `points`, with x-axis label `along`. y is None without data."""

    seed: int
    name: str
    along: str
    points: list[tuple[float, float | None]]


@dataclass
class LogSummary:
    """Statistics of an offline dataset that was converted to pairs.

    Attributes:
        frames: Number of time steps converted to pairs.
        dropped: Number of time steps dropped because they had no modality or no timestamp.
        gaps: Number of converted time steps that follow a timestamp discontinuity.
        masked: Number of converted time steps in which each modality is missing.
        lossy: Sensors that were stored as JPEG.
        sentinels: Number of masked sentinel values, such as -9999, of each modality that has any.
        conflicts: Arrays that mark episode boundaries which another array lacks.
        unused: Arrays and files that were not read.
    """

    episodes: int = 0
    frames: int = 0
    dropped: int = 0
    gaps: int = 0
    masked: dict[str, int] = field(default_factory=dict)
    clock: str | None = None
    frames_per_second: float | None = None
    lossy: list[str] = field(default_factory=list)
    sentinels: dict[str, int] = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def summarize_episodes(episodes: Sequence[Episode], **labels: Any) -> dict[str, Any]:
    """Return a result row of `labels` and the unweighted mean of each score over `episodes`.

    With several episodes, each reward score also has its standard error.
    """
    wins = [episode.won for episode in episodes if episode.won is not None]
    rewards = {
        "return": [episode.total_reward for episode in episodes],
        "discounted_return": [episode.discounted_reward for episode in episodes],
        "reward_per_step": [episode.total_reward / episode.frames for episode in episodes],
    }
    row = {**labels, "episodes": len(episodes)} | {key: fmean(x) for key, x in rewards.items()}
    row["win_rate"] = fmean(wins) if wins else None
    if len(episodes) > 1:
        row |= {SCORES[key].error_key: stdev(x) / sqrt(len(x)) for key, x in rewards.items()}
    return row


@dataclass
class SeedResult:
    """The outputs of one seed. Its `bytes` fields are serialized safetensors files."""

    seed: int
    rows: list[ResultRow] = field(default_factory=list)
    stages: list[StageRecord] = field(default_factory=list)
    latents: list[LatentRecord] = field(default_factory=list)
    episodes: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[WarningRecord] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    logs: LogSummary | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    policy: bytes | None = None
    encoder: bytes | None = None
    audit: list[AuditRecord] = field(default_factory=list)
    constant_rows: list[ResultRow] = field(default_factory=list)
    offline_scores: list[OfflineScore] = field(default_factory=list)
    training_state: bytes | None = None
    files_read: dict[str, str] = field(default_factory=dict)
    """The version of each file that the seed's plugins read, by absolute path."""


@dataclass
class Result:
    """The results of all seeds of a run, whose output directory is `folder`.

    `rows` has one entry per seed, task and evaluation condition. `environment` records library
    versions and hardware. The sensor audit has its records in `audit`, and the rows of the best
    constant action in `constant_rows`.
    """

    folder: Path
    recipe_hash: str
    code_hash: str
    seeds: list[int]
    environment: dict[str, Any]
    rows: list[ResultRow] = field(default_factory=list)
    stages: list[StageRecord] = field(default_factory=list)
    latents: list[LatentRecord] = field(default_factory=list)
    warnings: list[WarningRecord] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    logs: LogSummary | None = None
    other_environments: dict[int, dict[str, Any]] = field(default_factory=dict)
    """System information by seed, for seeds on which it differs from `environment`."""
    audit: list[AuditRecord] = field(default_factory=list)
    constant_rows: list[ResultRow] = field(default_factory=list)
    offline_scores: list[OfflineScore] = field(default_factory=list)
    """Action errors on held-out logs, which involve no world."""

    @classmethod
    def load(cls, folder: str | Path) -> Result:
        """Load `results.json` from the run output directory `folder`.

        Raises:
            InputError: The file is missing, is corrupt or has a newer format version.
        """
        path = Path(folder, RESULTS)
        try:
            fields = read_versioned_json(path, RUN_FORMAT)
            adapter: TypeAdapter[Result] = _get_adapter(cast(type, cls))
            return adapter.validate_python({**fields, "folder": folder})
        except NewerFormatError:
            raise
        except CORRUPT_FILE_ERRORS:
            hint = "Pass the output directory of `modalbridge run`."
            raise InputError(f"Cannot load {path}: missing or corrupt. {hint}") from None

    @property
    def identity(self) -> str:
        """An identifier that two runs share only if `recipe_hash` and `code_hash` both match."""
        return f"{self.recipe_hash}-{self.code_hash}"

    @property
    def protocol(self) -> str:
        """The protocol name, or "-" if `rows` is empty."""
        return str(self.rows[0]["protocol"]) if self.rows else "-"

    @property
    def fault_free_rows(self) -> list[ResultRow]:
        """The rows evaluated without fault injection."""
        return filter_fault_free_rows(self.rows)

    @property
    def main_score(self) -> Score:
        """The headline metric: win rate if every row has one, otherwise the episode return."""
        has_wins = self.rows and all(row["win_rate"] is not None for row in self.rows)
        return SCORES["win_rate" if has_wins else "return"]

    @property
    def has_finished_seeds(self) -> bool:
        """Whether any seed has recorded rows or stages."""
        return bool(self.rows or self.stages)

    @property
    def finished_seeds(self) -> list[int]:
        """The seeds that this run trained. Empty for a result of `evaluate_run`."""
        return list(dict.fromkeys(stage.seed for stage in self.stages))

    def summarize_audit(self) -> list[AuditSummary]:
        """Return the sensor audit of each task and audited set, with `roles` by modality."""
        return summarize_audit(self.audit)

    def replace_seed(self, new: SeedResult) -> None:
        """Replace all records of `new.seed` with those in `new`, keeping the order of `seeds`."""
        indices = {seed: index for index, seed in enumerate(self.seeds)}

        def merge_records[T](
            existing: list[T], added: list[T], get_seed: Callable[[T], int] = attrgetter("seed")
        ) -> list[T]:
            records = [record for record in existing if get_seed(record) != new.seed] + added
            return sorted(records, key=lambda record: indices[get_seed(record)])

        if new.environment and not set(self.finished_seeds) - {new.seed}:
            self.environment = new.environment
        self.other_environments.pop(new.seed, None)
        if new.environment not in ({}, self.environment):
            self.other_environments[new.seed] = new.environment
        self.rows = merge_records(self.rows, new.rows, itemgetter("seed"))
        self.constant_rows = merge_records(
            self.constant_rows, new.constant_rows, itemgetter("seed")
        )
        fill_missing_win_rates(self.rows + self.constant_rows)
        self.audit = merge_records(self.audit, new.audit)
        self.offline_scores = merge_records(self.offline_scores, new.offline_scores)
        self.stages = merge_records(self.stages, new.stages)
        self.latents = merge_records(self.latents, new.latents)
        self.warnings = merge_records(self.warnings, new.warnings)
        self.curves = merge_records(self.curves, new.curves)
        self.logs = new.logs or self.logs

    def to_json(self) -> str:
        """Serialize every field except `folder`, in the format of `results.json`."""
        fields = {key: value for key, value in vars(self).items() if key != "folder"}
        return to_json({"format": RUN_FORMAT, **fields}, indent=1).decode() + "\n"

    def _repr_html_(self) -> str | None:
        return render_notebook_html(self)
