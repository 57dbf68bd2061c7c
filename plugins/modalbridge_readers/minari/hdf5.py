"""Minari's HDF5 storage: one group per episode."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

import h5py

import modalbridge as mb

from ..hdf5_arrays import describe_dataset, list_dataset_keys
from .episodes import build_recording


def list_episodes(metadata: Path, episodes: range, sensors: Collection[str]) -> list[mb.Recording]:
    """Return the `episodes` of the HDF5 file next to `metadata`."""
    path, recordings = metadata.with_name("main_data.hdf5"), []
    with mb.wrap_read_errors(path), h5py.File(path, "r") as file:
        for group in (f"episode_{index}" for index in episodes):
            arrays = {
                key.replace("/_index_", "/"): partial(describe_dataset, path, f"{group}/{key}")
                for key in sorted(list_dataset_keys(file[group]), key=_get_element_order)
            }
            location = f"{path} ({group})"
            recordings.append(build_recording(location, [metadata, path], arrays, sensors))
    return recordings


def _get_element_order(key: str) -> list[str]:
    """Return a sort key that orders a tuple's elements by index, and a dict's by name."""
    return re.sub(r"(?<=/_index_)\d+", lambda index: index[0].zfill(9), key).split("/")
