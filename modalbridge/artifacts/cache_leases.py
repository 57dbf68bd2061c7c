"""Marks the cache entries that a live process is using, so that pruning skips them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import Timeout

from ..utils.locks import hold_lock

CACHE_ENV_VAR = "MODALBRIDGE_CACHE"
_PREFIX = ".lease-"


@contextmanager
def hold_lease(cache_root: Path) -> Iterator[Path]:
    """Yield a directory, in which a file named after a cache entry protects that entry.

    The lease is valid while its lock is held, so it also ends if the process is killed.
    """
    lease = cache_root / f"{_PREFIX}{uuid4().hex}"
    with hold_lock(lease.with_suffix(".lock"), CACHE_ENV_VAR):
        lease.mkdir()
        try:
            yield lease
        finally:
            _remove_lease(lease)


def is_leased(directory: Path) -> bool:
    """Return whether a live process uses the cache entry `directory`. Removes expired leases."""
    for marker in list(directory.parent.glob(f"{_PREFIX}*/{directory.name}")):
        try:
            with hold_lock(marker.parent.with_suffix(".lock"), CACHE_ENV_VAR, blocking=False):
                _remove_lease(marker.parent)
        except Timeout:
            return True
    return False


def _remove_lease(lease: Path) -> None:
    shutil.rmtree(lease, ignore_errors=True)
    with suppress(OSError):  # Windows cannot delete an open file.
        lease.with_suffix(".lock").unlink()
