"""Atomic file writes and disk space preallocation."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that atomically replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
        sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that readers never see a partially written file."""
    with open_atomically(path) as file:
        file.write(content)


def sync_file(path: Path) -> None:
    """Flush the file at `path` to disk with `fsync`, so that it survives a power failure."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def preallocate_file(path: Path) -> None:
    """Allocate disk blocks for the sparse file at `path`, where the platform supports it.

    Otherwise a memory-mapped write to a full disk would kill the process with SIGBUS.
    """
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
