"""End-to-end timing of recipes through the CLI, each with an empty stage cache."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from . import fixtures, processes
from .figures import format_median_range, print_header, print_row
from .options import BenchmarkError, Options


def read_stage_seconds(run: Path) -> dict[str, float]:
    """Return the total seconds of each stage from `run`/results.json."""
    totals: dict[str, float] = defaultdict(float)
    for stage in json.loads((run / "results.json").read_text())["stages"]:
        totals[stage["name"]] += stage["seconds"]
    return totals


@contextmanager
def limit_cpu_affinity(count: int) -> Iterator[None]:
    """Restrict this process and its children to the first `count` cores inside the context."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _run_uncached(
    name: str, options: Options, *arguments: str
) -> tuple[processes.ProcessResult, dict[str, float]]:
    overrides = fixtures.format_overrides(fixtures.build_scaled_overrides(name, options.size))
    options.cache.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=options.cache) as temp_directory:
        output, cache_directory = Path(temp_directory, "run"), Path(temp_directory, "stages")
        result = processes.run_cli(
            "run", name, *overrides, *arguments, "--out", output, cache_directory=cache_directory
        )
        return result, read_stage_seconds(output)


def time_recipe(name: str, options: Options) -> None:
    """Print the total time, stage times and peak memory of recipe `name`."""
    runs = [_run_uncached(name, options, f"--seeds={seed}") for seed in range(options.repeats or 1)]
    names = list(runs[0][1])
    print_header("Recipe", "Total", *names, "Outside stages", "Memory")
    print_row(
        name,
        format_median_range([result.seconds for result, _ in runs], ".1f", " s"),
        *(format_median_range([stages[key] for _, stages in runs], ".1f", " s") for key in names),
        format_median_range(
            [result.seconds - sum(stages.values()) for result, stages in runs], ".1f", " s"
        ),
        processes.format_peak_memory(result for result, _ in runs),
    )
    for result, _ in runs:
        print(f"\n{result.output}", end="")


def time_parallel_seeds(options: Options) -> None:
    """Print the speedup of two seeds of `quick` with `--jobs=2` over `--jobs=1`."""
    if len(os.sched_getaffinity(0)) < 2:
        raise BenchmarkError("The parallel benchmark needs 2 cores, but the CPU affinity allows 1.")
    runs: dict[int, list[processes.ProcessResult]] = {1: [], 2: []}
    for _ in range(options.repeats or 1):
        for jobs, results in runs.items():
            with limit_cpu_affinity(jobs):
                results.append(_run_uncached("quick", options, "--seeds=0,1", f"--jobs={jobs}")[0])
    print_header("Two seeds of `quick`", "Time", "Memory of the largest process")
    for label, results in zip(("Serial, 1 core", "Parallel, 2 cores"), runs.values(), strict=True):
        print_row(
            label,
            format_median_range([x.seconds for x in results], ".1f", " s"),
            processes.format_peak_memory(results),
        )
    ratios = [one.seconds / two.seconds for one, two in zip(runs[1], runs[2], strict=True)]
    print(f"\nParallel speedup: {format_median_range(ratios, unit='x')}.")
