import json
import statistics
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import modalbridge as mb
from modalbridge.cli import main
from modalbridge.data.logs.pairing import has_clock_restart
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import CounterConfig, CounterWorld, make_vector_avae, make_vector_spec

A = np.arange(24, dtype=np.float32).reshape(12, 2)
B = 100 + A
SECONDS = np.arange(12) / 10


def read_logs(path="log.npz", specs=None, world=None, directory=None, **data):
    specs = specs or {"a": make_vector_spec(2), "b": make_vector_spec(2)}
    modalities = {name: Vector(VectorConfig(), spec) for name, spec in specs.items()}
    return mb.read_logs(modalities, mb.DataConfig(path=path, **data), world, folder=directory)


def get_first_features(pairs, name):
    values, present = pairs.features[name][:, 0].tolist(), pairs.present[name]
    return [
        value if is_present else None for value, is_present in zip(values, present, strict=True)
    ]


def save_npy(directory, **arrays):
    Path(directory).mkdir()
    for name, array in arrays.items():
        np.save(Path(directory, name), array)


@pytest.mark.parametrize("config", [CounterConfig(start=-1), CounterConfig(continuous=True)])
@pytest.mark.parametrize("layout", ["one file", "episodes", "npy"])
def test_logged_pairs_match_collected_pairs(config, layout):
    world, counts = CounterWorld(config), {"count": Vector(VectorConfig(), make_vector_spec(1))}
    live = mb.collect_pairs(world, counts, mb.DataConfig(pairs=104))
    # The equivalent log: 13 episodes that count 0 to 7, with 7 actions each.
    count = (100 * np.arange(13)[:, None] + np.arange(8))[..., None].astype(float)
    actions = np.array(world.received).reshape(13, 7, -1)
    padded = np.concatenate([actions, actions[:, :1]], axis=1).reshape(104, -1)
    flat = {"count": count.reshape(104, 1), "actions": padded}
    if layout == "npy":
        save_npy("logs", **flat, terminated=np.arange(104) % 8 == 7)
    else:
        Path("logs").mkdir()
    if layout == "one file":
        np.savez_compressed("logs/all", **flat, episode_starts=np.arange(104) % 8 == 0)
    for index in range(13 * (layout == "episodes")):
        np.savez(f"logs/run{index}", count=count[index], actions=actions[index])
    _, summary = read_logs("logs", {"count": make_vector_spec(1)}, world.spec, directory="pairs")
    logged = mb.Pairs.open("pairs")
    assert np.array_equal(logged.features["count"], live.features["count"])
    assert np.array_equal(logged.starts, live.starts)
    assert logged.previous_actions == pytest.approx(live.previous_actions, abs=1e-6)
    assert (summary.episodes, summary.frames, summary.dropped) == (13, 104, 0)


SHUFFLED = np.random.default_rng(0).permutation(12)
NANOSECONDS = 1_700_000_000 * 10**9 + np.arange(12) * 10**8
DATES = NANOSECONDS.astype("M8[ns]")
ARRAY_LAYOUTS = {
    "keys reversed": {"b": B, "a": A},
    "float64": {"a": A.astype(float), "b": B.astype(np.float16)},
    "Fortran": {"a": np.asfortranarray(A), "b": B},
    "big-endian": {"a": A.astype(">f4"), "b": B.astype(">f8"), "time": SECONDS.astype(">f8")},
    "unread pickles": {"a": A, "b": B, "rewards": np.array([{}]), "infos": np.array([{}])},
    "dates": {
        "a": A,
        "b": B,
        "a_time": DATES,
        "b_time": DATES.astype("M8[ms]") - np.timedelta64(1, "ms"),
    },
    "unsorted": {"a": A[SHUFFLED], "a_time": SECONDS[SHUFFLED], "b": B, "b_time": SECONDS},
    "columns": {"a": A, "b": B, "time": SECONDS[:, None], "done": np.zeros((12, 1))},
}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("case", ARRAY_LAYOUTS)
def test_pairs_are_independent_of_array_layout(case, save, mapped, monkeypatch):
    if mapped:
        monkeypatch.setattr("modalbridge_readers.numpy_files.arrays.IN_MEMORY_BYTES", 16)
        monkeypatch.setattr("modalbridge.training.log_reading.CHUNK_ELEMENTS", 10)
    Path("logs").mkdir()
    Path("logs/._log.npz").write_bytes(b"\0\5\26\7")
    save("logs/log", **ARRAY_LAYOUTS[case])
    pairs, summary = read_logs("logs")
    assert np.array_equal(pairs.features["a"], A)
    assert np.array_equal(pairs.features["b"], B)
    assert (pairs.starts.nonzero()[0].tolist(), summary.masked) == ([0], {"a": 0, "b": 0})


