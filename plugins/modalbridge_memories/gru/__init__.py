"""The `gru` memory."""

import modalbridge as mb

from ..config import RecurrentConfig


class GRUConfig(RecurrentConfig):
    """A GRU with no auxiliary loss, trained only by the agent's loss."""


@mb.hookimpl
def register_memories(register: mb.Register) -> None:
    """Register the `gru` memory."""
    register("gru", GRUConfig, "modalbridge_memories.recurrent:Recurrent")
