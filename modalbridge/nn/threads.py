"""Control of torch's thread count, and a background thread for gradient updates."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import torch

from .devices import CPU, get_training_device

BackgroundTask = Callable[[], Any]
SubmitFunction = Callable[[BackgroundTask], BackgroundTask]
"""Submits a task and returns a function that blocks until its result is ready."""


@contextmanager
def use_thread_count(count: int | None) -> Iterator[None]:
    """Set torch's intra-op thread count to `count` inside the context. None leaves it as is."""
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextmanager
def create_background_executor(sequential: bool = False) -> Iterator[SubmitFunction]:
    """Yield a function that submits a task to a background thread.

    Each thread gets half of `torch.get_num_threads()`, which suits ops too small for intra-op
    parallelism. With one thread, off the CPU or if `sequential`, a task runs when its result is
    requested.
    """
    if (half := torch.get_num_threads() // 2) == 0 or sequential or get_training_device() != CPU:
        yield lambda task: task
        return
    with (
        use_thread_count(half),
        ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(half,)) as pool,
    ):
        yield lambda task: pool.submit(copy_context().run, task).result
