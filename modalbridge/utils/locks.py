"""File locks that fail with a clear error where the file system cannot provide them."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import InputError

_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}


@contextmanager
def hold_lock(path: Path, setting: str, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on the file `path`, whose location the user controls with `setting`.

    Raises:
        Timeout: Another holder has the lock, and `blocking` is false.
        InputError: The directory is not writable, or its file system has no locks.
    """
    # filelock's fallback does not exclude other processes reliably.
    lock = FileLock(path, blocking=blocking, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise
    except OSError as error:
        if error.errno in _UNSUPPORTED_ERRNOS:
            raise InputError(
                f"Cannot lock {path}: its file system does not support file locks "
                f"({error.strerror}), so concurrent runs could corrupt each other's files. Point "
                f"{setting} to another file system, or mount this one with `flock`."
            ) from None
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Point {setting} to a writable directory."
        ) from None
    try:
        yield
    finally:
        lock.release()
