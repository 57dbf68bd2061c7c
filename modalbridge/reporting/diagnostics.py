"""Diagnostic tables: log file statistics, latent alignment metrics and stage warnings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from ..artifacts.latent_report import LatentCheck
from ..artifacts.results import Result
from .text_table import TextTable

_LATENT_HEADINGS = [
    *("run", "protocol", "after", "latent from"),
    *("retrieval (%)", "chance (%)", "distance", "generation error"),
    *("active dimensions", "state R²"),
]


def build_log_table(runs: Mapping[str, Result]) -> TextTable:
    """Build a row of episode, frame and data loss counts for each of `runs` that read logs."""
    rows = [
        [
            run,
            *(f"{count:,}" for count in (logs.episodes, logs.frames, logs.dropped, logs.gaps)),
            ", ".join(f"{name} {count:,}" for name, count in logs.masked.items()),
            (logs.clock or "the rows")
            + (f", {logs.frames_per_second:.4g} per second" if logs.frames_per_second else ""),
        ]
        for run, result in runs.items()
        if (logs := result.logs)
    ]
    headings = ["run", "episodes", "frames", "dropped", "gaps", "masked", "frames follow"]
    return TextTable("Logs", headings, rows)


def build_unused_array_table(runs: Mapping[str, Result]) -> TextTable:
    """Build a row for each logged array or file that one of `runs` did not read."""
    rows = [[run, name] for run, x in runs.items() if x.logs for name in x.logs.unused]
    return TextTable("Unused arrays in the logs", ["run", "array"], rows)


def build_latent_table(runs: Mapping[str, Result]) -> TextTable:
    """Build a row per run, stage and modality, averaged over seeds and target modalities."""
    rows = [
        [run, result.protocol, stage, *cells]
        for run, result in runs.items()
        for stage in dict.fromkeys(record.stage for record in result.latents)
        for cells in _iter_rows([x.check for x in result.latents if x.stage == stage])
    ]
    return TextTable("Latent check, on held-out episodes", _LATENT_HEADINGS, rows)


def _iter_rows(checks: Sequence[LatentCheck]) -> Iterator[list[str]]:
    for name in dict.fromkeys(source.modality for check in checks for source in check.sources):
        sources = [x for check in checks for x in check.sources if x.modality == name]
        links = [x for check in checks for x in check.links if x.source == name != x.target]
        yield [
            name,
            _format_mean((100 * link.retrieval for link in links), 1),
            _format_mean((100 * link.chance for link in links), 1),
            _format_mean((link.distance for link in links), 3),
            _format_mean((link.generation_error for link in links), 2),
            _format_mean((source.active_dimensions for source in sources), 0),
            _format_mean((source.probe_r2 for source in sources), 2),
        ]


def build_warning_table(runs: Mapping[str, Result]) -> TextTable:
    """Build a row per warning in `runs`, with the latent check warnings first."""
    rows = [
        [run, result.protocol, record.stage, str(record.seed), record.check.warning]
        for run, result in runs.items()
        for record in result.latents
        if record.check.warning
    ]
    rows += [
        [run, result.protocol, warning.stage, str(warning.seed), warning.text]
        for run, result in runs.items()
        for warning in result.warnings
    ]
    headings = ["run", "protocol", "after", "seed", "warning"]
    return TextTable("Warnings", headings, rows, label_count=4, has_messages=True)


def _format_mean(values: Iterable[float | None], decimals: int) -> str:
    numbers = [value for value in values if value is not None]
    return f"{fmean(numbers):.{decimals}f}" if numbers else "-"
