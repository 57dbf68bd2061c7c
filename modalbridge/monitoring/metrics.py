"""Metrics: their callback interface, their running means and their log files."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..artifacts.results import LIVE_METRICS
from ..nn.state import Stateful


@dataclass(frozen=True)
class MetricsEvent:
    """What a `callback` receives: the `metrics` of `stage` at `step`.

    Attributes:
        stage: The stage's name, such as "data", "encoder", "agent" or "evaluate".
        step: Pairs, gradient steps, agent steps or episodes completed in that stage.
        metrics: Values by name. Every stage reports `progress`, from 0 to 1, once per percent.
        seed: The run's seed, or None for a stage function that takes none.
        cached: Whether the metrics are replayed from the stage cache.
    """

    stage: str
    step: int
    metrics: Mapping[str, float]
    seed: int | None = None
    cached: bool = False


type Callback = Callable[[MetricsEvent], bool | None]
"""Receives each event. Returning False raises `RunStopped`; any exception also stops the run."""


class MetricsLog:
    """Writes a running seed's metrics to `directory`, as JSON Lines and TensorBoard events."""

    def __init__(self, directory: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # noqa: PLC0415 (slow to import)

        directory.mkdir(exist_ok=True)
        for stale in (directory / "tensorboard").glob("events.out.tfevents.*"):
            stale.unlink()
        # With the default `max_queue` of 10, `write` blocks until the writer thread gets the GIL.
        self._writer = SummaryWriter(str(directory / "tensorboard"), max_queue=10**4, flush_secs=10)
        self._file = (directory / LIVE_METRICS).open("w", buffering=1)

    def write(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        """Append the `metrics` of `stage` at `step` to both outputs."""
        self._file.write(json.dumps({"stage": stage, "step": step, **metrics}) + "\n")
        for name, value in metrics.items():
            self._writer.add_scalar(f"{stage}/{name}", value, step)

    def close(self) -> None:
        """Flush and close both outputs."""
        self._file.close()
        self._writer.close()


class MetricAverager(Stateful):
    """Accumulates running means of named metrics."""

    state_attributes = ("_sums",)

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, int]] = {}

    def add(self, values: Mapping[str, float]) -> None:
        """Add one sample of each metric in `values`."""
        for name, value in values.items():
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = total + value, count + 1

    def pop_means(self) -> dict[str, float]:
        """Return the mean of each metric since the previous call, and reset the sums."""
        sums, self._sums = self._sums, {}
        return {name: total / count for name, (total, count) in sums.items()}
