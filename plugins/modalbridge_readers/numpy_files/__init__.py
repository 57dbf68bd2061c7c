"""The `numpy` reader."""

from pathlib import Path

import modalbridge as mb


class NumpyConfig(mb.ReaderConfig):
    """NumPy files: one `.npz` file, or one directory of `.npy` files, per recording."""

    groups_files = True

    def detect_format(self, path: Path) -> bool:
        """Return whether `path` is an .npz or .npy file."""
        return path.suffix.casefold() in (".npz", ".npy") and not path.is_dir()


@mb.hookimpl
def register_readers(register: mb.Register) -> None:
    """Register the `numpy` reader."""
    register("numpy", NumpyConfig, "modalbridge_readers.numpy_files.reader:NumpyReader")
