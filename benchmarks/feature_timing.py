"""Timing of each feature's command and Python call, at each size, in a new process."""

import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from . import processes
from .features import FEATURES, FeatureCase
from .figures import format_median_range, print_header, print_row
from .options import BenchmarkError, Options
from .whole_runs import read_stage_seconds

SIZES = {"small": False, "large": True}


def time_call(name: str, case: FeatureCase) -> float:
    """Return the seconds taken by the Python call of feature `name`, excluding its setup."""
    function = FEATURES[name](case).prepare()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_features(names: Sequence[str], options: Options) -> None:
    """Print a table of the time and peak memory of the features in `names`."""
    if options.only and options.only not in SIZES:
        raise BenchmarkError(f"--only must be one of {list(SIZES)}, got {options.only!r}.")
    if options.only:
        for name in names:
            with TemporaryDirectory() as temp_directory:
                case = FeatureCase(options, SIZES[options.only], Path(temp_directory))
                print(f"{name}: {time_call(name, case):.3f} s")
        return
    print_header(
        "Feature", "Size", "Command", "Stages", "Memory", "Python call", "Around it", "Memory"
    )
    for name in names:
        for large in SIZES.values():
            _time_feature(name, large, options)


def _time_feature(name: str, large: bool, options: Options) -> None:
    commands, calls, stages = [], [], {}
    for _ in range(options.repeats or 1):
        with TemporaryDirectory() as temp_directory:
            case = FeatureCase(options, large, Path(temp_directory))
            job = FEATURES[name](case)
            cache_directory = job.cache_directory or case.temp_directory / "stages"
            commands.append(
                processes.run_cli(*job.command, cache_directory=cache_directory, report=False)
            )
            if job.command[0] == "run":
                stages = read_stage_seconds(case.output_directory)
            calls.append(processes.call_function(f"{__name__}:time_call", name, case))
    print_row(
        name,
        job.description,
        format_median_range([result.seconds for result in commands], unit=" s"),
        ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in stages.items()),
        processes.format_peak_memory(commands),
        format_median_range([result.value for result in calls], unit=" s"),
        format_median_range([result.seconds - result.value for result in calls], unit=" s"),
        processes.format_peak_memory(calls),
    )
