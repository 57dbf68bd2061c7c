"""Time to write a run's media and report page, measured on a copy of the run."""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import modalbridge as mb
from modalbridge.artifacts.stage_cache import StageCache
from modalbridge.reporting.final_report import write_page, write_run_report

from ..fixtures import get_hyperhot_run
from ..options import Options


def main(options: Options) -> None:
    """Print the wall and CPU time of each reporting step, and the size of report.html."""
    directory = options.run or get_hyperhot_run(options)
    recipe, result = mb.Recipe.load(directory / "recipe.toml"), mb.Result.load(directory)
    with TemporaryDirectory() as temp_directory:
        copy = Path(shutil.copytree(directory, Path(temp_directory, result.folder.resolve().name)))
        result = replace(result, folder=copy)
        stage_cache = StageCache(Path(temp_directory, ".cache"))
        steps: dict[str, Callable[[], None]] = {
            "media and page": lambda: write_run_report(result, recipe, stage_cache),
            "with cached media": lambda: write_run_report(result, recipe, stage_cache),
            "page alone": lambda: write_page(result),
        }
        for label, write in steps.items():
            wall, cpu = time.perf_counter(), time.process_time()
            write()
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"{label:18} {wall:6.2f} s ({cpu:.2f} s of this process's CPU)")
        print(f"{'report.html':18} {(copy / 'report.html').stat().st_size / 1e6:6.2f} MB")
