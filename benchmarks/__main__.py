"""Benchmark modalbridge's components and compare it with other libraries.

See docs/measurements/performance.md.
"""

import argparse
import math
import os
import pkgutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import modalbridge as mb

from . import fixtures, processes
from .baselines.catalog import COMPARISONS
from .baselines.compare import run_comparison
from .feature_timing import time_features
from .features import FEATURES
from .options import BenchmarkError, Options
from .whole_runs import limit_cpu_affinity, time_parallel_seeds, time_recipe

CORES = 2
COMPONENTS = {
    "act": "parts.latency",
    "env": "parts.env_speed",
    "worlds": "parts.world_speed",
    "modalities": "parts.encoder_steps",
    "memories": "parts.memory_speed",
    "play": "parts.play_speed",
    "media": "parts.report_speed",
    "reading": "parts.reading_speed",
    "blind-play": "parts.blind_play",
}


def _run_component_benchmark(module: str, options: Options) -> None:
    function = f"{__package__}.{module}:main"
    if options.only:
        pkgutil.resolve_name(function)(options)
    else:
        result = processes.call_function(function, options)
        print(f"{result.output}\nPeak memory: {processes.format_peak_memory([result])}")


def _run_scaling_benchmark(options: Options) -> None:
    print(processes.call_function(f"{__package__}.scaling:main", str(options.size)).output, end="")


BENCHMARKS: dict[str, Callable[[Options], None]] = {
    **{name: partial(run_comparison, name) for name in COMPARISONS},
    **{name: partial(_run_component_benchmark, module) for name, module in COMPONENTS.items()},
    "quick": partial(time_recipe, "quick"),
    "headline": partial(time_recipe, fixtures.HEADLINE),
    "scaling": _run_scaling_benchmark,
    "parallel": time_parallel_seeds,
}
GROUPS = {
    "races": list(COMPARISONS),
    "features": [*FEATURES, "act", "env"],
    "recipes": ["quick", "headline", "parallel", "scaling"],
    "parts": ["worlds", "modalities", "memories", "play", "media"],
}


def _parse_arguments() -> tuple[list[str], Options]:
    groups = [f"{group}: {' '.join(names)}." for group, names in GROUPS.items()]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=" ".join([*groups, "Ungrouped: blind-play needs --run; reading needs --data."]),
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="Benchmarks or groups. Default: races features.")
    add("--size", type=float, default=1, help="Multiplier for step and sample counts.")
    add("--repeats", type=int, help="Repetitions. Default: 3 for `races`, otherwise 1.")
    add("--scores", action="store_true", help="Train DQN and DDPG longer, and evaluate them.")
    add("--threads", type=int, help="Torch threads in `races`. Default: the faster of 1 and 2.")
    add(
        "--only",
        metavar="CASE",
        help="Run one implementation, or one size (small or large), in this process for profiling.",
    )
    add("--run", type=Path, metavar="DIR", help="Run directory to use instead of the fixtures.")
    add("--data", type=Path, metavar="DIR", help="LeRobot data set for `reading`.")
    add("--cache", type=Path, default=Options.cache, metavar="DIR", help="Fixture cache directory.")
    arguments = vars(parser.parse_args())
    for key in ("size", "repeats", "threads"):
        if arguments[key] is not None and not 0 < arguments[key] < math.inf:
            parser.error(f"--{key} must be positive and finite, got {arguments[key]}.")
    if arguments["run"] and not (arguments["run"] / "results.json").is_file():
        parser.error(
            f"--run {arguments['run']} has no results.json. Pass a run's output directory."
        )
    for key in ("run", "data", "cache"):
        arguments[key] = arguments[key] and arguments[key].resolve()
    known = [*GROUPS, *BENCHMARKS, *FEATURES]
    names: list[str] = []
    for name in arguments.pop("names") or ["races", "features"]:
        if name not in known:
            parser.error(f"Unknown benchmark {name!r}. {mb.suggest_name(name, known)}")
        names += GROUPS.get(name, [name])
    return list(dict.fromkeys(names)), Options(**arguments)


def main() -> int:
    """Run the benchmarks named on the command line. Return 1 if any failed, otherwise 0."""
    names, options = _parse_arguments()
    selected: dict[str, Callable[[Options], None]] = {}
    for name in names:
        if name in FEATURES:
            selected["features"] = partial(time_features, [x for x in names if x in FEATURES])
        else:
            selected[name] = BENCHMARKS[name]
    failed = False
    with limit_cpu_affinity(CORES):
        print(f"Size {options.size:g}, on cores {sorted(os.sched_getaffinity(0))}.")
        for name, benchmark in selected.items():
            print(f"\n## {name}\n", flush=True)
            start = time.perf_counter()
            try:
                benchmark(options)
            except BenchmarkError as error:
                print(error, file=sys.stderr)
                failed = True
            print(f"\n{name} took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
