"""Hashing of a data set's files, for its cache key."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from .reader import wrap_read_errors


def hash_file_contents(files: Iterable[Path]) -> list[tuple[str, str]]:
    """Return the name and the hexadecimal SHA-256 of each of `files`."""
    stats = [(path, path.stat()) for path in files]
    return [(x.name, _hash_file(x, (s.st_size, s.st_mtime_ns, s.st_ctime_ns))) for x, s in stats]


@cache
def _hash_file(path: Path, version: tuple[int, ...]) -> str:
    """Hash `path`. `version` is only a cache key, so that all seeds share one read."""
    with wrap_read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
