"""The `pretrain` protocol."""

from typing import ClassVar

import modalbridge as mb


class PretrainConfig(mb.ProtocolConfig):
    """Train only the encoder, for reuse with `encoder.from`. Needs no world with `data.path`."""

    uses_agent: ClassVar[bool] = False

    # ClassVar removes these inherited settings, which apply only to a policy.
    train: ClassVar[list[str]] = []  # type: ignore[misc]
    episodes: ClassVar[int] = 0  # type: ignore[misc]
    discount: ClassVar[float] = 1  # type: ignore[misc]
    controls: ClassVar[bool] = False  # type: ignore[misc]


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    """Register the `pretrain` protocol."""
    register("pretrain", PretrainConfig, f"{__name__}.protocol:Pretrain")
