"""Derives disjoint seed ranges from a run's seed, so that no two stages share an episode."""

from enum import IntEnum
from typing import TYPE_CHECKING

from .errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_SEED = 2**32 - 1
_EPISODE_BITS = 29


class SeedPurpose(IntEnum):
    """The pipeline stage that a derived seed is for."""

    DATA = 0
    ENCODER = 1
    AGENT = 2
    TEST = 3


def derive_seed(seed: int, purpose: SeedPurpose) -> int:
    """Return an integer that is unique to the pair (`seed`, `purpose`)."""
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"The seed {seed} is out of range. Use an integer from 0 to {MAX_SEED}.")
    return seed * len(SeedPurpose) + purpose


def get_episode_seeds(seed: int, purpose: SeedPurpose) -> range:
    """Return 2**29 episode seeds, disjoint from those of every other `seed` and `purpose`."""
    start = derive_seed(seed, purpose) << _EPISODE_BITS
    return range(start, start + 2**_EPISODE_BITS)


def evaluation_seeds(seed: int, count: int) -> range:
    """Return the seeds of the first `count` evaluation episodes of a run with this `seed`."""
    return get_episode_seeds(seed, SeedPurpose.TEST)[:count]


def get_validation_seeds(seed: int) -> range:
    """Return held-out episode seeds beyond the last that `protocol.episodes` can evaluate."""
    return get_episode_seeds(seed, SeedPurpose.TEST)[2 ** (_EPISODE_BITS - 1) :]


def narrow_seeds(seeds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Hash 64-bit episode `seeds` to 32 bits, for libraries that accept only 32-bit seeds.

    The seed ranges of different purposes remain disjoint.
    """
    high_bits_hash: NDArray[np.int64] = (seeds >> 32) * 0x9E37_79B1 % 2**_EPISODE_BITS
    return (seeds & 0xFFFF_FFFF) ^ high_bits_hash
