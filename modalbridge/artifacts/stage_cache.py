"""On-disk cache of stage outputs, keyed by a hash of each stage's inputs."""

import glob
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from pydantic import TypeAdapter
from xxhash import xxh3_128

from ..utils.errors import InputError
from ..utils.files import sync_file, write_atomically
from ..utils.formats import CACHE_FORMAT, CORRUPT_FILE_ERRORS, NewerFormatError, read_versioned_json
from ..utils.locks import hold_lock
from .cache_leases import CACHE_ENV_VAR, hold_lease
from .dependencies import Dependencies, DependencyTracker

logger = logging.getLogger(__name__)

MANIFEST = "stage.json"
CHECKPOINTS = "checkpoints"
UNFINISHED = ".partial"
SLURM_PREFIX = ".slurm-"
_ACCESS_LOG, _REFRESH_FILE = ".accesses.jsonl", ".refresh-id"
_SUFFIX = re.compile(rf"({re.escape(UNFINISHED)}|\.[0-9]+)$")
_CHECKPOINT = re.compile(r"([0-9]+)\.pt")


@dataclass(frozen=True)
class Stored[T]:
    """A stage's output `value`, and the cache `key` that identifies it in later stages' inputs."""

    value: T
    key: str


@dataclass(frozen=True)
class Manifest:
    """The checksums of a finished stage's `files`, and the conditions for reusing it."""

    files: dict[str, str]
    dependencies: Dependencies = field(default_factory=Dependencies)
    refresh_id: str = ""


_MANIFEST_JSON = TypeAdapter(Manifest)