def test_integer_nanoseconds_keep_full_precision():
    np.savez("log", a=A, a_time=NANOSECONDS, b=B, b_time=NANOSECONDS + 1)
    assert get_first_features(read_logs(time_unit="ns", clock="a")[0], "b") == [None, *B[:-1, 0]]


def test_interleaved_episodes_with_restarting_timestamps_are_sorted():
    np.savez("log", a=A, b=B, episode=np.arange(12) % 2, time=np.arange(12) // 2 / 10)
    pairs, _ = read_logs()
    assert get_first_features(pairs, "a") == [*range(0, 24, 4), *range(2, 24, 4)]
    assert pairs.starts.nonzero()[0].tolist() == [0, 6]


@pytest.mark.parametrize("name", ["time", "a_time", "b_time"])
@pytest.mark.parametrize("lengths", [(300, 100), (100, 100), (2000, 20), (6,) * 30])
@pytest.mark.parametrize("jitter", [0, 0.004, 0.07])
def test_restarting_timestamps_require_episode_ids(name, lengths, jitter):
    steps = np.concatenate([np.arange(length) for length in lengths])
    times = steps / 20 + np.random.default_rng(0).uniform(0, jitter, len(steps))
    rows = np.arange(len(steps))
    arrays = {"a": np.c_[rows, rows], "b": np.c_[rows, rows]}
    monotonic = {} if name == "time" else {"a_time": rows / 20, "b_time": rows / 20}
    np.savez("log", **arrays, **monotonic | {name: times})
    with pytest.raises(mb.InputError, match=f"'{name}' (restarts|has mostly duplicate)"):
        read_logs(clock="a")
    episode = np.cumsum(steps == 0)
    np.savez("log", **arrays, time=times, episode=episode)
    assert get_first_features(read_logs()[0], "a") == sorted(
        rows, key=lambda row: (episode[row], times[row])
    )


@pytest.mark.parametrize("max_delay", [1.5, 5, 50, 10_000])
@pytest.mark.parametrize("fraction", [0.02, 1])
def test_delayed_rows_are_sorted_by_timestamp(max_delay, fraction):
    rng, rows = np.random.default_rng(0), np.arange(2000)
    delays = rng.uniform(0, max_delay, 2000) * (rng.random(2000) < fraction)
    arrival_order = np.argsort((rows + delays) % 2000)
    np.savez("log", a=np.c_[arrival_order, arrival_order], time=arrival_order / 20)
    assert get_first_features(read_logs(specs={"a": make_vector_spec(2)})[0], "a") == rows.tolist()


def test_lowest_rate_sensor_is_masked_in_file_without_it():
    Path("logs").mkdir()
    np.savez("logs/1", a=A, a_time=SECONDS, b=B[::4], b_time=SECONDS[::4])
    np.savez("logs/2", a=A, a_time=SECONDS)
    assert get_first_features(read_logs("logs")[0], "b") == [*B[::4, 0].repeat(4), *[None] * 12]


@pytest.mark.parametrize("lost_count", [0, 1])
@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
def test_sensors_with_offset_timestamps_align_to_same_frame(first, second, lost_count):
    rows, arrays = np.arange(100), {}
    for name, indices, delay in [(first, rows[: 100 - lost_count], 0), (second, rows, 1e-4)]:
        arrays |= {name: np.c_[indices, indices], f"{name}_time": indices / 100 + delay}
    np.savez("log", **arrays)
    pairs, summary = read_logs()
    assert summary.clock == second
    assert (
        get_first_features(pairs, "a")[:99]
        == get_first_features(pairs, "b")[:99]
        == list(range(99))
    )


@pytest.mark.parametrize("state", [A[:7], ["RUN"] * 12, np.array([{}] * 12), 3, A.astype(complex)])
def test_invalid_unrequested_arrays_are_ignored(state):
    np.savez("log", a=A, b=B, state=state, actions=np.array([{}] * 12))
    pairs, _ = read_logs(actions=False)
    assert (get_first_features(pairs, "b"), pairs.state) == (B[:, 0].tolist(), None)


def test_invalid_explicit_probe_is_rejected():
    np.savez("log", a=A, b=B, state=A[:7])
    with pytest.raises(mb.InputError, match="'state' has 7 rows"):
        read_logs(probe="state")


def truncate_file(path, count):
    Path(path).write_bytes(Path(path).read_bytes()[:-count])


def save_corrupt_log():
    np.savez("log", a=np.ones((2000, 2)), b=np.ones((2000, 2)))
    content = bytearray(Path("log.npz").read_bytes())
    content[-1000] ^= 1
    Path("log.npz").write_bytes(content)


def make_log_writer(**changes):
    return lambda: np.savez("log", **{"a": A, "b": B} | changes)


INVALID_LOGS = [
    (make_log_writer(b=B[:9]), "log.npz: the array 'b' has 9 rows, but 'a' has 12"),
    (make_log_writer(b=B.astype(complex)), "log.npz: the array 'b' is complex128"),
    (make_log_writer(b=B.astype(object)), "log.npz: the array 'b' contains pickled"),
    (make_log_writer(b=1.0), "log.npz: the array 'b' is a scalar"),
    (
        make_log_writer(b=B * np.nan),
        "log.npz: of 12 frames, none has every modality: it has a in 12, b in 0",
    ),
    (make_log_writer(b_present=np.ones(3, bool)), "log.npz: the array 'b_present' has 3 rows"),
    (
        make_log_writer(episode_starts=np.arange(12)),
        "log.npz: the array 'episode_starts' has values other",
    ),
    (make_log_writer(actions=np.zeros(5)), "log.npz: the array 'actions' has 5 rows"),
    (make_log_writer(time=NANOSECONDS), "log.npz: the array 'time' has integer timestamps"),
    (make_log_writer(time=NANOSECONDS / 1e6), "log.npz: the array 'time' is too large"),
    (
        make_log_writer(time=np.float32(NANOSECONDS / 1e9)),
        "log.npz: the array 'time' has mostly duplicate",
    ),
    (make_log_writer(a_time=SECONDS, b_time=SECONDS + 1e6), "none has every modality"),
    (make_log_writer(time=SECONDS[SHUFFLED], done=np.arange(12) == 5), "'time' is out of order"),
    (
        make_log_writer(time=SECONDS % 0.6, done=SECONDS == 0.5, b_time=SECONDS),
        "'b_time' cannot be aligned",
    ),
    (lambda: np.savez("log", a=A, bb=B), "log.npz has no array 'b'. Did you mean 'bb'?"),
    (lambda: (make_log_writer()(), truncate_file("log.npz", 30)), "log.npz cannot be read"),
    (save_corrupt_log, "log.npz: the array 'b' cannot be read (Bad CRC"),
    (
        lambda: (save_npy("log.npz", a=A, b=B), truncate_file("log.npz/b.npy", 8)),
        "b.npy: the array 'b' is truncated by 8 bytes",
    ),
    (lambda: Path("log.npz").mkdir(), "log.npz contains no logs"),
    (lambda: None, "log.npz does not exist"),
]
RECIPE = """
data.path = "log.npz"
modalities = { a.type = "vector", b.type = "vector" }
encoder.type = "avae"
protocol.type = "pretrain"
"""


@pytest.mark.parametrize(("write", "message"), INVALID_LOGS, ids=[item[1] for item in INVALID_LOGS])
def test_invalid_logs_exit_with_code_2_and_name_file_and_array(write, message, monkeypatch, capsys):
    write()
    Path("recipe.toml").write_text(RECIPE)
    monkeypatch.setattr("sys.argv", ["modalbridge", "run", "recipe.toml"])
    with pytest.raises(SystemExit) as exc_info:
        main()
    assert exc_info.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (A / 255, "is float32"),
        (A.astype(int) * 20, "does not match its sensor spec"),
        (np.ones((12, 3), "B"), "is"),
    ],
)
def test_observations_that_violate_world_spec_are_rejected(array, message):
    np.savez("log", a=array)
    specs = {"a": mb.SensorSpec(shape=(2,), dtype="uint8")}
    with pytest.raises(mb.InputError, match=f"log.npz: the array 'a' {message}"):
        read_logs(
            specs=specs, world=mb.WorldSpec(sensors=specs, actions=mb.DiscreteActions(count=2))
        )


