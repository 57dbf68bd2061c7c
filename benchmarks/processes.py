"""Subprocess runners that measure wall time and peak memory."""

import os
import pickle
import pkgutil
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from .options import ROOT, BenchmarkError


@dataclass(frozen=True)
class ProcessResult:
    """The wall time, peak RSS and stdout of a subprocess, and the called function's result."""

    seconds: float
    peak_kilobytes: int
    output: str
    value: Any = None


def run_python(*arguments: object, environment: Mapping[str, str] | None = None) -> ProcessResult:
    """Run Python with `arguments` and extra `environment` variables; raise if it fails."""
    command = [sys.executable, *map(str, arguments)]
    variables = {**os.environ, **(environment or {})}
    with TemporaryFile("w+") as output, TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise BenchmarkError(f"{shlex.join(command)} failed:\n{stderr.read()[-4000:]}")
        return ProcessResult(seconds, usage.ru_maxrss, output.read())


def run_cli(*arguments: object, cache_directory: Path, report: bool = True) -> ProcessResult:
    """Run `modalbridge` with `arguments`, caching stages in `cache_directory`."""
    variables = {"MODALBRIDGE_CACHE": str(cache_directory), "MODALBRIDGE_REPORT": str(int(report))}
    return run_python("-m", "modalbridge", *arguments, environment=variables)


def call_function(function: str, *arguments: object) -> ProcessResult:
    """Call `function(*arguments)` in a subprocess. It is "module:name" to avoid importing it."""
    with TemporaryDirectory() as temp_directory:
        file = Path(temp_directory, "call")
        file.write_bytes(pickle.dumps(arguments))
        result = run_python("-m", __name__, function, file)
        return replace(result, value=pickle.loads(file.read_bytes()))


def format_peak_memory(processes: Iterable[ProcessResult]) -> str:
    """Format the largest peak RSS of `processes` in MB.

    On Linux a child's peak starts at its parent's RSS, so a smaller peak is only an upper bound.
    """
    peak = max(result.peak_kilobytes for result in processes)
    is_bound = peak <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{'up to ' * is_bound}{peak * 1024 / 1e6:,.0f} MB"


if __name__ == "__main__":
    _, name, path = sys.argv
    value = pkgutil.resolve_name(name)(*pickle.loads(Path(path).read_bytes()))
    Path(path).write_bytes(pickle.dumps(value))
