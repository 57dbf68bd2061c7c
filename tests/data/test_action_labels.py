"""The logged action that labels each frame."""

from pathlib import Path

import numpy as np
import pytest

from modalbridge.data.logs.timeline import Timeline
from tests.plugins.readers.reading import open_logs, read_pairs

TIMES = np.arange(12) / 10


def find_label_rows(**arrays):
    np.savez("log.npz", joints=np.zeros((12, 2)), joints_time=TIMES, **arrays)
    logs = open_logs("log.npz", ["joints"])
    [recording] = logs.recordings
    actions = logs.get_metadata(recording, "actions")
    return Timeline(logs, recording, None).find_label_rows(actions).tolist()


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        pytest.param(TIMES + 0.08, range(12), id="latency"),
        pytest.param(TIMES + np.tile([0.002, -0.002], 6), range(12), id="jitter"),
        pytest.param(np.arange(120) / 100, range(0, 120, 10), id="higher_rate"),
        pytest.param(TIMES[::2], np.arange(12) // 2, id="lower_rate"),
        pytest.param(TIMES[:4] + 0.01, [0, 1, 2, *[3] * 6, -1, -1, -1], id="log_ends"),
        pytest.param([0.11, 0.13, 0.15, 0.31], [-1, 0, 2, *[3] * 9], id="logged_on_change"),
    ],
)
def test_frame_gets_the_first_action_from_its_time(times, expected):
    rows = find_label_rows(actions=np.zeros(len(times)), actions_time=np.array(times))
    assert rows == list(expected)


def test_masked_action_labels_no_frame():
    rows = find_label_rows(action=np.zeros(12), action_present=np.arange(12) != 2)
    assert rows == [0, 1, -1, *range(3, 12)]


@pytest.mark.parametrize("last", [2, 2.5])
def test_empty_action_cell_masks_its_row(last):
    Path("log.csv").write_text(f"t,x,action\n0.0,0,1\n0.1,0,\n0.2,0,{last}\n0.3,0,0\n")
    actions = read_pairs("log.csv", "log")[0].previous_actions
    assert actions.ravel().tolist() == [0, 1, 0, last]
    assert actions.dtype.kind == np.array(last).dtype.kind
