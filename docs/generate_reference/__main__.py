"""Writes the generated reference pages."""

from . import OUTPUT_DIRECTORY, RENDERERS

for file_name, render_page in RENDERERS.items():
    (OUTPUT_DIRECTORY / file_name).write_text(render_page(), encoding="utf-8", newline="\n")
