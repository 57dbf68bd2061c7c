"""Reads the groups `data/demo_N` of a robomimic file."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

import modalbridge as mb

from . import RobomimicConfig


class RobomimicReader(mb.DatasetReader):
    """Lists one recording per demo, whose sensors are the keys under `obs`."""

    config: RobomimicConfig

    def list_recordings(self, sensors: Collection[str]) -> list[mb.Recording]:
        """Return the demos in numeric order."""
        mb.require_extra("robomimic", "h5py")
        import h5py  # noqa: PLC0415 (needs the extra)

        from ..hdf5_arrays import describe_dataset, list_dataset_keys  # noqa: PLC0415

        recordings = []
        with h5py.File(self.path, "r") as file:
            for demo in self._list_demos(file):
                streams = {
                    key.removeprefix("obs/"): partial(
                        describe_dataset, self.path, f"data/{demo}/{key}"
                    )
                    for key in list_dataset_keys(file["data"][demo])
                    # `dones` marks every successful step, and `next_obs` repeats `obs`.
                    if key != "dones" and not key.startswith("next_obs/")
                }
                location = f"{self.path} ({demo})"
                recordings.append(mb.Recording(location, streams, [self.path], ["actions"]))
        return recordings

    def _list_demos(self, file: Any) -> list[str]:
        names = file["data"] if hasattr(file.get("data"), "keys") else []
        demos = [name for name in names if re.fullmatch(r"demo_\d+", name)]
        if not demos:
            raise mb.InputError(
                f"{self.path} has no group data/demo_N, so it is not a robomimic file. For "
                "Minari, set data.path to the directory; for another format, set reader.type."
            )
        if (mask := self.config.mask) is not None:
            if mask not in (masks := list(file.get("mask", []))):
                hint = mb.suggest_name(mask, masks)
                raise mb.InputError(f"{self.path} has no filter key reader.mask={mask!r}. {hint}")
            demos = list(set(demos) & set(file["mask"][mask].asstr()[:]))
        return sorted(demos, key=lambda name: int(name.removeprefix("demo_")))