def test_nan_rows_are_masked_and_stacks_do_not_span_gaps():
    a, b = A.copy(), B.copy()
    a[[2, 5], 1], b[5] = np.nan, np.nan
    time = np.where(np.arange(12) < 9, SECONDS, SECONDS + 1)
    np.savez("log", a=a, b=b, b_present=np.arange(12) != 0, time=time)
    pairs, summary = read_logs()
    assert (summary.frames, summary.dropped, summary.gaps) == (11, 1, 1)
    assert summary.masked == {"a": 1, "b": 1}
    stacks = pairs.batch(np.array([[3], [4], [5], [8]]), {"a": 2}).readings["a"][:, 0, :, 0]
    assert stacks.tolist() == [[6, 6], [6, 8], [12, 12], [18, 18]]


TIMES = st.lists(st.integers(0, 60), min_size=2, max_size=20, unique=True)


@settings(max_examples=150)
@given(TIMES, TIMES, st.none() | st.integers(0, 10))
def test_timestamp_alignment_matches_reference_implementation(frames, sensor_times, tolerance):
    sensor_times = list(dict.fromkeys([*sensor_times, frames[0]]))
    assume(not any(has_clock_restart(np.argsort(times)) for times in (frames, sensor_times)))
    values = {"a": np.c_[frames, frames], "b": np.c_[sensor_times, sensor_times]}
    np.savez("log", **values, a_time=frames, b_time=sensor_times)
    seconds = None if tolerance is None else tolerance / 1000
    pairs, _ = read_logs(clock="a", time_unit="ms", tolerance=seconds)
    if tolerance is None:
        tolerance = 1.5 * statistics.median(np.diff(sorted(sensor_times)))
    expected = [
        max((time for time in sensor_times if 0 <= frame - time <= tolerance), default=None)
        for frame in sorted(frames)
    ]
    assert (get_first_features(pairs, "a"), get_first_features(pairs, "b")) == (
        sorted(frames),
        expected,
    )


