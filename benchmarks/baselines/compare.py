"""Runs the implementations of a comparison, checks their workloads and prints the speedups."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from .. import processes
from ..figures import format_median_range, print_header, print_row
from ..options import BenchmarkError, Options
from .catalog import COMPARISONS, OURS, OURS_FLOAT32, Comparison
from .timing import TimingResult, time_training

REPEATS = 3


def run_comparison(benchmark: str, options: Options) -> None:
    """Time each implementation of the comparison `benchmark` and print the results."""
    comparison = COMPARISONS[benchmark]
    if options.only and options.only not in comparison.implementations:
        raise BenchmarkError(
            f"--only must be one of {list(comparison.implementations)}, got {options.only!r}."
        )
    files = {key: get_path(options) for key, get_path in comparison.files.items()}
    if options.only:
        timing = time_training(benchmark, options.only, 0, options, files)
        print(f"{timing.throughput:,.0f} per second: {timing}")
        return
    results: dict[str, list[processes.ProcessResult]] = {}
    function, names = f"{time_training.__module__}:time_training", list(comparison.implementations)
    for seed in range(options.repeats or REPEATS):
        # Alternate the order, so that drift in machine speed biases no implementation.
        for name in reversed(names) if seed % 2 else names:
            if name == OURS_FLOAT32 and results[OURS][0].value.precision == "float32":
                continue
            previous = results.setdefault(name, [])
            tuned = replace(options, threads=previous[0].value.threads) if previous else options
            previous.append(processes.call_function(function, benchmark, name, seed, tuned, files))
        check_equal_work(comparison, {name: runs[-1].value for name, runs in results.items()})
    timings = {name: [run.value for run in runs] for name, runs in results.items()}
    _print_timings(
        comparison, timings, {name: processes.format_peak_memory(x) for name, x in results.items()}
    )
    _print_speedups(comparison, timings)


def check_equal_work(comparison: Comparison, timings: Mapping[str, TimingResult]) -> None:
    """Raise `BenchmarkError` if `timings` differ in their update or parameter counts."""
    ours = timings[OURS]
    for name, other in timings.items():
        relative_difference = abs(other.parameters / ours.parameters - 1)
        if other.updates != ours.updates or relative_difference > comparison.parameter_tolerance:
            raise BenchmarkError(
                f"Unequal workloads: ours ran {ours.updates:,} updates of {ours.parameters:,} "
                f"parameters, and {name} ran {other.updates:,} of {other.parameters:,}."
            )


def _print_timings(
    comparison: Comparison, timings: Mapping[str, Sequence[TimingResult]], memory: Mapping[str, str]
) -> None:
    unit, first = "pairs" if comparison.trains_encoder else "steps", timings[OURS][0]
    print(f"{first.sample_count:,} {unit} and {first.updates:,} updates per implementation.\n")
    throughput = f"{unit.title()} per second"
    print_header(
        "Library", throughput, "Precision", "Threads", "Parameters", "Imports", "Warm-up", "Memory"
    )
    for name, runs in timings.items():
        print_row(
            name,
            format_median_range([run.throughput for run in runs], ",.0f"),
            runs[0].precision,
            runs[0].threads,
            f"{runs[0].parameters:,}",
            f"{fmean(run.import_seconds for run in runs):.1f} s",
            f"{fmean(run.warm_up_seconds for run in runs):.1f} s",
            memory[name],
        )


def _print_speedups(comparison: Comparison, timings: Mapping[str, Sequence[TimingResult]]) -> None:
    print()
    print_header("Speedup over", "Default precision", "Both in float32")
    for baseline in comparison.baselines:
        ratios = [
            [
                ours.throughput / other.throughput
                for ours, other in zip(runs, timings[baseline], strict=True)
            ]
            for runs in (timings[OURS], timings.get(OURS_FLOAT32, timings[OURS]))
        ]
        print_row(baseline, *(format_median_range(values, unit="x") for values in ratios))
    scores = {
        name: [x.score for x in runs if x.score is not None] for name, runs in timings.items()
    }
    if scores[OURS]:
        print()
        print_header("Library", "Mean score", "By seed")
        for name, values in scores.items():
            print_row(name, f"{fmean(values):.3f}", ", ".join(f"{score:.3f}" for score in values))
