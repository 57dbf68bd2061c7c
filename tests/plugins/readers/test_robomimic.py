"""The `robomimic` reader."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import modalbridge as mb
from tests.plugins.readers.reading import open_logs, read_pairs


@pytest.fixture(autouse=True)
def _write_demos():
    with h5py.File("demos.hdf5", "w") as file:
        for number in (10, 2, 1):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/joints"] = demo["next_obs/joints"] = np.full((4, 1), float(number))
            demo["obs/time"], demo["actions"] = np.zeros((4, 2)), np.arange(4.0)[:, None]
            demo["dones"], demo["rewards"] = [0, 1, 1, 1], np.zeros(4)
        file["mask/train"] = np.array([b"demo_10", b"demo_1", b"demo_77"])


def test_episodes_are_the_demos_in_numeric_order():
    pairs, summary = read_pairs("demos.hdf5", "joints")
    assert pairs.features["joints"][pairs.starts].ravel().tolist() == [1, 2, 10]
    assert pairs.previous_actions.ravel().tolist() == [0, 0, 1, 2] * 3
    assert summary.unused == ["rewards", "time"]


def test_mask_selects_the_demos_that_exist():
    pairs, _ = read_pairs("demos.hdf5", "joints", reader={"type": "robomimic", "mask": "train"})
    assert pairs.features["joints"][pairs.starts].ravel().tolist() == [1, 10]
    with pytest.raises(mb.InputError, match="Did you mean 'train'"):
        open_logs("demos.hdf5", ["joints"], {"type": "robomimic", "mask": "trian"})


def test_truncated_pointer_or_other_hdf5_file_is_named():
    Path("short.hdf5").write_bytes(Path("demos.hdf5").read_bytes()[:-10])
    Path("pointer.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    h5py.File("other.hdf5", "w").close()
    for name, problem in [("short", "cannot"), ("pointer", "is a Git LFS"), ("other", "has no")]:
        with pytest.raises(mb.InputError, match=rf"{name}\.hdf5 {problem}"):
            open_logs(f"{name}.hdf5", ["joints"])
