"""Groups the NumPy files under a path into recordings."""

from collections.abc import Collection
from pathlib import Path

import modalbridge as mb

from .arrays import open_npy_recording, open_npz_recording


class NumpyReader(mb.DatasetReader):
    """Lists each .npz file, and each directory whose .npy files include a sensor."""

    def list_recordings(self, sensors: Collection[str]) -> list[mb.Recording]:
        """Return the recordings in natural order of their paths."""
        self._sensors, self.skipped = sensors, []
        self._visited: set[Path] = set()
        self._recordings: list[mb.Recording] = []
        if self.path.is_dir():
            self.skipped += [f"{name}.npy" for name in self._scan_directory(self.path)]
        elif self.path.suffix.casefold() == ".npz":
            self._add_archive(self.path)
        else:
            raise mb.InputError(
                f"{self.path} is not an .npz file. For .npy files, set data.path to the directory."
            )
        return self._recordings

    def _scan_directory(self, directory: Path) -> dict[str, Path]:
        """Add the recordings under `directory`, and return the remaining .npy files by name."""
        if (resolved := directory.resolve()) in self._visited:  # Reached again by a symbolic link.
            return {}
        self._visited.add(resolved)
        archives: list[Path] = []
        arrays: dict[str, Path] = {}
        for entry in mb.list_entries(directory):
            if entry.is_dir():
                arrays |= {f"{entry.name}/{k}": x for k, x in self._scan_directory(entry).items()}
            elif entry.suffix.casefold() == ".npy":
                arrays[entry.stem] = entry
            elif entry.suffix.casefold() == ".npz":
                archives.append(entry)
                self._add_archive(entry)
        if not self._has_sensor(arrays):
            return arrays
        if archives:
            raise mb.InputError(
                f"{directory} contains both {archives[0].name} and {min(arrays)}.npy, so the log "
                "format is ambiguous. Keep either .npz or .npy files in it."
            )
        self._recordings.append(open_npy_recording(directory, arrays))
        return {}

    def _add_archive(self, file: Path) -> None:
        recording = open_npz_recording(file)
        if self.path in (file, file.parent) or self._has_sensor(recording.streams):
            self._recordings.append(recording)
        else:
            self.skipped.append(file.relative_to(self.path).as_posix())

    def _has_sensor(self, names: Collection[str]) -> bool:
        return any(sensor in names for sensor in self._sensors or names)
