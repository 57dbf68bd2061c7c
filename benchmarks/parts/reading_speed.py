"""CPU time and peak memory of reading a LeRobot data set into pairs, against decoding its videos.

Decoding is PyAV's loop to RGB arrays. Reading is `mb.read_logs` into files. A run adds validating
the recipe, hashing the data set and caching the pairs. Each round is a new process on one thread,
after a warm-up for imports. Memory is peak RSS, including mapped files.
"""

import json
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities

from .. import processes
from ..figures import format_median_range, print_header, print_row
from ..options import BenchmarkError, Options

FACTOR, IMAGE_SIZE = 10, 32


def build_recipe(path: Path, camera: str) -> mb.Recipe:
    """Return a recipe whose protocol only reads `camera` and the state from `path`."""

    class Collect(mb.TransferProtocol):
        def run(self, trial: mb.Trial) -> None:
            trial.collect(trial.recipe.modalities)

    registry = mb.Registry.installed()
    registry.add("protocol", "collect", registry.get("protocol", "pretrain").config, Collect)
    image = {"type": "image", "sensor": camera, "layout": "HWC", "size": IMAGE_SIZE}
    tables: dict[str, Any] = {
        "threads": 1,
        "data": {"path": str(path)},
        "modalities": {"camera": image, "observation.state": {"type": "vector"}},
        "encoder": {"type": "avae"},
        "protocol": {"type": "collect"},
    }
    return mb.Recipe.from_dict(tables, registry=registry)


def time_reading(path: Path, camera: str) -> float:
    """Return the CPU seconds of reading `path` into pairs on disk."""
    recipe = build_recipe(path, camera)
    modalities = build_modalities(recipe, recipe.modalities)
    with TemporaryDirectory() as directory:
        start = time.process_time()
        mb.read_logs(modalities, recipe.data, readers=recipe.readers, folder=directory)
        return time.process_time() - start


def time_run(path: Path, camera: str) -> float:
    """Return the CPU seconds of a run that reads `path` into an empty cache."""
    with TemporaryDirectory() as directory:
        start = time.process_time()
        output, cache = Path(directory, "run"), Path(directory, "cache")
        mb.run(build_recipe(path, camera), output, cache=cache, progress=False, report=False)
        return time.process_time() - start


def time_decoding(path: Path, camera: str) -> float:
    """Return the CPU seconds of decoding every video of `camera` under `path` to RGB arrays."""
    import av  # noqa: PLC0415 (the parent process does not need it)

    start = time.process_time()
    for file in path.glob(f"**/{camera}/**/*.mp4"):
        with av.open(file) as container:
            for frame in container.decode(video=0):
                frame.to_ndarray(format="rgb24")
    return time.process_time() - start


def measure_round(path: Path, warm_up_path: Path, camera: str) -> tuple[float, ...]:
    """Return the CPU seconds of decoding `path`, and the ratios of reading and of a run to that."""
    import torch  # noqa: PLC0415 (the parent process does not need it)

    torch.set_num_threads(1)
    time_run(warm_up_path, camera)
    run = time_run(path, camera)  # First, so that it parses and hashes each file.
    decoding = time_decoding(path, camera)
    return decoding, time_reading(path, camera) / decoding, run / decoding


def main(options: Options) -> None:
    """Print a row for one copy of the data set `options.data`, and one for `FACTOR` copies."""
    if options.data is None or not (info := options.data / "meta/info.json").is_file():
        raise BenchmarkError("Pass --data DIR, a LeRobot data set with a video feature.")
    features = json.loads(info.read_bytes())["features"]
    camera = next(name for name in features if any(options.data.glob(f"**/{name}/**/*.mp4")))
    print_header("Copies", "Decoding, CPU s", "Reading / decoding", "Run / decoding", "Memory")
    with TemporaryDirectory() as directory:
        for index in range(FACTOR):
            shutil.copytree(options.data, Path(directory, str(index)))
        for count, path in {1: Path(directory, "0"), FACTOR: Path(directory)}.items():
            arguments = f"{__name__}:measure_round", path, options.data, camera
            repeats = (options.repeats or 3) if count == 1 else 1
            rounds = [processes.call_function(*arguments) for _ in range(repeats)]
            cells = map(format_median_range, zip(*(x.value for x in rounds), strict=True))
            print_row(count, *cells, processes.format_peak_memory(rounds))
