"""Names the arrays of a Minari episode, whatever its storage format."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

import modalbridge as mb

ACTIONS = "actions"
DEFAULT_SENSOR = "observation"


def build_recording(
    location: str,
    files: Sequence[Path],
    arrays: Mapping[str, Callable[[], mb.Stream]],
    sensors: Collection[str],
) -> mb.Recording:
    """Return an episode of `arrays`, by paths such as "observations/arm/0".

    The parts of a Tuple or Dict action must be in element order.
    """
    streams: dict[str, mb.Stream | Callable[[], mb.Stream]] = {}
    actions = []
    for key, describe in arrays.items():
        root, _, leaf = key.partition("/")
        if root == ACTIONS:
            actions.append(describe)
        elif root not in ("terminations", "truncations"):  # The episodes are already separate.
            name = (leaf or DEFAULT_SENSOR) if root == "observations" else key
            if name != ACTIONS or name in sensors:
                streams[name] = describe
    if ACTIONS in arrays:
        streams.setdefault(ACTIONS, arrays[ACTIONS])
    elif (parts := [x() for x in actions]) and all(x.dtype.kind in "biuf" for x in parts):
        streams.setdefault(ACTIONS, _concatenate_elements(parts))
    return mb.Recording(location, streams, files, [ACTIONS])


def _concatenate_elements(parts: Sequence[mb.Stream]) -> mb.Stream:
    def open_reader(scratch_dir: Path | None) -> mb.RowReader:
        readers = [part.open(scratch_dir) for part in parts]
        return lambda rows: np.hstack([read(rows).reshape(len(rows), -1) for read in readers])

    shape = (parts[0].shape[0], sum(math.prod(part.shape[1:]) for part in parts))
    return mb.Stream(shape, np.result_type(*(part.dtype for part in parts)), open_reader)
