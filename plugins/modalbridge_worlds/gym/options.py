"""The description of one env, which is pickled to workers. It imports no Gymnasium."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

EnvFactory = Callable[[], Any]


@dataclass(frozen=True)
class EnvOptions:
    """An env factory and its options. `GymnasiumConfig` describes the fields that it shares."""

    label: str
    make_env: EnvFactory
    observation: str = "observation"
    render: str | None = None
    win: str | None = None
    max_frames: int | None = None
    text_bytes: int | None = None
    check_ranges: bool = True
    sample_rate: float | None = None
    """Sample rate of the sensor named "sound" in hertz, which a space cannot express."""
    uses_torch_generator: bool = True
    """Whether each episode also has its own state of torch's global generator."""
