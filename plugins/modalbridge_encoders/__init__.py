"""Built-in multimodal encoders."""

TAPE_SAFE = True
