"""Logs are read whole: under other formats' names, from subdirectories, with the rest listed."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import modalbridge as mb
from modalbridge.cli import main
from modalbridge.training.log_reading import find_log_warnings
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import make_vector_spec

# Three episodes, of 4, 3 and 5 steps.
IDS = np.repeat([0, 1, 2], [4, 3, 5])
STEPS = np.r_[0:4, 0:3, 0:5]
FIRST, LAST = STEPS == 0, np.roll(STEPS == 0, -1)
LAST_TWO = LAST | np.roll(LAST, -1)
ROWS = np.arange(12, dtype=np.float32)[:, None]


def read_logs(path="log.npz", sensor="a", spec=None):
    modalities = {"a": Vector(VectorConfig(sensor=sensor), spec or make_vector_spec(1))}
    return mb.read_logs(modalities, mb.DataConfig(path=path))


def save_arrays(path, **arrays):
    """Save `arrays` as the .npz file `path`, or else as .npy files in the directory `path`."""
    if path.endswith(".npz"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)
        return
    for name, array in arrays.items():
        Path(path, name).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path(path, f"{name}.npy"), array)


BOUNDARY_ARRAYS = {
    "terminations": {"terminations": LAST},
    "Minari": {"terminations": LAST & (IDS == 0), "truncations": LAST & (IDS > 0)},
    "episode_index": {"episode_index": IDS},
    "frame_index": {"frame_index": STEPS},
    "next.done": {"next.done": LAST},
    "LeRobot": {
        "episode_index": IDS,
        "frame_index": STEPS,
        "timestamp": np.float32(STEPS / 30),
        "next.done": LAST_TWO,
    },
    "is_first": {"is_first": FIRST},
    "is_last": {"steps/is_last": LAST},
    "is_terminal": {"is_terminal": LAST},
    "RLDS": {"is_first": FIRST, "is_last": LAST, "is_terminal": LAST_TWO & ~LAST & (IDS == 1)},
}


@pytest.mark.parametrize("convert", [str, str.upper, lambda name: name.title().replace("_", "")])
@pytest.mark.parametrize("case", BOUNDARY_ARRAYS)
def test_boundary_names_of_other_formats_split_episodes_in_any_letter_case(case, convert):
    np.savez("log", a=ROWS, **{convert(name): x for name, x in BOUNDARY_ARRAYS[case].items()})
    pairs, summary = read_logs()
    assert pairs.starts.tolist() == FIRST.tolist()
    assert (summary.episodes, summary.gaps, summary.conflicts, summary.unused) == (3, 0, [], [])


@pytest.mark.parametrize("name", ["Timestamp", "TIME", "A_timestamp"])
def test_time_and_action_aliases_are_read(name):
    np.savez("log", a=ROWS[::-1], Action=np.arange(12)[::-1], **{name: ROWS[::-1] / 4})
    pairs, summary = read_logs()
    assert np.array_equal(pairs.features["a"], ROWS)
    assert pairs.previous_actions.tolist() == [0, *range(11)]
    assert summary.frames_per_second == 4


@pytest.mark.parametrize("save", [np.savez, save_arrays])
def test_scalar_metadata_of_a_file_is_listed_as_unused(save):
    Path("logs").mkdir()
    for index in range(2):
        save(f"logs/{index}", a=ROWS, episode_id=index, timestamp=1.7e9, timeout=30.0)
    summary = read_logs("logs")[1]
    assert (summary.episodes, summary.unused) == (2, ["episode_id", "timeout", "timestamp"])


def test_sensor_named_like_metadata_is_a_sensor():
    np.savez("log", Action=ROWS, timestamp=ROWS, time=ROWS / 2)
    pairs, summary = read_logs(sensor="Action")
    assert np.array_equal(pairs.features["a"], ROWS)
    assert not pairs.previous_actions.any()
    assert (summary.frames_per_second, summary.unused) == (2, ["timestamp"])


@pytest.mark.parametrize(
    ("arrays", "starts", "episode_count"),
    [
        ({"episode_index": IDS, "done": np.arange(12) == 8}, [0, 4, 7, 9], 3),
        ({"is_first": FIRST, "done": np.arange(12) == 8}, [0, 4, 7, 9], 4),
        ({"episode_index": IDS % 2, "frame_index": STEPS}, [0, 4, 9], 2),  # A reused ID.
    ],
)
def test_conflicting_boundary_splits_stacks_and_warns(arrays, starts, episode_count):
    np.savez("log", a=ROWS, **arrays)
    pairs, summary = read_logs()
    assert (np.flatnonzero(pairs.starts).tolist(), summary.episodes) == (starts, episode_count)
    [warning] = find_log_warnings(summary, None)
    assert f"{list(arrays)[1]!r} marks episode boundaries" in warning


def test_skipped_frame_index_is_a_gap():
    np.savez("log", a=ROWS, frame_index=np.r_[0:5, 8:15])
    pairs, summary = read_logs()
    assert (np.flatnonzero(pairs.starts).tolist(), summary.episodes, summary.gaps) == ([0, 5], 1, 1)


def test_flags_may_omit_the_final_observation_of_one_episode_only():
    np.savez("log", a=ROWS, terminations=np.arange(11) == 10)
    assert np.flatnonzero(read_logs()[0].starts).tolist() == [0]
    np.savez("log", a=ROWS, terminations=LAST[:-1])
    with pytest.raises(mb.InputError, match="'terminations' has 11 rows for 12 frames"):
        read_logs()


def test_subdirectories_are_read_once_in_natural_order():
    save_arrays("logs/a.npz", a=ROWS[:2])
    save_arrays("logs/day2/robot/run.npz", a=ROWS[2:5], reward=ROWS[2:5])
    save_arrays("logs/day10/run1", a=ROWS[5:8], **{"info/lives": ROWS[5:8]})
    save_arrays("logs/day10/run2", a=ROWS[8:])
    save_arrays("logs/calibration/camera.npz", matrix=np.eye(3))
    save_arrays("logs/calibration", offsets=np.zeros(3))
    save_arrays("logs/.trash/run.npz", a=ROWS)
    Path("logs/day2/parent").symlink_to("..")
    pairs, summary = read_logs("logs")
    assert np.array_equal(pairs.features["a"], ROWS)
    assert np.flatnonzero(pairs.starts).tolist() == [0, 2, 5, 8]
    skipped = ["calibration/camera.npz", "calibration/offsets.npy"]
    assert summary.unused == ["info/lives", "reward", *skipped]


def test_nested_npy_file_is_a_sensor_with_its_parent_directory_flags():
    save_arrays("logs", **{"observation/a": ROWS, "is_first": FIRST})
    assert read_logs("logs", "observation/a")[0].starts.tolist() == FIRST.tolist()
    with pytest.raises(mb.InputError, match=r"no logs of \['b'\]\. It has .*observation/a\.npy"):
        read_logs("logs", "b")


def test_run_lists_unused_arrays_in_terminal_and_results_after_a_change(monkeypatch, capsys):
    rng = np.random.default_rng(0)
    save_arrays("logs", a=rng.random((60, 1)), b=rng.random((60, 1)), lidar=np.zeros(60))
    Path("recipe.toml").write_text(
        'data.path = "logs"\nprotocol.type = "pretrain"\n'
        'modalities = { a.type = "vector", b.type = "vector" }\n'
        'encoder = { type = "avae", steps = 1, batch_size = 4, latent_dim = 2 }\n'
    )
    mb.run(mb.Recipe.load("recipe.toml"), "first", progress=False, report=False)
    save_arrays("logs", new_episode=np.zeros(60))
    monkeypatch.setattr("sys.argv", ["modalbridge", "run", "recipe.toml", "--out", "second"])
    with pytest.raises(SystemExit) as exc_info:
        main()
    assert not exc_info.value.code
    table = capsys.readouterr().out.partition("Unused arrays")[2]
    assert "lidar" in table
    assert "new_episode" in table
    logs = json.loads(Path("second/results.json").read_text())["logs"]
    assert logs["unused"] == ["lidar", "new_episode"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_nested_minari_datasets_with_uint8_discrete_observations_and_no_spaces(monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("logs").resolve()))
    for name, first in (("first-v0", 0), ("second-v0", 3)):
        episode = minari.data_collector.EpisodeBuffer(
            observations=(np.arange(first, first + 3, dtype=np.uint8), np.zeros(3, np.int64)),
            actions=np.array([1, 0]),
            rewards=[0.0] * 2,
            terminations=[False, True],
            truncations=[False] * 2,
            infos={"lives": np.ones(3)},
        )
        space = spaces.Tuple([spaces.Discrete(9, dtype=np.uint8), spaces.Discrete(2)])
        minari.create_dataset_from_buffers(
            name, [episode], observation_space=space, action_space=spaces.Discrete(2)
        )
    metadata = Path("logs/second-v0/data/metadata.json")
    fields = json.loads(metadata.read_text())
    metadata.write_text(json.dumps({k: v for k, v in fields.items() if not k.endswith("_space")}))
    pairs, summary = read_logs("logs", "0", mb.SensorSpec(shape=(), dtype="uint8"))
    assert pairs.features["a"].ravel().tolist() == list(range(6))
    assert (summary.episodes, summary.unused) == (2, ["1", "infos/lives", "rewards"])
    metadata.write_text(json.dumps(fields | {"data_format": "zarr"}))
    with pytest.raises(mb.InputError, match="data_format='zarr'"):
        read_logs("logs", "0")
