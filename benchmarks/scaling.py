"""Scaling of CPU time and peak memory with ten times the pairs, steps or seeds.

Each row is `mb.run` on Hyperhot in a new process, with one thread and an empty cache, after a
warm-up run for imports and compilation. Ratios are relative to the base row. "stage" is the time
in the affected stages, and "overhead" is the time outside all stages; the CPU time is divided
between them in proportion to wall time. Memory is RSS minus mapped files.
`--size` multiplies the base run's pairs and steps.
"""

import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

import modalbridge as mb

FACTOR = 10
SAMPLE_SECONDS = 0.01
BASE = {"data.pairs": 10_000, "encoder.steps": 50, "agent.steps": 10_000}
FIXED = {
    "agent.warm_up": 100,
    # The base run also fills the buffer, so its expected growth does not affect the ratios.
    "agent.replay_size": 10_000,
    "protocol.episodes": 8,
    "protocol.test": [["sound"]],
    "protocol.controls": False,
}
# For each case: the recipe keys to multiply by FACTOR, and the stages that they affect.
CASES = {
    "pairs": (["data.pairs"], ["data"]),
    "steps": (["encoder.steps", "agent.steps"], ["encoder", "agent"]),
    "seeds": (["seeds"], ["data", "encoder", "agent", "evaluate"]),
}


@dataclass
class CpuTime:
    """The CPU seconds of a run, in total and by stage."""

    seconds: float
    stages: dict[str, float]

    @property
    def overhead(self) -> float:
        """The CPU seconds spent outside all stages."""
        return self.seconds - sum(self.stages.values())


def build_overrides(size: float, scaled_keys: list[str]) -> dict[str, Any]:
    """Return overrides for `BASE` times `size`, with `scaled_keys` multiplied by `FACTOR`."""
    counts = {key: round(count * size) for key, count in BASE.items()} | {"seeds": 1}
    counts |= {key: counts[key] * FACTOR for key in scaled_keys}
    return FIXED | counts | {"seeds": list(range(counts["seeds"]))}


def time_run(overrides: dict[str, Any]) -> CpuTime:
    """Run `quick` with `overrides` on one thread and return its CPU time."""
    import torch  # noqa: PLC0415 (the parent process does not need it)

    torch.set_num_threads(1)
    recipe = mb.Recipe.load("quick", overrides)
    with (
        TemporaryDirectory() as temp_directory,
        redirect_stderr(StringIO()),  # Short training causes an alignment warning.
    ):
        output, cache = Path(temp_directory, "run"), Path(temp_directory, "cache")
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        result = mb.run(recipe, output, cache=cache, progress=False, report=False)
        cpu_time = CpuTime(time.process_time() - cpu_start, {})
        # A run records its stages' wall time, which other work on the machine inflates.
        utilization = cpu_time.seconds / (time.perf_counter() - wall_start)
    for stage in result.stages:
        seconds = utilization * stage.seconds
        cpu_time.stages[stage.name] = cpu_time.stages.get(stage.name, 0) + seconds
    return cpu_time


def measure_run(overrides: dict[str, Any]) -> tuple[CpuTime, float]:
    """Return a run's CPU time and peak MB. It polls, because the OS peak includes mapped files."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(time_run, build_overrides(0.1, [])).result()
        process = psutil.Process(pool.submit(os.getpid).result())
        run, peak = pool.submit(time_run, overrides), 0
        while not run.done():
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(SAMPLE_SECONDS)
        return run.result(), peak / 1e6


def main(size: str = "1") -> None:
    """Print the scaling table for a base run scaled by `size`."""

    def print_line(label: str, *cells: str) -> None:
        print(f"{label:10}", *(f"{cell:>18}" for cell in cells), flush=True)

    def format_ratio(value: float, base: float) -> str:
        return f"{value:.2f} ({value / base:5.2f}x)"

    print_line("", "CPU seconds", "stage", "overhead", "peak MB")
    base, base_peak = measure_run(build_overrides(float(size), []))
    print_line(
        "base",
        *(f"{x:.2f}" for x in (base.seconds, base.seconds - base.overhead, base.overhead)),
        f"{base_peak:.2f}",
    )
    for name, (scaled_keys, stages) in CASES.items():
        cpu_time, peak = measure_run(build_overrides(float(size), scaled_keys))
        stage_seconds, base_seconds = (
            sum(result.stages[stage] for stage in stages) for result in (cpu_time, base)
        )
        print_line(
            f"{FACTOR}x {name}",
            format_ratio(cpu_time.seconds, base.seconds),
            format_ratio(stage_seconds, base_seconds),
            format_ratio(cpu_time.overhead, base.overhead),
            format_ratio(peak, base_peak),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
