"""Run a command in this checkout's .venv, which is created or updated first if necessary.

python3 start.py modalbridge run quick        installs the run dependencies
python3 start.py pytest                       adds the dev extra
python3 start.py pip install -e ".[onnx]"     adds another extra
"""

# This script must run on Python 3.6 and newer, with the standard library only.

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT / ".venv"
BIN_NAME = "Scripts" if os.name == "nt" else "bin"
BIN_DIRECTORY = VENV_DIRECTORY / BIN_NAME
PYTHON = str(BIN_DIRECTORY / "python")
ROOT_LINE = os.fsencode(ROOT) + b"\n"
RUN_STAMP = VENV_DIRECTORY / "installed-from"
DEV_STAMP = VENV_DIRECTORY / "installed-dev-from"
DEV_COMMANDS = {"pytest", "ruff", "mypy", "lint-imports", "benchmarks"}
# Debian packages ensurepip separately. Free-threaded builds lack wheels of several dependencies.
VERSION_PROBE = (
    "import ensurepip, sys, sysconfig;"
    "suffix = 't' if sysconfig.get_config_var('Py_GIL_DISABLED') else '';"
    "print('%d.%d' % sys.version_info[:2] + suffix)"
)


class CommandError(Exception):
    """A subprocess could not start or returned a non-zero status."""


def read_output(*command: object) -> str:
    """Return the stdout of `command`. It runs in ROOT, where pyenv's shims read .python-version."""
    try:
        result = subprocess.run(
            [str(argument) for argument in command],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            check=False,
        )
    except OSError as error:
        raise CommandError(error) from error
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        reason = lines[-1].strip() if lines else f"exit status {result.returncode}"
        raise CommandError(reason.replace("cause: ", "", 1))
    return os.fsdecode(result.stdout).strip()


def has_version(python: object, version: str) -> bool:
    try:
        return read_output(python, "-c", VERSION_PROBE) == version
    except CommandError:
        return False


def download_python(version: str) -> str:
    """Install Python `version` in uv's data directory, with a temporary uv, and return its path."""
    with tempfile.TemporaryDirectory() as directory:
        python = Path(directory, "venv", BIN_NAME, "python")
        try:
            read_output(sys.executable, "-m", "venv", Path(directory, "venv"))
        except CommandError:  # Without ensurepip, the interpreter may still have pip.
            python = Path(sys.executable)
        read_output(python, "-m", "pip", "install", "--only-binary=uv", "--target", directory, "uv")
        uv = Path(directory, "bin", "uv")
        read_output(uv, "python", "install", "--system-certs", "--no-bin", "--no-registry", version)
        return read_output(uv, "python", "find", "--system", "--managed-python", version)


def find_python(version: str) -> str:
    """Return this interpreter, one on PATH or one from uv: the first that has `version`."""
    candidates = [sys.executable]
    for name in (f"python{version}", "python3", "python"):
        candidates += filter(None, (shutil.which(name, path=path) for path in os.get_exec_path()))
    for python in candidates:
        if has_version(python, version):
            return python
    print(f"Looking for Python {version} with uv.", file=sys.stderr)
    try:
        return download_python(version)
    except CommandError as error:
        sys.exit(
            f"modalbridge needs Python {version} with its venv module. None is on PATH, and uv "
            f"could not provide it ({error}). Install Python {version} from "
            "https://www.python.org/downloads/ or with your package manager, so that "
            f"`python{version}` is on PATH, and run this command again."
        )


def run_setup_step(*command: str) -> None:
    if subprocess.call(command, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The install failed with the error above. Correct it and run this command again.")


def read_stamp(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def create_venv() -> None:
    """Create an empty virtual environment, unless a usable one exists."""
    version = (ROOT / ".python-version").read_text().strip()
    # Installed scripts hold absolute paths, so a moved checkout needs a new environment too.
    has_moved = RUN_STAMP.exists() and not read_stamp(RUN_STAMP).startswith(ROOT_LINE)
    if has_moved or not has_version(PYTHON, version):
        base_python = find_python(version)
        print(f"Creating {VENV_DIRECTORY} with Python {version}.", file=sys.stderr)
        run_setup_step(base_python, "-m", "venv", "--clear", str(VENV_DIRECTORY))


def update_venv(needs_dev: bool) -> None:
    """Install when pyproject.toml, which holds the dependencies and entry points, has changed."""
    create_venv()
    expected = ROOT_LINE + (ROOT / "pyproject.toml").read_bytes()
    stamps = [RUN_STAMP, DEV_STAMP] if needs_dev else [RUN_STAMP]
    if all(read_stamp(stamp) == expected for stamp in stamps):
        return
    if not shutil.which("pip", path=str(BIN_DIRECTORY)):  # Its creation was interrupted.
        run_setup_step(PYTHON, "-m", "ensurepip", "--default-pip")
    requirement = ".[dev]" if needs_dev else "."
    print(f"Installing {requirement!r}. The first time takes a few minutes.", file=sys.stderr)
    # Most modules are never imported, and Python compiles the others on first import.
    options = [] if sys.dont_write_bytecode else ["--no-compile"]
    run_setup_step(PYTHON, "-m", "pip", "install", "--quiet", *options, "-e", requirement)
    for stamp in stamps:
        stamp.write_bytes(expected)


def main(command: "list[str]") -> int:
    if not command:
        sys.exit(__doc__)
    is_module = command[:2] == ["python", "-m"] and len(command) > 2
    update_venv(needs_dev=command[2 if is_module else 0] in DEV_COMMANDS)
    try:
        return subprocess.call([str(BIN_DIRECTORY / command[0]), *command[1:]])
    except FileNotFoundError:
        sys.exit(
            f"{command[0]} is not in {BIN_DIRECTORY}. Try: python3 start.py modalbridge --help"
        )


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