def test_observation_from_previous_episode_is_masked():
    np.savez("log", a=A, b=B, time=SECONDS, b_time=SECONDS - 0.01, episode=np.arange(12) // 6)
    assert get_first_features(read_logs()[0], "b") == [*B[:6, 0], None, *B[7:, 0]]


def test_audio_windows_end_at_each_frame_and_do_not_span_missing_chunks():
    # Sample n has the value n and the time n ms. Chunks have 4 samples; 20 to 23 are missing.
    chunks = np.delete(np.arange(40.0).reshape(10, 4), 5, axis=0)
    frames = np.array([5, 12, 19, 28, 35]) / 1000
    stereo = np.stack([chunks, -chunks], axis=-1)
    np.savez("log", a=A[:5], a_time=frames, b=stereo, b_time=chunks[:, -1] / 1000)
    specs = {"a": make_vector_spec(2), "b": mb.SensorSpec(shape=(6, 2), dtype="float32")}
    pairs, summary = read_logs(specs=specs, window={"b": 6})
    assert (summary.clock, pairs.present["b"].tolist()) == ("a", [0, 1, 1, 0, 1])
    windows = pairs.features["b"][pairs.present["b"]]
    assert windows[..., 0].tolist() == [list(range(end - 6, end)) for end in (12, 20, 36)]
    assert np.array_equal(windows[..., 1], -windows[..., 0])


def test_string_arrays_are_read_as_text_sensors():
    specs = {"a": mb.SensorSpec(shape=(4,), dtype="uint8", text=True)}
    for texts in (["go", "é"], [b"go", "é".encode()]):
        np.savez("log", a=texts)
        features = read_logs(specs=specs, text_bytes=4)[0].features["a"]
        assert features.tolist() == [[103, 111, 0, 0], [195, 169, 0, 0]]
    np.savez("log", a=["too long"])
    with pytest.raises(mb.InputError, match=r"log\.npz: the array 'a' .* 8 bytes"):
        read_logs(specs=specs, text_bytes=4)


@pytest.mark.parametrize("paired", [True, False])
def test_encoder_trains_on_single_episode_with_missing_values(paired):
    a, b, state = np.random.default_rng(0).normal(size=(3, 2000, 3))
    a[::5] = b[::7] = state[::11] = np.nan
    np.savez("log", a=a, b=b, state=state)
    pairs, summary = read_logs(specs={"a": make_vector_spec(3), "b": make_vector_spec(3)})
    assert (summary.dropped, len(pairs.held_out) > 50) == (58, True)
    perception = mb.train_encoder(make_vector_avae(steps=3), pairs, paired=paired)
    assert perception.whitening.matrix.isfinite().all()
    assert not paired or all(abs(item.probe_r2) < 1 for item in perception.check.sources)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_peak_memory_is_below_log_size(save, monkeypatch):
    monkeypatch.setattr("modalbridge.training.log_reading.CHUNK_ELEMENTS", 2**17)
    save("log", a=np.ones((1000, 10_000), np.float32))
    tracemalloc.start()
    try:
        pairs, _ = read_logs(specs={"a": make_vector_spec(10_000)}, directory="pairs")
        assert tracemalloc.get_traced_memory()[1] < 12e6  # The log is 40 MB.
    finally:
        tracemalloc.stop()
    assert pairs.features["a"].all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("jpeg", [False, True])
def test_minari_dataset_matches_minari_loader(jpeg, monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rng, image_space = np.random.default_rng(0), spaces.Box(0, 255, (32, 32, 3), np.uint8)
    arm = spaces.Dict(time=spaces.Box(0, 99, (2,)))
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations={
                "eye": rng.integers(256, size=(4, 32, 32, 3), dtype=np.uint8),
                "arm": {"time": A[:4] + index},
                "say": ["go"] * 4,
            },
            actions=np.array([1, 2, 1]),
            rewards=[0.0] * 3,
            terminations=[False, False, True],
            truncations=[False] * 3,
        )
        for index in range(2)
    ]
    dataset = minari.create_dataset_from_buffers(
        "toy-v0",
        episodes,
        observation_space=spaces.Dict(eye=image_space, arm=arm, say=spaces.Text(4)),
        action_space=spaces.Discrete(3),
        jpeg_encoding=jpeg,
    )
    specs = {
        "eye": mb.SensorSpec(shape=(32, 32, 3), dtype="uint8"),
        "arm/time": make_vector_spec(2),
        "say": mb.SensorSpec(shape=(3,), dtype="uint8", text=True),
    }
    pairs, summary = read_logs("toy-v0", specs, text_bytes=3)
    eyes = np.concatenate([item.observations["eye"] for item in dataset])
    assert np.array_equal(pairs.features["eye"], eyes)
    assert get_first_features(pairs, "arm/time") == [0, 2, 4, 6, 1, 3, 5, 7]
    assert pairs.features["say"].tolist() == [[103, 111, 0]] * 8
    assert pairs.previous_actions.tolist() == [0, 1, 2, 1] * 2
    assert summary.lossy == ["eye"] * jpeg

    tables = {
        "data": {"path": "toy-v0"},
        "modalities": {"eye": {"type": "image", "layout": "HWC", "size": 4, "hidden": [4]}},
        "encoder": {"type": "avae", "steps": 1, "batch_size": 4},
        "protocol": {"type": "pretrain"},
    }
    mb.run(mb.Recipe.from_dict(tables), "out", progress=False)
    assert ("JPEG" in str(json.loads(Path("out/results.json").read_text())["warnings"])) == jpeg
    truncate_file("toy-v0/data/main_data.hdf5", 100)
    with pytest.raises(mb.InputError, match=r"main_data\.hdf5 cannot be read"):
        read_logs("toy-v0", specs)
