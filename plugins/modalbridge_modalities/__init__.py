"""Built-in modalities."""

TAPE_SAFE = True
