"""Per-env states of the global generators of `random`, `np.random` and torch."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import modalbridge as mb

_DETECTOR_SEED = 0x9E37_79B1  # Any seed that an env is unlikely to install itself.


def get_torch_generator() -> Any:
    """Return torch's global CPU generator, or None if nothing has imported torch."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


@contextmanager
def preserve_generators(include_torch: bool) -> Iterator[None]:
    """Restore the caller's global generators on exit from the context."""
    python_state, bit_generator = random.getstate(), np.random.get_bit_generator()
    numpy_state = np.random.get_state(legacy=False)
    torch_generator = get_torch_generator() if include_torch else None
    torch_state = torch_generator and torch_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_bit_generator(bit_generator)
        if numpy_state["has_gauss"]:  # Replacing the bit generator drops a cached normal sample.
            np.random.set_state(numpy_state)
        if torch_generator:
            torch_generator.set_state(torch_state)


@contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed the global generators inside the context, and restore the caller's on exit."""
    with preserve_generators(include_torch=True):
        GeneratorStates(include_torch=True).seed(seed)
        yield


class GlobalDrawError(mb.PluginError):
    """An env used `random` or `np.random` inside `DrawDetector.watch`."""


class DrawDetector:
    """Detects draws from `random` and `np.random`, which is faster than a state for each env."""

    def __init__(self) -> None:
        self._states = GeneratorStates(include_torch=False)
        with preserve_generators(include_torch=False):
            self._states.seed(_DETECTOR_SEED)
            self._expected_samples = _draw_samples()

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Raise GlobalDrawError on exit if a generator changed. The caller's are preserved."""
        with preserve_generators(include_torch=False):
            self._states.seed(_DETECTOR_SEED)
            yield
            if _draw_samples() != self._expected_samples:
                raise GlobalDrawError


def _draw_samples() -> tuple[float, float]:
    return random.random(), np.random.random()


class GeneratorStates:
    """One env's states of the global generators. Use it only inside `preserve_generators`.

    Call `seed` or `activate` before the env's code runs, and `save` after it.
    """

    def __init__(self, include_torch: bool) -> None:
        self._include_torch, self._bit_generator = include_torch, np.random.MT19937(0)
        self._python_state: tuple[Any, ...] = ()
        self._torch_state: Any = None
        self._next_sample: float | None = None
        self._seed = 0

    def seed(self, seed: int) -> None:
        """Install new states, derived from the 32-bit `seed`."""
        random.seed(seed)
        np.random.set_bit_generator(self._bit_generator)
        np.random.seed(seed)
        if self._include_torch and (torch_generator := get_torch_generator()):
            torch_generator.manual_seed(seed)
        self._seed, self._next_sample = seed, None

    def has_drawn_from_torch(self) -> bool:
        """Return whether torch's saved state differs from the one that `seed` installed."""
        if self._torch_state is None:
            return False
        seeded = type(get_torch_generator())().manual_seed(self._seed)
        return not seeded.get_state().equal(self._torch_state)

    def activate(self) -> None:
        """Install the saved states."""
        random.setstate(self._python_state)
        np.random.set_bit_generator(self._bit_generator)
        if self._torch_state is not None:
            get_torch_generator().set_state(self._torch_state)

    def save(self) -> None:
        """Save the installed states. NumPy's bit generator is updated in place."""
        # `getstate` takes as long as a CartPole step, so one sample tests if the state changed.
        if self._next_sample is None or random.random() != self._next_sample:
            self._python_state = (*random.getstate()[:2], None)  # Without a cached normal sample.
            self._next_sample = random.random()
        if self._include_torch and (torch_generator := get_torch_generator()):
            self._torch_state = torch_generator.get_state()
