"""Rewrite SHA256SUMS after a deliberate change to this directory. See README.md."""

import hashlib
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parent
MANIFEST = DIRECTORY / "SHA256SUMS"
IGNORED_NAMES = ("__pycache__", ".*_cache", ".hypothesis", ".DS_Store", MANIFEST.name)


def compute_hashes(directory):
    """Return the SHA-256 of each file under `directory`, by relative path, ignoring caches."""
    hashes = {}
    for path in directory.rglob("*"):
        relative = path.relative_to(directory)
        ignored = any(Path(part).match(name) for part in relative.parts for name in IGNORED_NAMES)
        if path.is_file() and not ignored:
            hashes[relative.as_posix()] = hashlib.sha256(path.read_bytes()).hexdigest()
    return dict(sorted(hashes.items()))


def read_manifest():
    """Return the recorded SHA-256 of each file, by relative path."""
    entries = (line.split("  ", 1) for line in MANIFEST.read_text().splitlines())
    return {name: digest for digest, name in entries}


if __name__ == "__main__":
    lines = [f"{digest}  {name}\n" for name, digest in compute_hashes(DIRECTORY).items()]
    MANIFEST.write_text("".join(lines), newline="\n")
