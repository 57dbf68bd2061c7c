"""Formatting of lists and counts in messages."""

from collections.abc import Sequence


def join_names(names: Sequence[str]) -> str:
    """Join `names` as an English list, as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def pluralize(count: int, noun: str) -> str:
    """Format `count` with `noun` in the singular or plural, as in "1 seed" or "1,000 seeds"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_unprintable(text: str) -> str:
    """Replace the characters of `text` that a terminal would interpret by their Python escapes."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
