"""Worker processes that each run an `EnvPool`, and exit when their parent does."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from subprocess import DEVNULL, Popen, TimeoutExpired
from typing import Any

import cloudpickle

import modalbridge as mb

from .envs import EnvPool, wrap_env_errors
from .generators import seed_generators
from .options import EnvOptions

POLL_SECONDS, GRACE_SECONDS = 0.2, 1.0
# Unlike multiprocessing's spawn, this never runs the user's main script again.
_SCRIPT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import run_worker; run_worker()"


class WorkerPool:
    """`count` worker processes, each with an `EnvPool` created from `options`."""

    def __init__(self, options: EnvOptions, count: int) -> None:
        self._label = options.label
        self._connections: list[Connection] = []
        self._processes: list[Popen[bytes]] = []
        with wrap_env_errors(options.label):
            pickled = cloudpickle.dumps(options)
        for _ in range(count):
            parent_end, child_end = Pipe()
            with child_end:
                command = [sys.executable, "-c", _SCRIPT, str(child_end.fileno()), *sys.path]
                # A new session lets `close` kill the worker together with its subprocesses.
                kwargs: Any = {"pass_fds": [child_end.fileno()], "start_new_session": True}
                self._processes.append(Popen(command, stdin=DEVNULL, **kwargs))
            self._connections.append(parent_end)
            parent_end.send_bytes(pickled)

    def call_method(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> dict[int, Any]:
        """Call `EnvPool.<method>` in parallel, with `arguments` and results keyed by worker.

        Any failure closes all workers.
        """
        try:
            return self._dispatch_call(method, arguments)
        except BaseException:
            self.close()
            raise

    def _dispatch_call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> dict[int, Any]:
        for worker, args in arguments.items():
            with suppress(ConnectionError):  # Receiving the result reports the cause.
                self._connections[worker].send((method, args))
        pending, results = {self._connections[worker]: worker for worker in arguments}, {}
        while pending:
            ready = wait(list(pending), POLL_SECONDS)
            for connection, worker in list(pending.items()):
                if connection in ready:
                    results[pending.pop(connection)] = self._receive_result(worker)
                elif not ready and self._processes[worker].poll() is not None:
                    # No EOF arrives while a subprocess of the env holds the connection open.
                    raise self._make_exit_error(worker)
        return results

    def _receive_result(self, worker: int) -> Any:
        try:
            result = self._connections[worker].recv()
        except EOFError, OSError:
            raise self._make_exit_error(worker) from None
        if isinstance(result, mb.PluginError):
            raise result
        return result

    def _make_exit_error(self, worker: int) -> mb.PluginError:
        code = self._processes[worker].wait()
        cause = f"with status {code}" if code >= 0 else f"by {signal.Signals(-code).name}"
        return mb.PluginError(
            f"A worker for {self._label} exited {cause}. If it ran out of memory, use fewer envs. "
            "To debug the env, set world.workers = 0."
        )

    def close(self) -> None:
        """Close the connections, and kill each worker's process group after GRACE_SECONDS."""
        for connection in self._connections:
            connection.close()
        deadline = time.monotonic() + GRACE_SECONDS
        while self._processes:
            process = self._processes.pop()
            with suppress(TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_worker() -> None:
    """Serve `EnvPool` method calls on the file descriptor in `sys.argv[1]` until it closes."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    with (
        seed_generators(0),  # Unpickling imports the env's module, as `find_env_factory` does.
        suppress(EOFError, OSError, mb.PluginError),
        closing(EnvPool(pickle.loads(connection.recv_bytes()))) as pool,
    ):
        while True:
            method, arguments = connection.recv()
            try:
                result = getattr(pool, method)(*arguments)
            except mb.PluginError as error:
                result = error
            connection.send(result)


def _exit_with_parent(parent_pid: int) -> None:
    """Kill this process group once `parent_pid` exits, even if an env is blocked."""
    while os.getppid() == parent_pid:
        time.sleep(POLL_SECONDS)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)
