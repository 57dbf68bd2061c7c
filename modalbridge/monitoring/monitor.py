"""The facade through which a stage reaches progress bars, callbacks and checkpoints."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy

from rich.console import Console

from ..nn.layers import use_torch_seed
from ..nn.state import Stateful
from ..utils.errors import RunStopped
from .checkpoints import Checkpoints
from .metrics import Callback, MetricsEvent
from .progress import show_progress_bar

logger = logging.getLogger(__name__)


class Monitor(Stateful):
    """Shows progress on stderr, and passes metrics and loop state to callbacks and checkpoints.

    Args:
        label: Prefix of every progress bar and message.
        progress: Whether to show bars and messages. Warnings always go to `logging`.
        checkpoints: The stage's checkpoints. If None, metrics and state are not saved.
    """

    state_attributes = ()

    def __init__(
        self, label: str = "", *, progress: bool = True, checkpoints: Checkpoints | None = None
    ) -> None:
        self._label, self._suffix, self.checkpoints = label, "", checkpoints
        self._console = Console(stderr=True, quiet=not progress, markup=False, highlight=False)
        self._record_metrics = checkpoints.log_metrics if checkpoints else None
        self._callbacks: list[tuple[Callback, str, int | None]] = []

    def with_callback(self, callback: Callback | None, stage: str, seed: int | None) -> Monitor:
        """Return a monitor that also sends events for `stage` and `seed` to `callback`, if any."""
        if callback is None:
            return self
        monitor = copy(self)
        monitor._callbacks = [*self._callbacks, (callback, stage, seed)]
        return monitor

    def with_suffix(self, suffix: str) -> Monitor:
        """Return a copy that appends `suffix` to the name of each progress bar."""
        monitor = copy(self)
        monitor._suffix = f" {suffix}"
        return monitor

    def without_checkpoints(self) -> Monitor:
        """Return a copy that saves no checkpoints but still logs metrics."""
        monitor = copy(self)
        monitor.checkpoints = None
        return monitor

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record `metrics` at `step` in the stage's log, and send them to the callbacks."""
        if metrics:
            if self._record_metrics:
                self._record_metrics(step, metrics)
            self.notify_callbacks(step, metrics)

    def notify_callbacks(
        self, step: int, metrics: Mapping[str, float], cached: bool = False
    ) -> None:
        """Send `metrics` at `step` to the callbacks, and raise RunStopped if one returns False."""
        for callback, stage, seed in self._callbacks:
            values = {name: float(value) for name, value in metrics.items()}
            with use_torch_seed(step):  # So that its random draws leave the training's unchanged.
                result = callback(MetricsEvent(stage, int(step), values, seed, cached))
            if result is not None and not result:
                raise RunStopped(f"The callback stopped the stage {stage!r} at step {step:,}.")

    def show_message(self, text: str) -> None:
        """Print `text` to stderr, unless progress is disabled."""
        self._console.print(f"{self._label}{text}")

    def warn(self, text: str) -> None:
        """Log `text` as a warning, after the label."""
        logger.warning("%s%s", self._label and f"{self._label.strip()}: ", text)

    def record_warning(self, text: str) -> None:
        """Log `text` as a warning. In a cached stage, also keep it for the run's results."""
        if self.checkpoints:
            self.checkpoints.add_warning(text)
        else:
            self.warn(text)

    @property
    def resumes(self) -> bool:
        """Whether the next loop resumes from a checkpoint."""
        return bool(self.checkpoints and self.checkpoints.resumes_next)

    def resumable(
        self,
        unfinished: Callable[[], bool],
        *,
        made: object = None,
        working: object = None,
        on_resume: Callable[[], None] = lambda: None,
    ) -> Iterator[None]:
        """Yield once per loop iteration. In a cached stage, resume from the last checkpoint.

        `made`, `working` and torch's random state are restored in place.

        Args:
            unfinished: The loop condition.
            made: The loop's outputs, which the code after it needs.
            working: All other state that the loop mutates.
            on_resume: Called after an unfinished loop is restored.
        """
        if self.checkpoints:
            yield from self.checkpoints.run_loop(unfinished, made, working, on_resume)
        else:
            while unfinished():
                yield

    @contextmanager
    def show_progress(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        """Show a progress bar `name`, and yield a function that sets its count out of `total`."""
        last_percent = 0

        def update_progress(completed: int) -> None:
            nonlocal last_percent
            update_bar(completed)
            if (percent := min(100 * completed // max(total, 1), 100)) > last_percent:
                last_percent = percent
                self.notify_callbacks(completed, {"progress": percent / 100})

        label = f"{self._label}{name}{self._suffix}"
        with show_progress_bar(self._console, label, total) as update_bar:
            yield update_progress


SILENT = Monitor(progress=False)
