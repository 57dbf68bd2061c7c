"""The `robomimic` reader."""

from pathlib import Path

from pydantic import Field

import modalbridge as mb


class RobomimicConfig(mb.ReaderConfig):
    """A robomimic HDF5 file."""

    mask: str | None = Field(
        default=None, description='Read only the demos in this filter key, such as "train".'
    )

    # An HDF5 file next to NumPy files is more likely their source than further episodes.
    priority = -1

    def detect_format(self, path: Path) -> bool:
        """Return whether `path` is an HDF5 file."""
        return path.suffix.casefold() in (".hdf5", ".h5") and path.is_file()


@mb.hookimpl
def register_readers(register: mb.Register) -> None:
    """Register the `robomimic` reader."""
    register("robomimic", RobomimicConfig, "modalbridge_readers.robomimic.reader:RobomimicReader")
