"""A pool of isolated worker processes that terminate when their parent does."""

import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any, Self

from ..utils.process_setup import configure_process

# Forking is unsafe once torch or numba has started its threads.
_SPAWN = get_context("spawn")


class WorkerPool:
    """Runs each call in a new process, at most `max_workers` at a time.

    If a process terminates abnormally, only its own future raises `BrokenProcessPool`.
    """

    def __init__(self, max_workers: int) -> None:
        self._thread_pool = ThreadPoolExecutor(max_workers)
        self._reader, self._writer = _SPAWN.Pipe(duplex=False)

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Schedule `function(*arguments)` in a new process, and return its future."""

        def run_in_process() -> T:
            with ProcessPoolExecutor(1, _SPAWN, _init_worker, (self._reader,)) as pool:
                return pool.submit(function, *arguments).result()

        return self._thread_pool.submit(run_in_process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread_pool.shutdown(wait=False, cancel_futures=True)
        self._writer.close()
        self._thread_pool.shutdown()
        self._reader.close()


def _init_worker(reader: Connection) -> None:
    """Make the worker exit on EOF from `reader`, which occurs however the parent terminates."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    configure_process()

    def wait_for_parent_exit() -> None:
        reader.poll(None)
        os._exit(1)

    Thread(target=wait_for_parent_exit, daemon=True).start()
