"""Command-line options that all benchmarks share."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]


class BenchmarkError(Exception):
    """A benchmark failure that is printed without a traceback."""


@dataclass(frozen=True)
class Options:
    """The parsed command-line flags. See `python -m benchmarks --help`."""

    size: float = 1
    repeats: int | None = None
    threads: int | None = None
    scores: bool = False
    only: str | None = None
    run: Path | None = None
    data: Path | None = None
    cache: Path = ROOT / ".benchmark_cache"

    def scale_count(self, count: int, minimum: int = 1) -> int:
        """Return `count` times `size`, rounded and at least `minimum`."""
        return max(round(count * self.size), minimum)
