"""Formatting of measurements as Markdown tables."""

from collections.abc import Sequence
from statistics import median


def format_median_range(values: Sequence[float], format_spec: str = ".2f", unit: str = "") -> str:
    """Format `values` as "median (min to max)", with `unit` after the median."""
    text = f"{median(values):{format_spec}}{unit}"
    if len(values) == 1:
        return text
    return f"{text} ({min(values):{format_spec}} to {max(values):{format_spec}})"


def print_row(*cells: object) -> None:
    """Print `cells` as a Markdown table row."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    """Print a Markdown table header with the column `names`."""
    print_row(*names)
    print("|" + "---|" * len(names), flush=True)
