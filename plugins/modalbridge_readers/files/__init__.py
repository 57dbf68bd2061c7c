"""The `files` reader."""

from pathlib import Path
from typing import Literal

from pydantic import Field

import modalbridge as mb

KINDS_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".mp4", ".mov", ".mkv", ".webm"), "video"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm"), "images"),
    ".wav": "audio",
}


class FilesConfig(mb.ReaderConfig):
    """Plain directories of CSV tables, videos, image files and WAV audio."""

    # Other formats contain such files too.
    priority = -2
    groups_files = True

    episodes: Literal["one", "subdirectories", "files"] | None = Field(
        default=None,
        description="What an episode is: all of `data.path`, each subdirectory, or each file name. "
        "Default: inferred from the names.",
    )
    align_starts: bool = Field(
        default=False, description="Treat each file's first timestamp as time 0 of its episode."
    )
    image_rate: float | None = Field(
        default=None, gt=0, description="Rate in hertz of image files whose names are not times."
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="Decimal separator in CSV. Default: inferred, if unambiguous."
    )
    day_first: bool | None = Field(
        default=None, description="Whether 01/02/2026 is in February. Default: as for `decimal`."
    )

    def detect_format(self, path: Path) -> bool:
        """Return whether `path` is a file with a supported suffix."""
        return get_file_kind(path) is not None


def get_file_kind(path: Path) -> str | None:
    """Return "table", "video", "images" or "audio" for a supported file, and otherwise None."""
    kind = KINDS_BY_SUFFIX.get(path.suffix.casefold())
    # Excel creates the lock file ~$NAME beside an open one.
    return kind if kind and not path.name.startswith("~$") and not path.is_dir() else None


@mb.hookimpl
def register_readers(register: mb.Register) -> None:
    """Register the `files` reader."""
    register("files", FilesConfig, "modalbridge_readers.files.reader:FilesReader")
