"""TOML parsing with depth limits, and hints for common syntax errors."""

import re
import tomllib
from typing import Any

MAX_DEPTH = 16
DEPTH_MESSAGE = f"tables and lists are nested over {MAX_DEPTH} deep. Check the dots and brackets."

# The time and memory that tomllib takes grow with the square of a dotted key's length.
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{2 * MAX_DEPTH}}}")
_HINTS_BY_PATTERN = {
    "\0": "It looks like UTF-16. Save it with the UTF-8 encoding.",
    "[\u2018\u2019\u201c-\u201e]": "It has curly quotes. Use ASCII quotes.",
    "[\xa0\u2000-\u200b\u202f\u3000\ufeff]": "It has non-ASCII whitespace. Use ASCII spaces.",
    r"^\s*```": "That is a Markdown fence. Delete it.",
    r"\\": "A backslash in double quotes starts an escape. Write paths with /.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    r"=\s*-?\d+,\d": "Write numbers as 0.5 or 20_000, with no comma.",
}


def parse_toml(text: str) -> dict[str, Any]:
    """Parse `text` as TOML, or raise `ValueError` with the cause and a suggested fix."""
    if _LONG_KEY.search(text):
        raise ValueError(DEPTH_MESSAGE)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(DEPTH_MESSAGE) from None
    except ValueError as error:
        match = re.search(r"\(at line (\d+)", str(error))
        line = text.split("\n")[int(match[1]) - 1 if match else -1]
        hints = (hint for pattern, hint in _HINTS_BY_PATTERN.items() if re.search(pattern, line))
        raise ValueError(f"not valid TOML: {error}. {next(hints, 'Fix that line.')}") from None
