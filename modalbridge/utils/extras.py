"""Checks for optional dependencies, and the commands that install them."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from .errors import InputError


def require_extra(extra: str, *modules: str) -> None:
    """Raise `InputError`, with the command that installs `extra`, if any of `modules` is absent."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise InputError(
            f"This needs {' and '.join(missing)}. Install the {extra} extra with: "
            f"{format_install_command(extra)}"
        )


def format_install_command(extra: str) -> str:
    """Return a shell command that installs `extra` into the running interpreter's environment."""
    installer = [sys.executable, "-m", "pip", "install"]
    if find_spec("pip") is None:  # uv creates environments without pip.
        installer = ["uv", "pip", "install", "--python", sys.executable]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([*installer, *_get_install_arguments(extra)])


def _get_install_arguments(extra: str) -> list[str]:
    """Name the checkout or git URL in direct_url.json, or else the requirements of `extra`.

    modalbridge is not on PyPI, so the bare distribution name is never used.
    """
    try:
        distribution = metadata.distribution("modalbridge")
    except metadata.PackageNotFoundError:
        return ["-e", f"{Path(__file__).parents[2]}[{extra}]"]
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if "dir_info" in origin and (checkout := Path.from_uri(origin["url"])).is_dir():
        options = ["-e"] if origin["dir_info"].get("editable") else []
        return [*options, f"{checkout}[{extra}]"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{_remove_credentials(origin['url'])}@{vcs['commit_id']}"
        if subdirectory := origin.get("subdirectory"):
            url += f"#subdirectory={subdirectory}"
        return [f"modalbridge[{extra}] @ {url}"]
    marker = re.compile(rf"""extra == ['"]{re.escape(extra)}['"]""")
    return [
        line.split(";")[0].strip() for line in distribution.requires or [] if marker.search(line)
    ]


def _remove_credentials(url: str) -> str:
    """Drop the query, the password and the user name, which can be a token except under SSH."""
    parts = urlsplit(url)
    user = f"{parts.username}@" if parts.scheme == "ssh" and parts.username else ""
    return f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
