"""Minari's storage formats, against Minari's own loader."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import modalbridge as mb
from tests.plugins.readers.reading import read_pairs


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("jpeg", [False, True])
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_nested_observations_and_actions_match_minari_loader(data_format, jpeg, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    rng = np.random.default_rng(0)
    observations = {
        "eye": rng.integers(256, size=(4, 32, 32, 3), dtype=np.uint8),
        "arm.left": (rng.random((4, 2, 3), np.float32), np.arange(4)),
        "say": ["go", "up", "go", "no"],
    }
    arm = spaces.Tuple([spaces.Box(0, 1, (2, 3)), spaces.Discrete(4)])
    eye = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    episode = minari.data_collector.EpisodeBuffer(
        observations=observations,
        actions={"z": np.array([1, 2, 0]), "a": np.float32([[3, 4], [5, 6], [7, 8]])},
        rewards=[0.0] * 3,
        terminations=[False, False, True],
        truncations=[False] * 3,
    )
    dataset = minari.create_dataset_from_buffers(
        "toy-v0",
        [episode] * 2,
        observation_space=spaces.Dict({"eye": eye, "arm.left": arm, "say": spaces.Text(2)}),
        action_space=spaces.Dict(z=spaces.Discrete(3), a=spaces.Box(0, 9, (2,))),
        data_format=data_format,
        jpeg_encoding=jpeg,
    )
    pairs, summary = read_pairs("toy-v0", "eye", "arm.left/0", "arm.left/1", "say", text_bytes=2)
    assert np.array_equal(pairs.features["eye"][4:], dataset[1].observations["eye"])
    assert np.array_equal(pairs.features["arm.left/0"][4:], observations["arm.left"][0])
    assert pairs.features["arm.left/1"].ravel().tolist() == [0, 1, 2, 3] * 2
    assert pairs.features["say"].tobytes() == b"goupgono" * 2
    assert pairs.previous_actions.tolist() == [[0, 0, 0], [3, 4, 1], [5, 6, 2], [7, 8, 0]] * 2
    assert (summary.episodes, summary.unused, summary.lossy) == (2, ["rewards"], ["eye"] * jpeg)
    file = max(Path("toy-v0").rglob(f"*.{data_format}"))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(mb.InputError, match=f"{file} cannot be read"):
        read_pairs("toy-v0", "eye")
