"""Memory usage is independent of the step count. `benchmarks/scaling.py` measures full runs."""

import gc
import sys
import tracemalloc
from collections import deque
from contextlib import contextmanager

import numpy as np
import pytest

import modalbridge as mb
from modalbridge.monitoring.monitor import Monitor
from tests.support.toys import (
    CounterWorld,
    IdentityEncoder,
    make_pairs,
    make_small_dqn,
    make_vector_avae,
)


class MemoryMonitor(Monitor):
    """Records Python and NumPy allocations at the last step. Tensor storage is not traced."""

    @contextmanager
    def show_progress(self, name, total):
        def update_progress(completed):
            if completed >= total:
                gc.collect()
                sys._clear_internal_caches()  # It retains looked-up attribute names.
                self.traced_bytes = tracemalloc.get_traced_memory()[0]

        yield update_progress


def train_encoder(steps, monitor):
    samples = np.random.default_rng(0).normal(size=(50, 3))
    encoder = make_vector_avae("a", steps=steps, batch_size=4)
    mb.train_encoder(encoder, make_pairs(a=samples), monitor=monitor)


def train_agent(steps, monitor):
    world = CounterWorld(count=4)
    world.received = deque(maxlen=0)  # CounterWorld would otherwise store every action.
    sizes = {"steps": 4 * steps, "replay_size": 40, "warm_up": 8, "update_every": 8}
    agent = make_small_dqn(2, world.spec.actions, **sizes)
    mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"], monitor=monitor)


def measure_memory(steps, train):
    monitor = MemoryMonitor(progress=False)
    tracemalloc.start()
    try:
        train(steps, monitor)
    finally:
        tracemalloc.stop()
    return monitor.traced_bytes


@pytest.mark.parametrize("train", [train_encoder, train_agent])
def test_memory_usage_does_not_grow_with_step_count(monkeypatch, train):
    monkeypatch.setattr("modalbridge.nn.tape.BREAK_EVEN_CALLS", 0)  # Both runs then allocate tapes.
    train(20, Monitor(progress=False))  # Excludes one-time imports from the measurement.
    # Up to two runs each, because Python occasionally reallocates a large internal table.
    limit = min(measure_memory(20, train) for _ in range(2)) + 380 * 24
    # A leaked float in a list would take 32 bytes per step.
    assert measure_memory(400, train) < limit or measure_memory(400, train) < limit
