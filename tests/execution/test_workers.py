import logging
import pickle
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from modalbridge.execution.slurm.submission import _JobCallable
from modalbridge.execution.workers import WorkerPool


@pytest.mark.spawn
def test_workers_start_after_multithreaded_torch_use():
    matmul_code = (
        "import torch; torch.set_num_threads(2); torch.ones(500, 500) @ torch.ones(500, 500)"
    )
    try:
        exec(matmul_code)
        with WorkerPool(2) as workers:
            futures = [workers.submit(exec, matmul_code) for _ in range(2)]
            assert [future.exception(timeout=60) for future in futures] == [None, None]
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_workers_exit_when_parent_terminates(signal_number, tmp_path):
    code = """
import signal
from modalbridge.execution.workers import WorkerPool
signal.signal(signal.SIGINT, signal.default_int_handler)
with WorkerPool(1) as workers:
    work = "import time; open('started', 'w'); time.sleep(100)"
    [workers.submit(exec, work) for _ in range(3)][0].result()
"""
    parent = subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL)
    while not (tmp_path / "started").exists():
        assert parent.poll() is None
        time.sleep(0.05)
    children = psutil.Process(parent.pid).children()
    parent.send_signal(signal_number)
    parent.wait(timeout=10)
    _, alive = psutil.wait_procs(children, timeout=3)
    assert children
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_slurm_job_prints_warnings_as_the_cli_does(monkeypatch, capsys, tmp_path):
    logger = logging.getLogger("modalbridge")
    monkeypatch.setattr(logger, "handlers", [])
    job = SimpleNamespace(output_directory=tmp_path / "missing")
    assert "cannot access" in _JobCallable([], pickle.dumps(job))()
    logger.warning("Example text.")
    assert capsys.readouterr().err == "Warning: Example text.\n"
