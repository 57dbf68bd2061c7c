"""Format versions of saved files."""

import json
from pathlib import Path
from typing import Any

from .errors import InputError

# Increment a version when an earlier release would misread the new files.
RUN_FORMAT = 1
STUDY_FORMAT = 1
WEIGHTS_FORMAT = 2
CACHE_FORMAT = 1

# Exceptions that parsing a corrupt file can raise.
CORRUPT_FILE_ERRORS = (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


class NewerFormatError(InputError):
    """The file was written by a later release of modalbridge, in a format this one cannot read."""


def check_format_version(path: Path, version: object, max_version: int) -> None:
    """Validate the format `version` read from `path`.

    Raises:
        ValueError: If `version` is not a positive integer.
        NewerFormatError: If it exceeds `max_version`.
    """
    if type(version) is not int or version < 1:
        raise ValueError(f"format {version!r} is not a positive integer")
    if version > max_version:
        raise NewerFormatError(
            f"{path} has the newer format {version}, but this release reads up to {max_version}. "
            "Upgrade modalbridge."
        )


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    """Read the JSON object at `path`, and check that its `format` is at most `max_version`."""
    fields: dict[str, Any] = json.loads(path.read_bytes())
    check_format_version(path, fields["format"], max_version)
    return fields
