"""Time and decoder passes per training step of each encoder, by number of modalities."""

import time
from statistics import median

import torch
from torch import Tensor, nn

import modalbridge as mb

from ..options import Options

MODALITY_COUNTS = 2, 4, 8
VECTOR_SIZE, BATCH_SIZE = 64, 256
WARM_UP, STEPS = 3, 15


def time_encoder_step(registry: mb.Registry, name: str, count: int, steps: int) -> str:
    """Time the forward and backward pass of encoder `name` on `count` float32 `vector` modalities.

    Return the median over `steps` and the number of decoder passes, formatted as a table cell.
    """
    vector, plugin = registry.get("modality", "vector"), registry.get("encoder", name)
    sensor = mb.SensorSpec(shape=(VECTOR_SIZE,), dtype="float32")
    modalities = {f"m{i}": vector.load()(vector.config(), sensor) for i in range(count)}
    try:
        encoder = plugin.load()(plugin.config(), modalities)
    except mb.SettingError:
        return "unsupported"
    decoded: list[int] = []

    def record_batch_size(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        decoded.append(len(inputs[0]))

    for _, decoder in getattr(encoder, "decoders", {}).items():
        decoder.register_forward_pre_hook(record_batch_size)
    batch = mb.Batch.complete(
        {key: torch.randn(BATCH_SIZE, 1, 2, VECTOR_SIZE) for key in modalities}
    )
    seconds = []
    for _ in range(WARM_UP + steps):
        decoded.clear()
        start = time.perf_counter()
        torch.stack(list(encoder.losses(batch).values())).sum().backward()
        seconds.append(time.perf_counter() - start)
    return f"{1000 * median(seconds[WARM_UP:]):.1f} ms, {sum(decoded) // BATCH_SIZE}"


def main(options: Options) -> None:
    """Print one table row per installed encoder."""
    torch.set_num_threads(1)
    registry = mb.Registry.installed()
    print("| Encoder |", " | ".join(f"N = {count}" for count in MODALITY_COUNTS), "|")
    for plugin in registry.list_plugins("encoder"):
        cells = [
            time_encoder_step(registry, plugin.name, count, options.scale_count(STEPS))
            for count in MODALITY_COUNTS
        ]
        print(f"| `{plugin.name}` |", " | ".join(cells), "|")
