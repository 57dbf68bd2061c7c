"""Runs `tests/on_device/` on a GPU, or on the fake device, which needs a separate process."""

import pytest

from tests.support.forking import run_forked
from tests.support.toys import ROOT


@pytest.mark.slow
def test_training_on_a_second_device():
    files = [ROOT / f"tests/on_device/{name}.py" for name in ("rules", "modules", "runs")]
    result = run_forked("-m", "pytest", "-q", "--tb=short", *files)
    assert result.returncode == 0, result.stdout + result.stderr
