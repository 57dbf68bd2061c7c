"""The `lerobot` reader."""

from pathlib import Path

import modalbridge as mb


class LeRobotConfig(mb.ReaderConfig):
    """A LeRobot data set, in format v2.0, v2.1 or v3.0."""

    def detect_format(self, path: Path) -> bool:
        """Return whether `path` is a directory with `meta/info.json`."""
        return (path / "meta/info.json").is_file()


@mb.hookimpl
def register_readers(register: mb.Register) -> None:
    """Register the `lerobot` reader."""
    register("lerobot", LeRobotConfig, "modalbridge_readers.lerobot.reader:LeRobotReader")
