"""The `released_protocol` protocol: its settings and its hook."""

from pydantic import Field

import modalbridge as mb


class ReleasedProtocolConfig(mb.ProtocolConfig):
    """Train on some modalities, then test with each of the recipe's left out in turn."""

    complete: bool = Field(default=True, description="Also test with none left out.")


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    target = f"{__name__}.protocol:ReleasedProtocolProtocol"
    register("released_protocol", ReleasedProtocolConfig, target)
