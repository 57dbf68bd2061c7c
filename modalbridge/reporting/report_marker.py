"""The first-line marker that distinguishes generated report files from user files."""

from pathlib import Path

PAGE_FILE = "report.html"
MARKER = "Written by modalbridge report."
PAGE_FIRST_LINE = f"<!doctype html><!-- {MARKER} -->"


def has_same_first_line(path: Path, text: str) -> bool:
    """Return whether `path` starts with the first line of `text`, which is fixed per file type."""
    return path.is_file() and path.read_bytes().startswith(text.splitlines()[0].encode())


def has_report_page(directory: Path) -> bool:
    """Return whether `directory` contains a report.html that modalbridge generated."""
    return has_same_first_line(directory / PAGE_FILE, PAGE_FIRST_LINE)
