"""The RAM that a job can use, which can be less than the machine has."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_ROOT, _PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def list_memory_limits(jobs: int = 1) -> dict[str, float]:
    """Return each limit on the bytes of one of `jobs` concurrent processes, by its source."""
    limits = {"the machine's RAM": psutil.virtual_memory().total / jobs}
    if cgroup_limits := list(_iter_cgroup_limits()):
        limits["the cgroup's memory limit"] = min(cgroup_limits) / jobs
    if sys.platform != "win32":
        import resource  # noqa: PLC0415 (POSIX only)

        for name, kind in [("ulimit -d", resource.RLIMIT_DATA), ("ulimit -v", resource.RLIMIT_AS)]:
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits[name] = limit
    return limits


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and its ancestors, under cgroup v2 or v1."""
    lines = _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            for directory in (group, *group.parents):
                with suppress(OSError, ValueError):  # An unlimited group has "max", or no file.
                    yield int((_CGROUP_ROOT / controllers / directory / file_name).read_text())
