"""The tables of a starting recipe for a set of logs, and its file."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w

from ..utils.errors import InputError
from .selection import get_image_layout
from .streams import StreamSummary

_HEADER = (
    "# A starting recipe from `modalbridge inspect`. `modalbridge schema` lists every key.\n\n"
)
_IMAGE_SIZE = 32


def build_recipe_tables(
    sensors: Sequence[StreamSummary], is_complete: Sequence[bool]
) -> dict[str, Any]:
    """Return the modalities of `sensors`, and a protocol that clones the actions if possible.

    `is_complete` is whether each episode has actions, and a step with all of `sensors`.
    """
    modalities: dict[str, dict[str, Any]] = {}
    for sensor in sensors:
        stem = re.sub(r"[^a-z0-9]+", "_", sensor.name.lower()).strip("_")[-48:]
        stem = stem if stem[:1].isalpha() else f"sensor_{stem}".rstrip("_")
        names = (stem if index == 1 else f"{stem}_{index}" for index in count(1))
        name = next(name for name in names if name not in modalities)
        table: dict[str, Any] = {"type": "sound" if sensor.sample_rate else "vector"}
        if layout := get_image_layout(sensor):
            table = {"type": "image", "layout": layout, "size": _IMAGE_SIZE}
        modalities[name] = table | ({} if name == sensor.name else {"sensor": sensor.name})
    tables = {"modalities": modalities, "encoder": {"type": "avae"}}
    complete = [index for index, flag in enumerate(is_complete) if flag]
    if len(complete) < 2:  # Imitation holds out whole episodes.
        return tables | {"protocol": {"type": "pretrain"}}
    train = list(modalities)
    subsets = [[name] for name in train] + ([train] if len(train) > 1 else [])
    protocol: dict[str, Any] = {"type": "imitation", "train": train, "test": subsets}
    # Both parts of the default split must have a complete episode.
    if not 0 < sum(_select_held_out(is_complete)) < len(complete):
        protocol["held_out_episodes"] = _select_held_out(complete)
    return tables | {"agent": {"type": "bc"}, "protocol": protocol}


def _select_held_out[T](episodes: Sequence[T]) -> list[T]:
    """Return every fifth of `episodes`, or else the last, as the protocol does by default."""
    return list(episodes[4::5] or episodes[-1:])


def write_recipe_file(tables: dict[str, Any], path: Path | None, default_name: str) -> Path:
    """Write `tables` to a new file, or return an existing file that has the same content.

    If `path` is None, use the first available of NAME.toml, NAME-2.toml and so on.
    """
    content = (_HEADER + tomli_w.dumps(tables)).encode()
    stem = re.sub(r"\W+", "_", default_name, flags=re.ASCII).strip("_")[:100] or "recipe"
    numbered = (Path(f"{stem}.toml" if n == 1 else f"{stem}-{n}.toml") for n in count(1))
    for candidate in [path] if path else numbered:
        try:
            if candidate.is_file() and candidate.read_bytes() == content:
                return candidate
            with candidate.open("xb") as file:
                file.write(content)
            return candidate
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"Cannot write {candidate}: {error.strerror}. Change --out.") from None
    raise InputError(f"{path} already exists, and was not changed. Pass another --out.")
