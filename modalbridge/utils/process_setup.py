"""Process-wide settings for the CLI and its workers. A host program keeps its own."""

import atexit
import gc
import logging
import sys


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.title()}: {record.getMessage()}", file=sys.stderr)


def configure_process() -> None:
    """Print warnings to stderr, and collect garbage less often, as torch creates many objects."""
    logging.getLogger("modalbridge").handlers = [_StderrHandler()]
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton's bindings print a leak report unless their objects are collected.
    if "triton" not in sys.modules:
        gc.freeze()
