"""Progress, metrics, callbacks and checkpoints."""
