import gc
import os
import shutil
import sys
from ctypes.util import find_library

import pytest
import torch
from hypothesis import settings

from modalbridge.nn.layers import use_torch_seed
from modalbridge.utils.process_setup import configure_process
from tests.support.forking import ForkedContext

# Tiny networks gain nothing from threads, and child processes inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
# OpenMP's default spin-wait wastes the CPU time of the other pytest workers.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Skip HTML reports for speed. The report tests enable them explicitly.
os.environ["MODALBRIDGE_REPORT"] = "0"
torch.set_num_threads(1)
configure_process()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def has_linux_library(name):
    """Other platforms need no separate install of these libraries."""
    return sys.platform != "linux" or find_library(name) is not None


# For each marker: a predicate for its system dependency, and the skip reason for when it is false.
SYSTEM_DEPENDENCIES = {
    "chromium": (
        lambda: shutil.which("chromium") and shutil.which("chromedriver"),
        "Chromium is not on PATH. On Debian: apt install chromium chromium-driver",
    ),
    "egl": (
        lambda: has_linux_library("EGL"),
        "EGL is not installed. On Debian: apt install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri",
    ),
    "openal": (
        lambda: has_linux_library("openal"),
        "OpenAL is not installed. On Debian: apt install libopenal1",
    ),
    "slurm": (
        lambda: os.environ.get("MODALBRIDGE_TEST_SLURM"),
        "No Slurm test cluster is running. Run: .ci/slurm python3 start.py pytest",
    ),
}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Skip a marked test whose system dependency is absent, or fail it if MODALBRIDGE_CI=1."""
    for marker, (is_available, reason) in SYSTEM_DEPENDENCIES.items():
        if item.get_closest_marker(marker) and not is_available():
            if os.environ.get("MODALBRIDGE_CI") == "1":
                pytest.fail(reason, pytrace=False)
            pytest.skip(reason)


def pytest_collection_modifyitems(items):
    """Start the slowest tests first, so that no worker runs one alone at the end."""
    items.sort(key=lambda item: not any(map(item.get_closest_marker, ("slow", "slurm"))))


def pytest_collection_finish():
    gc.freeze()  # Exclude the imported modules from garbage collection.


@pytest.fixture(autouse=True, scope="session")
def _skip_fsync():
    """No test survives a power failure, and a run otherwise waits for the disk dozens of times."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(autouse=True)
def _fork_workers(request, monkeypatch):
    """Skip each worker's imports. Workers of a child process, as in `run_cli`, still spawn."""
    if not request.node.get_closest_marker("spawn"):
        monkeypatch.setattr("modalbridge.execution.workers._SPAWN", ForkedContext())


@pytest.fixture(autouse=True)
def _isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MODALBRIDGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with use_torch_seed(0):
        yield
    # Another test may write a plugin file of the same name.
    for file in tmp_path.rglob("*.py"):
        if str(tmp_path) in str(getattr(sys.modules.get(file.stem), "__file__", "")):
            del sys.modules[file.stem]
