"""Lists and evicts entries of the stage cache."""

import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf, nan
from pathlib import Path

from filelock import Timeout

from ..utils.errors import InputError
from .cache_leases import is_leased
from .stage_cache import MANIFEST, SLURM_PREFIX, UNFINISHED, StageCache, get_lock_path, lock_stage

DEFAULT_MAX_GB = 20
MAX_SIZE_ENV_VAR = "MODALBRIDGE_CACHE_MAX_GB"
# Paths in the cache root that do not match belong to the user and are never deleted.
_ENTRY_PATTERN = re.compile(rf"(.+)-[0-9a-f]{{24}}(?:({re.escape(UNFINISHED)})|\.[0-9]+)?")


@dataclass(frozen=True)
class CacheEntry:
    """A stage directory, with its `size` in bytes and the time of its last write or reuse."""

    directory: Path
    stage: str
    finished: bool
    size: int
    last_used: float

    @property
    def idle_seconds(self) -> float:
        """The seconds since `last_used`."""
        return time.time() - self.last_used


def list_entries(cache: StageCache) -> list[CacheEntry]:
    """List the stage directories in `cache`, least recently used first."""
    cache_entries = []
    for directory in cache.root.iterdir():
        match = _ENTRY_PATTERN.fullmatch(directory.name)
        markers = directory / MANIFEST, get_lock_path(directory)
        if match and any(map(Path.exists, markers)):
            with suppress(FileNotFoundError):  # A concurrent run has renamed the directory.
                cache_entries.append(_read_entry(directory, match[1], finished=not match[2]))
    return sorted(cache_entries, key=lambda entry: entry.last_used)


def list_slurm_entries(cache: StageCache) -> list[CacheEntry]:
    """List the Slurm job directories of active or killed runs in `cache`.

    Jobs may still write to these directories, so they must not be pruned.
    """
    cache_entries = []
    for directory in sorted(cache.root.glob(f"{SLURM_PREFIX}*")):
        with suppress(FileNotFoundError):  # The run has exited and deleted the directory.
            cache_entries.append(_read_entry(directory, "slurm", finished=False))
    return cache_entries


def _read_entry(directory: Path, stage: str, finished: bool) -> CacheEntry:
    stats = [path.stat() for path in directory.rglob("*") if path.is_file()]
    last_used = max((stat.st_mtime for stat in stats), default=directory.stat().st_mtime)
    size = sum(stat.st_size for stat in stats)
    return CacheEntry(directory, stage, finished, size, last_used)


def prune_entries(
    candidates: Sequence[CacheEntry], max_idle_seconds: float = inf, max_bytes: float = inf
) -> list[CacheEntry]:
    """Delete cache entries by age and total size, skipping any that a run is using.

    Args:
        candidates: Entries to consider, least recently used first.
        max_idle_seconds: Entries unused for at least this long are deleted.
        max_bytes: Entries are deleted in order until the remainder fit in this size.

    Returns:
        The deleted entries.
    """
    removed, total_bytes = [], sum(entry.size for entry in candidates)
    for entry in candidates:
        if entry.idle_seconds >= max_idle_seconds or total_bytes > max_bytes:
            with suppress(Timeout, FileNotFoundError), lock_stage(entry.directory, blocking=False):
                if not is_leased(entry.directory):
                    shutil.rmtree(entry.directory)
                    removed.append(entry)
                    total_bytes -= entry.size
    return removed


def get_max_bytes() -> float:
    """Return the cache's size limit: MODALBRIDGE_CACHE_MAX_GB, or `DEFAULT_MAX_GB` if unset."""
    text = os.environ.get(MAX_SIZE_ENV_VAR) or DEFAULT_MAX_GB
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = nan
    if not gigabytes >= 0:
        raise InputError(f"{MAX_SIZE_ENV_VAR} must be a number >= 0, or inf, got {text!r}.")
    return gigabytes * 1e9


@contextmanager
def limit_cache_size(cache: StageCache) -> Iterator[None]:
    """On exit, prune `cache` to its size limit, but keep the entries used inside the context."""
    max_bytes = get_max_bytes()
    # Taking the lease also verifies, before any work, that the cache is writable and has locks.
    with cache.lease_entries() as lease:
        start_time = lease.stat().st_mtime  # A file server's clock may differ from this host's.
        try:
            yield
        finally:
            # The results are already saved, and in a shared cache, deleting may be forbidden.
            with suppress(OSError, InputError):
                entries = list_entries(cache)
                older = [entry for entry in entries if entry.last_used < start_time]
                recent_bytes = sum(entry.size for entry in entries[len(older) :])
                prune_entries(older, max_bytes=max_bytes - recent_bytes)
