"""Selects, locks and writes a run's output directory, without overwriting unrelated results."""

import json
import logging
import os
import tomllib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import Timeout

from ..artifacts.results import LIVE_METRICS, METRICS, RESULTS, Result, SeedResult
from ..artifacts.study_results import STUDY, read_study_file
from ..artifacts.weight_headers import (
    ENCODER_FILE,
    POLICY_FILE,
    TRAINING_FILE,
    parse_weights_header,
)
from ..export.weight_files import EXPORT_FILES
from ..reporting.files import remove_report
from ..reporting.media import MEDIA_FILE
from ..utils.errors import InputError
from ..utils.file_versions import MISSING, get_file_version
from ..utils.files import write_atomically
from ..utils.formats import CORRUPT_FILE_ERRORS, NewerFormatError
from ..utils.locks import hold_lock

logger = logging.getLogger(__name__)

_LOCK_FILE = ".lock"
# The files that a run or an export writes under seed-N. All others belong to the user.
_EPISODES_FILE, _INPUTS_FILE = "episodes.jsonl", "input-files.json"
_RESULT_FILES = [*EXPORT_FILES, POLICY_FILE, ENCODER_FILE, MEDIA_FILE, METRICS]
_RESULT_FILES += [TRAINING_FILE, _EPISODES_FILE, _INPUTS_FILE]
_LOG_FILES = [LIVE_METRICS, "slurm.log", "tensorboard/events.out.tfevents.*"]


@contextmanager
def lock_output_directory(
    out: str | Path | None,
    name: str,
    find_conflict: Callable[[Path], str | None],
    excluded: Collection[Path] = (),
) -> Iterator[Path]:
    """Create, lock and yield an output directory.

    Args:
        out: The directory. None selects the first usable of runs/NAME, runs/NAME-2, and so on.
        name: Name of the recipe or study.
        find_conflict: Returns the reason that a non-empty directory is unusable, or None.
        excluded: Directories that are not selected if `out` is None.

    Raises:
        InputError: The directory is locked, is not writable or has a conflict.
    """
    numbered = (Path("runs", name if n == 1 else f"{name}-{n}") for n in count(1))
    stack = ExitStack()
    candidates = (directory for directory in numbered if directory not in excluded)
    for directory in candidates if out is None else [Path(out).expanduser()]:
        try:
            conflict = None
            if directory.is_file():
                conflict = "is a file. Pass a directory as --out."
            elif directory.exists() and set(directory.iterdir()) - {directory / _LOCK_FILE}:
                conflict = _find_format_conflict(directory) or find_conflict(directory)
            if conflict is None:
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(hold_lock(directory / _LOCK_FILE, "--out", blocking=False))
                break
        except Timeout:
            conflict = "is locked by another run. Wait for it to exit, or pass another --out."
        except OSError as error:
            raise InputError(f"Cannot write {directory}: {error.strerror}. Change --out.") from None
    else:
        raise InputError(f"{out} {conflict}")
    with stack:
        yield directory


class RunDirectory:
    """Writes `result` to its output directory as seeds finish.

    A previous run in the directory stays intact until the first new seed is recorded.
    """

    def __init__(self, result: Result, recipe_toml: str, overwrite: bool = False) -> None:
        self.result, self._recipe_toml, self._overwrite = result, recipe_toml, overwrite
        self._previous = _load_previous_run(result.folder)
        if self._previous is None:
            self._replace_previous_run()
            self._write_results()
        elif _find_difference(self._previous, result) is None:
            vars(result).update(vars(self._previous))  # In place: the caller holds `result`.
            self._previous = None

    def find_weights_conflict(self, result: SeedResult) -> str | None:
        """Return an error if recording `result` needs `overwrite`, as it changes saved weights."""
        if self._overwrite or result.seed not in self.result.finished_seeds:
            return None
        for path, content in self._get_weight_files(result).items():
            if _read_checksum(path) not in (None, _get_checksum(content)):
                return (
                    f"the new weights differ from those in {path}, which was kept. Pass another "
                    "--out, or --overwrite. The new stages are cached."
                )
        return None

    def _get_weight_files(self, result: SeedResult) -> dict[Path, bytes]:
        directory = self.result.folder / f"seed-{result.seed}"
        files = {POLICY_FILE: result.policy, ENCODER_FILE: result.encoder}
        return {directory / name: data for name, data in files.items() if data is not None}

    def record_seed(self, result: SeedResult) -> None:
        """Write the weights, episodes and metrics of `result`, and update `results.json`."""
        if self._previous is not None:
            self._replace_previous_run()
        directory = self.result.folder / f"seed-{result.seed}"
        weights = self._get_weight_files(result)
        if not (weights and all(_read_checksum(x) == _get_checksum(weights[x]) for x in weights)):
            for file in (*EXPORT_FILES, MEDIA_FILE):
                (directory / file).unlink(missing_ok=True)
            remove_report(self.result.folder)
        for path, content in weights.items():
            write_atomically(path, content)
        if result.training_state is not None:
            write_atomically(directory / TRAINING_FILE, result.training_state)
        lines = "".join(json.dumps(episode) + "\n" for episode in result.episodes)
        write_atomically(directory / _EPISODES_FILE, lines.encode())
        _write_input_versions(directory, result.files_read)
        if (directory / LIVE_METRICS).exists():  # `evaluate_run` logs no metrics.
            (directory / LIVE_METRICS).replace(directory / METRICS)
        self.result.replace_seed(result)
        self._write_results()

    def _replace_previous_run(self) -> None:
        result, previous = self.result, self._previous
        if previous is not None and previous.has_finished_seeds:
            logger.warning("Overwriting the previous run in %s", result.folder)
            remove_report(result.folder)
            for seed in previous.seeds:
                stale = _RESULT_FILES if seed in result.seeds else _RESULT_FILES + _LOG_FILES
                _remove_files(result.folder / f"seed-{seed}", stale)
        recipe_file = result.folder / "recipe.toml"
        if _read_toml(recipe_file) != tomllib.loads(self._recipe_toml):  # Keeps any comments.
            write_atomically(recipe_file, self._recipe_toml.encode())
        self._previous = None

    def _write_results(self) -> None:
        write_atomically(self.result.folder / RESULTS, self.result.to_json().encode())


