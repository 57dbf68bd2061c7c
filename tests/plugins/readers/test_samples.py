"""Public recordings open with their known counts. Each test skips if its recording is absent."""

import av
import h5py
import numpy as np
import pytest

from modalbridge_readers.video import Video
from tests.plugins.readers.reading import open_logs, read_pairs
from tests.support.recordings import CAMERA, STATE, get_sample


@pytest.mark.parametrize(
    ("name", "sensor", "episodes", "frames", "rate", "action_size"),
    [
        ("lerobot_v21_g1_bottle", STATE, 100, 35_965, 30, 26),
        ("lerobot_v20_gr00t_sim", STATE, 5, 2_096, 20, 44),
        ("lerobot_v30_reachy_no_video", STATE, 3, 899, 30, 19),
        ("robomimic/lift_image.hdf5", "robot0_eef_pos", 1, 48, None, 7),
        ("robomimic/lift_low_dim.hdf5", "robot0_eef_pos", 2, 59 + 58, None, 7),
        ("robomimic", "robot0_eef_pos", 3, 48 + 59 + 58, None, 7),
    ],
)
def test_sample_has_its_known_counts(name, sensor, episodes, frames, rate, action_size):
    pairs, summary = read_pairs(get_sample(name), sensor)
    assert (summary.episodes, summary.frames, summary.gaps) == (episodes, frames, 0)
    assert summary.frames_per_second == (rate and pytest.approx(rate, rel=1e-4))
    assert pairs.previous_actions.shape == (frames, action_size)


@pytest.mark.parametrize(
    ("name", "camera", "missing", "frames", "shape"),
    [
        ("lerobot_v21_g1_bottle", CAMERA, [0, 3, 6, 9, 47, 58, 61], 32_485, (120, 160, 3)),
        ("lerobot_v20_gr00t_sim", "observation.images.ego_view", [], 2_096, (256, 256, 3)),
        ("lerobot_v20_gr00t_sim", "observation.images.egoview", [*range(5)], 0, (800, 1280, 3)),
        ("lerobot_v30_reachy_no_video", "observation.image", [0, 1, 2], 0, (720, 960, 3)),
    ],
)
def test_sample_lacks_its_known_videos(name, camera, missing, frames, shape):
    logs = open_logs(get_sample(name), [camera])
    streams = [recording.arrays[camera].stream for recording in logs.recordings]
    assert [index for index, x in enumerate(streams) if x.present is not None] == missing
    assert sum(x.shape[0] for x in streams if x.present is None) == frames
    assert logs.specs[camera].shape == shape


def test_av1_frame_after_a_seek_equals_the_sequentially_decoded_one():
    path = get_sample("g1_original_video/episode_000029.mp4")
    with av.open(path) as container:
        frames = zip(range(6), container.decode(video=0), strict=False)
        expected = [frame.to_ndarray(format="rgb24") for _, frame in frames][5]
    assert np.array_equal(Video.scan(path).to_stream().open(None)(np.array([5]))[0], expected)


def test_robomimic_cameras_equal_the_stored_arrays():
    path, cameras = get_sample("robomimic/lift_image.hdf5"), ["agentview", "robot0_eye_in_hand"]
    pairs, _ = read_pairs(path, *(f"{name}_image" for name in cameras))
    with h5py.File(path) as file:
        assert all(
            np.array_equal(x, file[f"data/demo_0/obs/{k}"]) for k, x in pairs.features.items()
        )
