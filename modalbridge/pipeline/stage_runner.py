"""Runs one seed's stages through the stage cache, recording their durations and metrics."""

import json
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..artifacts.dependencies import DependencyTracker
from ..artifacts.results import SeedResult, StageRecord, WarningRecord
from ..artifacts.stage_cache import StageCache, Stored, compute_digest, get_base_name, load_manifest
from ..monitoring.checkpoints import Checkpoints, MetricsRecord
from ..monitoring.metrics import Callback, MetricsLog
from ..monitoring.monitor import Monitor
from ..utils.errors import TrainingError
from .stage_inputs import Stage

StageBuilder = Callable[[Path, Monitor], None]
_LOG_FILE = "log.json"


@dataclass(frozen=True)
class CustomStage(Stage):
    """A protocol's own stage: its declared `inputs`, and a `builder` keyed by its source code."""

    inputs: Mapping[str, Any]
    builder: Stored[StageBuilder]

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Call `builder` with `directory` and `monitor`."""
        self.builder.value(directory, monitor)


@dataclass(frozen=True)
class StoredStage(Stored[Path]):
    """A stage's directory and cache key, its logged `records`, and whether it was `cached`."""

    records: list[MetricsRecord]
    cached: bool


@dataclass(frozen=True)
class StageRunner:
    """Runs stages through `cache`, and appends their timings and warnings to `result`."""

    result: SeedResult
    cache: StageCache
    tracker: DependencyTracker
    metrics: MetricsLog
    progress: bool
    callback: Callback | None = None

    def run_stage(self, name: str, stage: Stage, skip: Collection[str] = ()) -> StoredStage:
        """Return the output of `stage`, which is built under `name` on a cache miss.

        Cached files with the suffixes in `skip` are not verified.
        """
        directory, record = self._fetch_stage(name, stage, skip)
        log = json.loads((directory / _LOG_FILE).read_bytes())
        if record.cached:
            monitor = self.create_monitor(name)
            monitor.show_message(f"{name}: reused")
            for step, values in log["records"]:
                self.metrics.write(name, step, values)
                monitor.notify_callbacks(step, values, cached=True)
        self.result.warnings += [WarningRecord(record.seed, name, text) for text in log["warnings"]]
        self.result.stages.append(record)
        manifest = load_manifest(directory)
        self.result.files_read.update(manifest.dependencies.files)
        # The same inputs give another output if a dependency has changed, so the key covers both.
        outputs = {file: value for file, value in manifest.files.items() if file != _LOG_FILE}
        key = compute_digest([get_base_name(directory), outputs])
        return StoredStage(directory, key, log["records"], record.cached)

    def run_array_stage(self, name: str, stage: Stage) -> tuple[StoredStage, Callable[[], None]]:
        """Like `run_stage`, but defer verifying large `.npy` files, which a rerun may not read.

        Returns:
            The stage, and a function that verifies its arrays. Call it before reading any array.
        """
        stored = self.run_stage(name, stage, skip=[".npy"])
        index = len(self.result.stages) - 1

        def verify_arrays() -> None:
            if stored.cached and not (record := self._fetch_stage(name, stage)[1]).cached:
                self.result.stages[index] = record

        return stored, verify_arrays

    def record_warnings(self, name: str, texts: Iterable[str]) -> None:
        """Log each of `texts`, and add it to the result as a warning of the stage `name`."""
        for text in texts:
            self.create_monitor(name).warn(text)
            self.result.warnings.append(WarningRecord(self.result.seed, name, text))

    def _fetch_stage(
        self, name: str, stage: Stage, skip: Collection[str] = ()
    ) -> tuple[Path, StageRecord]:
        start_time, build = time.perf_counter(), partial(self._build_stage, name, stage)

        def show_change(change: str) -> None:
            self.create_monitor(name).show_message(f"{name}: recomputing, because {change}")

        inputs = stage.describe_inputs()
        path, cached = self.cache.get_or_build(name, inputs, build, skip, self.tracker, show_change)
        return path, StageRecord(self.result.seed, name, time.perf_counter() - start_time, cached)

    def _build_stage(self, name: str, stage: Stage, directory: Path) -> None:
        monitor = self.create_monitor(name)
        checkpoints = Checkpoints(directory, partial(self.metrics.write, name), monitor.warn)
        if checkpoints.has_any:
            monitor.show_message(f"{name}: resuming from the last checkpoint")
        try:
            stage.build(directory, self.create_monitor(name, checkpoints))
        except TrainingError as error:
            if (latest := checkpoints.latest) is None:
                raise
            raise TrainingError(f"{error} The last good checkpoint is {latest}") from None
        log = {"records": checkpoints.records, "warnings": checkpoints.warnings}
        (directory / _LOG_FILE).write_text(json.dumps(log))

    def create_monitor(self, name: str, checkpoints: Checkpoints | None = None) -> Monitor:
        """Create a monitor that sends the events of the stage `name` to the callback."""
        seed = self.result.seed
        monitor = Monitor(f"seed {seed} ", progress=self.progress, checkpoints=checkpoints)
        return monitor.with_callback(self.callback, name, seed)
