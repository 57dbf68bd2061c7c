"""The `minari` reader."""

from pathlib import Path

import modalbridge as mb


class MinariConfig(mb.ReaderConfig):
    """A Minari data set."""

    def detect_format(self, path: Path) -> bool:
        """Return whether `path` has Minari's metadata, and HDF5 or Arrow episodes."""
        if not (path / "metadata.json").is_file():
            return False
        return (path / "main_data.hdf5").exists() or any(path.glob("0/part-0.*"))


@mb.hookimpl
def register_readers(register: mb.Register) -> None:
    """Register the `minari` reader."""
    register("minari", MinariConfig, "modalbridge_readers.minari.reader:MinariReader")
