"""Extraction of code blocks from the manual."""

import re


def find_code_blocks(page, language):
    """Return the fenced code blocks tagged `language` in the Markdown file `page`."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