def compute_digest(value: Any) -> str:
    """Return the first 24 hex digits of the SHA-256 of `value`, serialized as sorted JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


class StageCache:
    """Stage directories under `root` (default: MODALBRIDGE_CACHE, or the user cache directory).

    With a `refresh_id`, only entries and checkpoints that were built with the same ID are reused.
    """

    def __init__(self, root: str | Path | None = None, refresh_id: str = "") -> None:
        root = root or os.environ.get(CACHE_ENV_VAR) or user_cache_path("modalbridge")
        self.root, self.refresh_id = Path(root).expanduser(), refresh_id
        self._lease: Path | None = None
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create the cache directory {self.root}: {error.strerror}. "
                "Set MODALBRIDGE_CACHE to a writable directory."
            ) from None

    @contextmanager
    def lease_entries(self) -> Iterator[Path]:
        """Yield a lease that protects from pruning each entry returned inside the context."""
        with hold_lease(self.root) as lease:
            self._lease = lease
            try:
                yield lease
            finally:
                self._lease = None

    def get_directory(self, name: str, inputs: Any) -> Path:
        """Return the first directory for the stage `name` with `inputs`, without creating it."""
        return self.root / f"{name}-{compute_digest(inputs)}"

    def get_or_build(
        self,
        name: str,
        inputs: Any,
        build: Callable[[Path], None],
        skip: Collection[str] = (),
        tracker: DependencyTracker | None = None,
        on_change: Callable[[str], None] = logger.info,
    ) -> tuple[Path, bool]:
        """Return a stage's directory and whether it was a cache hit, building it on a miss.

        The stage is built in a `.partial` directory that is renamed on success. After a failure,
        that directory is kept only if it contains checkpoints. A file lock makes other processes
        wait for the build and then reuse it. An entry whose dependencies have changed may still be
        in use, so the new one gets a numeric suffix instead of replacing it.

        Args:
            name: Stage name.
            inputs: JSON-serializable values that determine the stage's output.
            build: Writes the stage's files to the directory that it is passed.
            skip: Suffixes of files whose checksums are not verified. Call again without
                them before reading such a file.
            tracker: Records the other inputs that `build` reads, and checks them on reuse.
            on_change: Receives the reason that an entry or a checkpoint was not reused.
        """
        base, tracker = self.get_directory(name, inputs), tracker or DependencyTracker()
        with lock_stage(base):
            directory, change = self._find_entry(base, skip, tracker)
            if cached := directory.exists():
                with suppress(PermissionError):  # The entry belongs to another user.
                    os.utime(directory / MANIFEST)  # Pruning evicts by modification time.
            else:
                partial = Path(f"{base}{UNFINISHED}")
                if change := self._prepare_partial(partial, tracker) or change:
                    on_change(change)
                try:
                    with tracker.record_accesses(partial.absolute() / _ACCESS_LOG):
                        build(partial)
                    dependencies = tracker.read_log(partial / _ACCESS_LOG, self.root)
                    _write_manifest(partial, inputs, dependencies, self.refresh_id)
                    partial.rename(directory)
                finally:
                    _remove_unless_resumable(partial)
            shutil.rmtree(directory / CHECKPOINTS, ignore_errors=True)
            for path in filter(Path.exists, (directory / _ACCESS_LOG, directory / _REFRESH_FILE)):
                path.unlink()
            if self._lease:
                (self._lease / directory.name).touch()
        return directory, cached

    def _find_entry(
        self, base: Path, skip: Collection[str], tracker: DependencyTracker
    ) -> tuple[Path, str | None]:
        """Return the newest valid entry for `base`, or else an unused path and what has changed."""
        paths = self.root.glob(f"{glob.escape(base.name)}.[0-9]*")
        variants = {int(x.suffix[1:]): x for x in paths if x.suffix[1:].isdecimal()}
        variants |= {0: base} if base.exists() else {}
        changes = []
        for index, directory in sorted(variants.items(), reverse=True):
            manifest = _load_manifest_unless_corrupt(directory)
            if manifest and self.refresh_id not in ("", manifest.refresh_id):
                continue
            if manifest and (change := tracker.find_change(manifest.dependencies)):
                changes.append(change)
            elif manifest and _has_valid_files(directory, manifest, skip):
                return directory, None
            else:
                logger.warning("Rebuilding corrupt cache entry %s", directory)
                shutil.rmtree(variants.pop(index))
        directory = Path(f"{base}.{max(variants) + 1}") if variants else base
        return directory, next(iter(changes), None)

    def _prepare_partial(self, partial: Path, tracker: DependencyTracker) -> str | None:
        """Create `partial`, or keep its checkpoints if they are valid. Return what has changed."""
        _remove_unless_resumable(partial)
        change = tracker.find_change(tracker.read_log(partial / _ACCESS_LOG, self.root))
        refresh_file = partial / _REFRESH_FILE
        refresh_id = refresh_file.read_text() if refresh_file.exists() else ""
        if partial.exists() and (change or self.refresh_id not in ("", refresh_id)):
            shutil.rmtree(partial)
        partial.mkdir(exist_ok=True)
        if self.refresh_id:
            refresh_file.write_text(self.refresh_id)
        return change


def lock_stage(directory: Path, blocking: bool = True) -> AbstractContextManager[None]:
    """Hold the lock that all the directories of one cache key share, as `hold_lock` does."""
    return hold_lock(get_lock_path(directory), CACHE_ENV_VAR, blocking)


def get_lock_path(directory: Path) -> Path:
    """Return the lock file of the stage `directory`."""
    return directory.with_name(f"{get_base_name(directory)}.lock")


def get_base_name(directory: Path) -> str:
    """Return the name of the stage `directory` without any suffix: its stage and input hash."""
    return _SUFFIX.sub("", directory.name)


def get_job_directory(cache_root: Path, tag: str) -> Path:
    """Return the Slurm job directory under `cache_root` for the run whose digest is `tag`."""
    return cache_root / f"{SLURM_PREFIX}{tag}"


def get_job_name(job_directory: Path) -> str:
    """Return the Slurm job name shared by all jobs in `job_directory`."""
    return f"modalbridge-{job_directory.name.removeprefix(SLURM_PREFIX)[:12]}"


def get_checkpoint_path(stage_directory: Path, loop_index: int) -> Path:
    """Return the checkpoint path of training loop `loop_index` in `stage_directory`."""
    return stage_directory / CHECKPOINTS / f"{loop_index}.pt"


def list_checkpoint_files(stage_directory: Path) -> dict[int, Path]:
    """Map loop indices to checkpoints in `stage_directory`, ignoring partially written files."""
    paths = (stage_directory / CHECKPOINTS).glob("*")
    return {int(match[1]): path for path in paths if (match := _CHECKPOINT.fullmatch(path.name))}


def _remove_unless_resumable(partial: Path) -> None:
    if not list_checkpoint_files(partial):
        shutil.rmtree(partial, ignore_errors=True)


def _write_manifest(
    directory: Path, inputs: Any, dependencies: Dependencies, refresh_id: str
) -> None:
    """Record file checksums. Files are synced first, because the checkpoints are deleted next."""
    hashes, excluded = {}, (MANIFEST, CHECKPOINTS, _ACCESS_LOG, _REFRESH_FILE)
    for path in directory.rglob("*"):
        relative_path = path.relative_to(directory)
        if path.is_file() and relative_path.parts[0] not in excluded:
            sync_file(path)
            hashes[relative_path.as_posix()] = _hash_file(path)
    fields = asdict(Manifest(hashes, dependencies, refresh_id))
    content = json.dumps({"format": CACHE_FORMAT, "inputs": inputs, **fields}, indent=1)
    write_atomically(directory / MANIFEST, content.encode())


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def load_manifest(directory: Path) -> Manifest:
    """Load the manifest of the finished stage in `directory`."""
    return _MANIFEST_JSON.validate_python(read_versioned_json(directory / MANIFEST, CACHE_FORMAT))


def _load_manifest_unless_corrupt(directory: Path) -> Manifest | None:
    try:
        return load_manifest(directory)
    except FileNotFoundError:
        return None
    except NewerFormatError, OSError:  # An I/O error does not imply corruption.
        raise
    except CORRUPT_FILE_ERRORS:
        return None


def _has_valid_files(directory: Path, manifest: Manifest, skip: Collection[str]) -> bool:
    try:
        return all(
            Path(name).suffix in skip or _hash_file(directory / name) == expected
            for name, expected in manifest.files.items()
        )
    except FileNotFoundError:
        return False