def find_output_conflict(directory: Path, new: Result, overwrite: bool) -> str | None:
    """Return the reason that the run `new` cannot be written to `directory`, or None.

    With `overwrite`, any readable run may be replaced.
    """
    if conflict := _find_format_conflict(directory):
        return conflict
    if (previous := _load_previous_run(directory)) is None:
        return "is not empty and is not a run directory. Pass a new or empty --out."
    if overwrite or not previous.has_finished_seeds:
        return None
    difference = _find_difference(previous, new)
    return difference and f"contains a run with {difference}. Pass another --out, or --overwrite."


def _find_difference(previous: Result, new: Result) -> str | None:
    """Describe why the run `new` would not reproduce `previous`, or return None."""
    if previous.recipe_hash != new.recipe_hash:
        return "a different recipe"
    if previous.code_hash != new.code_hash:
        return "different code, libraries or data"
    for file in previous.folder.glob(f"seed-*/{_INPUTS_FILE}"):
        with suppress(*CORRUPT_FILE_ERRORS):  # `find_weights_conflict` still protects the run.
            for name, version in json.loads(file.read_bytes()).items():
                path = os.path.normpath(file.parent.resolve() / name)
                # The relative path of a missing file may be obsolete, if the run was moved.
                if get_file_version(path) not in (version, MISSING):
                    return f"another version of {path}"
    return None


def _write_input_versions(directory: Path, versions: dict[str, str]) -> None:
    """Save the `versions` of input files by relative path, so that the project can be moved."""
    root, file = directory.resolve(), directory / _INPUTS_FILE
    if versions:
        relative = {os.path.relpath(path, root): version for path, version in versions.items()}
        write_atomically(file, json.dumps(relative, indent=1).encode())
    else:
        file.unlink(missing_ok=True)


def _find_format_conflict(directory: Path) -> str | None:
    """Report results that this version cannot read, which even `overwrite` must not replace."""
    is_study = (directory / STUDY).exists()
    try:
        (read_study_file if is_study else Result.load)(directory)
    except NewerFormatError as error:
        return f"was written by a newer modalbridge version. Pass another --out. {error}"
    except InputError:
        if is_study:
            return f"contains a corrupt or unrecognized {STUDY}. Pass another --out."
    return None


def _load_previous_run(directory: Path) -> Result | None:
    try:
        return Result.load(directory)
    except InputError:
        return None


def _read_toml(path: Path) -> object:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except CORRUPT_FILE_ERRORS:
        return None


def _get_checksum(weights: bytes) -> str:
    """Return the checksum in the header of `weights`. Raw bytes vary with header key order."""
    return str(parse_weights_header(weights)["__metadata__"]["sha256"])


def _read_checksum(path: Path) -> str | None:
    """Return the checksum of the weight file `path`, or None if it is missing or corrupt."""
    try:
        return _get_checksum(path.read_bytes())
    except CORRUPT_FILE_ERRORS:
        return None


def _remove_files(directory: Path, patterns: list[str]) -> None:
    for pattern in patterns:
        for file in directory.glob(pattern):
            file.unlink()
    for name in ("policy", "encoder", "tensorboard", "."):
        with suppress(OSError):  # Only empty directories are removed.
            (directory / name).rmdir()
