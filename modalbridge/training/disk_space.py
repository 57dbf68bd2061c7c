"""Disk space estimates and checks for memory-mapped pairs."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from ..interfaces.modality import Modality
from ..monitoring.monitor import Monitor
from ..utils.errors import SettingError


def compute_pair_bytes(modalities: Mapping[str, Modality], probe_size: int = 0) -> int:
    """Return the bytes per pair: the features of `modalities` and `probe_size` float32 values."""
    return sum(x.blank_feature().nbytes for x in modalities.values()) + 4 * probe_size


def check_disk_space(directory: Path, required_bytes: int, key: str, subject: str) -> None:
    """Create `directory`, and check that its filesystem has `required_bytes` free.

    Writing to a memory-mapped file on a full disk kills the process without a message.

    Raises:
        SettingError: For the recipe key `key`. `subject` names the data in the message.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise SettingError(
            key,
            f"{subject} need about {required_bytes / 1e9:,.1f} GB, but {directory} has "
            f"{free_bytes / 1e9:,.1f} GB free. Reduce the pair count, or set MODALBRIDGE_CACHE "
            "to a directory with more free space.",
        )


def prepare_pair_storage(
    directory: str | Path | None, monitor: Monitor, required_bytes: int, key: str, subject: str
) -> tuple[Path | None, Monitor]:
    """Run `check_disk_space` unless resuming, and return the directory and monitor to use.

    If `directory` is None, the pairs do not outlive the process, so checkpoints are disabled.
    """
    if directory is None:
        return None, monitor.without_checkpoints()
    if not monitor.resumes:
        check_disk_space(Path(directory), required_bytes, key, subject)
    return Path(directory), monitor
