"""Generates the pages of docs/reference/ that are derived from the code.

Run `python -m docs.generate_reference` from the repository root. A test fails when a page is out
of date.
"""

from collections.abc import Callable
from pathlib import Path

from . import cli, configuration, python_api

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "reference"
RENDERERS: dict[str, Callable[[], str]] = {
    "cli.md": cli.render_page,
    "configuration.md": configuration.render_page,
    "python-api.md": python_api.render_page,
}
