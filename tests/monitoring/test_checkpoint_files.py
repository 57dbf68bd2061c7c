import sys
from pathlib import Path

import numpy as np
import pytest

from modalbridge.monitoring.checkpoints import Checkpoints


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the memory map from /proc.")
def test_restored_checkpoint_is_unmapped_before_it_is_replaced(monkeypatch, tmp_path):
    def start_loop(state):
        return Checkpoints(tmp_path, print, print).run_loop(lambda: True, None, state, lambda: None)

    monkeypatch.setenv("MODALBRIDGE_CHECKPOINT_SECONDS", "0")
    first = start_loop({"values": np.ones(3)})
    next(first), next(first)
    resumed = start_loop(state := {"values": np.zeros(3)})
    next(resumed)
    assert state["values"].tolist() == [1, 1, 1]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
