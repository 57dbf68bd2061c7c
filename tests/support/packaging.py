"""Offline pip commands for tests that build or install packages."""

import subprocess
import sys


def run_pip(command, *arguments):
    """Run `pip command` without an index, dependencies or build isolation."""
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run(
        [sys.executable, "-m", "pip", "--quiet", command, *offline, *arguments], check=True
    )
