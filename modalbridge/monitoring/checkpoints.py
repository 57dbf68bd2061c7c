"""Checkpoints of an unfinished stage: one file per resumable loop, numbered in call order."""

import math
import os
import pickle
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch

from ..artifacts.stage_cache import CHECKPOINTS, get_checkpoint_path, list_checkpoint_files
from ..nn.devices import get_training_device
from ..nn.state import StateEncoder, StateMismatchError, restore_state
from ..utils.errors import InputError, TrainingError
from ..utils.files import open_atomically, sync_file

# Including the time to save, a killed process loses under a minute of work.
DEFAULT_INTERVAL_SECONDS = 40
INTERVAL_ENV_VAR = "MODALBRIDGE_CHECKPOINT_SECONDS"

MetricsRecord = tuple[int, dict[str, float]]


def get_checkpoint_interval() -> float:
    """Return the seconds between checkpoints: MODALBRIDGE_CHECKPOINT_SECONDS, or 40 if unset."""
    text = os.environ.get(INTERVAL_ENV_VAR) or DEFAULT_INTERVAL_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InputError(f"{INTERVAL_ENV_VAR} must be a number of seconds >= 0, got {text!r}.")
    return seconds


class Checkpoints:
    """Saves and restores the loops of the stage in `directory`.

    A resumed stage reruns from its start, and each loop skips to its checkpoint, so `records` and
    `warnings` are saved too. `on_record` receives each metrics record once, in order.
    """

    def __init__(
        self,
        directory: Path,
        on_record: Callable[[int, Mapping[str, float]], None],
        on_warning: Callable[[str], None],
    ) -> None:
        self.records: list[MetricsRecord] = []
        self.warnings: list[str] = []
        self._directory, self._on_record, self._on_warning = directory, on_record, on_warning
        self._interval, self._saved_at = get_checkpoint_interval(), time.monotonic()
        self._loop_index = self._emitted_count = 0
        self._pending: dict[int, dict[str, Any]] = {}
        arrays, files = self._get_array_sizes().items(), list_checkpoint_files(directory)
        for partial_file in set((directory / CHECKPOINTS).glob("*")) - set(files.values()):
            partial_file.unlink()
        for loop, file in files.items():
            if (content := _load_checkpoint(file)) and content["arrays"].items() <= arrays:
                self._pending[loop] = content
            else:
                del content  # Unmap the file.
                on_warning(f"Checkpoint {file} is corrupt, so its loop restarts from step 0.")
                file.unlink()

    @property
    def has_any(self) -> bool:
        """Whether any loaded checkpoint has yet to be restored."""
        return bool(self._pending)

    @property
    def resumes_next(self) -> bool:
        """Whether the next loop has a checkpoint."""
        return self._loop_index in self._pending

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint file among the loops started so far, or None."""
        files = list_checkpoint_files(self._directory)
        return next((files[i] for i in reversed(range(self._loop_index)) if i in files), None)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append `metrics` at `step` to `records`, and emit them to `on_record`."""
        self.records.append((int(step), {name: float(value) for name, value in metrics.items()}))
        self._emit_new_records()

    def add_warning(self, warning: str) -> None:
        """Append `warning` to `warnings` and emit it, unless it is a duplicate."""
        if warning not in self.warnings:
            self.warnings.append(warning)
            self._on_warning(warning)

    def run_loop(
        self,
        unfinished: Callable[[], bool],
        outputs: Any,
        loop_state: Any,
        on_resume: Callable[[], None],
    ) -> Iterator[None]:
        """Implement `Monitor.resumable`: restore any checkpoint, and save periodically.

        `outputs` is its `made`, which outlives the loop, and `loop_state` is its `working`.
        """
        file = get_checkpoint_path(self._directory, self._loop_index)
        state = SimpleNamespace(outputs=outputs, loop_state=loop_state)
        saved = self._pending.pop(self._loop_index) if self.resumes_next else None
        is_restored = saved is not None and self._restore_checkpoint(saved, state)
        is_finished = saved is not None and saved["finished"]
        del saved  # Unmap the file, because Windows cannot replace a mapped one.
        self._loop_index += 1
        self._emit_new_records()
        if is_restored:
            if is_finished:
                return
            on_resume()
        StateEncoder(state)  # Rejects unsupported state now, instead of at the first checkpoint.
        while unfinished():
            yield
            if time.monotonic() - self._saved_at >= self._interval:
                self._save_checkpoint(file, state, finished=False)
        if outputs is not None:
            self._save_checkpoint(file, SimpleNamespace(outputs=outputs), finished=True)

    def _get_array_sizes(self) -> dict[str, int]:
        """Return the byte size of each .npy file that the stage fills and checkpoints depend on."""
        paths = self._directory.rglob("*.npy")
        return {str(path.relative_to(self._directory)): path.stat().st_size for path in paths}

    def _emit_new_records(self) -> None:
        if not self._pending:
            for record in self.records[self._emitted_count :]:
                self._on_record(*record)
            self._emitted_count = len(self.records)

    def _save_checkpoint(self, file: Path, state: object, finished: bool) -> None:
        encoder = StateEncoder(state)
        if not all(parameter.isfinite().all() for parameter in encoder.parameters):
            if finished:
                raise TrainingError("The last update produced NaN weights. Lower learning_rate.")
            return  # The next step raises an error that names the non-finite loss.
        content = {
            "state": encoder.state,
            "finished": finished,
            "records": self.records,
            "warnings": self.warnings,
            "arrays": (arrays := self._get_array_sizes()),
            "generator": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if get_training_device().type == "cuda" else None,
        }
        for name in arrays:
            sync_file(self._directory / name)
        with open_atomically(file) as partial:
            _write_checkpoint(content, partial)
        self._saved_at = time.monotonic()

    def _restore_checkpoint(self, content: dict[str, Any], state: object) -> bool:
        """Restore `content` into `state`. Return False on a mismatch, which restarts the loop."""
        try:
            restore_state(state, content["state"])
        except StateMismatchError as error:
            self._on_warning(
                f"Cannot restore {error}, so the loop restarts. Create it in `__init__` or `begin` "
                "and update it in place, or omit it from `state_attributes` if it never changes."
            )
            return False
        self.records, self.warnings = content["records"], content["warnings"]
        torch.set_rng_state(content["generator"])
        if content["cuda"] is not None:
            torch.cuda.set_rng_state(content["cuda"])
        return True


def _write_checkpoint(content: dict[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:
        # On a full disk, closing the archive raises a RuntimeError that masks the OSError.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _load_checkpoint(file: Path) -> dict[str, Any] | None:
    try:
        with zipfile.ZipFile(file) as archive:  # torch writes checksums, but never verifies them.
            if archive.testzip() is None:
                return dict(torch.load(file, weights_only=True, mmap=True))
    except zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, EOFError:
        pass
    return None
