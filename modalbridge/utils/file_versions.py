"""Identifies the version of a file, and classifies paths by who installs them."""

import hashlib
import os
import re
import stat
from functools import lru_cache
from pathlib import Path

MISSING = "missing"
MAX_HASHED_BYTES = 64 * 10**6
_SITE_DIRECTORY = re.compile(r"[/\\](site|dist)-packages([/\\]|$)")
_MODEL_SUFFIXES = (".xml", ".mjcf", ".urdf", ".sdf")


def is_installed_path(path: str) -> bool:
    """Return whether `path` is in a site-packages directory."""
    return _SITE_DIRECTORY.search(path) is not None


def get_file_version(path: str, hash_content: bool = True) -> str:
    """Return a string that changes when the file `path` does, or `MISSING` if it has no data.

    It is a hash of a file's content or a directory's entry names. Above `MAX_HASHED_BYTES`, or
    without `hash_content`, it is a file's size and timestamps, including the change time, which a
    copy cannot preserve.
    """
    try:
        status = Path(path).stat()
        if stat.S_ISDIR(status.st_mode):
            names = sorted(x.name for x in Path(path).glob("[!.]*") if x.name != "__pycache__")
            return hashlib.sha256(repr(names).encode()).hexdigest()
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe would consume its data.
            return "special"
        if not status.st_size:  # Creating or deleting a marker file changes no input.
            return MISSING
        signature = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        is_hashed = hash_content and status.st_size <= MAX_HASHED_BYTES
        return _hash_file(path, signature) if is_hashed else signature
    except OSError, ValueError:
        return MISSING


@lru_cache(maxsize=2**16)
def _hash_file(path: str, signature: str) -> str:
    """Hash the file `path`. `signature` is only a cache key."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_referenced_files(path: str) -> list[str]:
    """List the includes, meshes and textures of the XML model `path`, which native code opens.

    These are the attribute values that name a file, relative to the directory of a model file or
    to a directory that another value names, as MuJoCo's `meshdir` does.
    """
    files = [path]
    values: set[str] = set()
    directories: set[Path] = set()
    for file in files:  # The list grows as includes are found.
        if file.endswith(_MODEL_SUFFIXES) and Path(file).is_file():
            values |= _read_attribute_values(file, get_file_version(file))
            directories.add(Path(file).parent)
            bases = directories | {x / value for x in directories for value in values}
            paths = {base / value for base in filter(os.path.isdir, bases) for value in values}
            files += sorted(set(map(os.path.normpath, filter(os.path.isfile, paths))) - set(files))
    return files[1:]


@lru_cache(maxsize=256)
def _read_attribute_values(path: str, version: str) -> frozenset[str]:
    """Return the values of the XML attributes that can hold a path. `version` is a cache key."""
    text = "" if version == MISSING else Path(path).read_text(errors="replace")
    return frozenset(re.findall(r"""(?:file\w*|dir)\s*=\s*["'](?:\w+://)?([^"']+)""", text))
