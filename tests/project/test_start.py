"""start.py, with shell scripts as fake interpreters, pip and uv."""

import ast
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(os.name == "nt", reason="The fake interpreters are shell scripts.")

# Logs every call but the version probe. A file named fail-<module> makes that module fail.
FAKE_PYTHON = """#!/bin/sh
PATH=/usr/bin:/bin
[ "$1" = -c ] && echo {version} && exit
echo "{version} $*" >> "{directory}/calls"
[ -e "{directory}/fail-$2" ] && echo "$2 failed" >&2 && exit 1
for last; do :; done
case "$2 $last" in
    venv*)
        rm -rf "$last" && mkdir -p "$last/bin"
        for name in python pip modalbridge pytest; do cp "$0" "$last/bin/$name"; done;;
    "pip uv") mkdir "$6/bin" && cp "{directory}/uv" "$6/bin/uv";;
esac
[ "$1" != --fail ] || exit 3
"""
FAKE_UV = """#!/bin/sh
[ -e "{directory}/fail-uv" ] && printf 'error: download\\n  cause: no network\\n' >&2 && exit 2
[ "$2" = install ] || echo "{directory}/managed/python"
"""


class FakeMachine:
    """A checkout, a PATH directory and a running interpreter of version 3.15."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.checkout = directory, directory / "check out"
        self.checkout.mkdir()
        shutil.copy(ROOT / "start.py", self.checkout)
        (self.checkout / ".python-version").write_text("3.14\n")
        (self.checkout / "pyproject.toml").write_text("# first\n")
        self.write_script("uv", FAKE_UV)
        self.write_python("managed/python", "3.14")
        monkeypatch.setattr(sys, "executable", str(self.write_python("running/python", "3.15")))
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setenv("PATH", str(directory / "path"))

    def write_script(self, name, template, **values):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(template.format(directory=self.directory, **values))
        path.chmod(0o755)
        return path

    def write_python(self, name, version):
        return self.write_script(name, FAKE_PYTHON, version=version)

    def run_start(self, *command):
        """Return the calls that the fake interpreters received, and set `exit_status`."""
        (log := self.directory / "calls").write_text("")
        self.exit_status = runpy.run_path(str(self.checkout / "start.py"))["main"](list(command))
        return log.read_text().replace(f"{self.checkout}/", "").splitlines()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return FakeMachine(tmp_path, monkeypatch)


CREATE = "3.14 -m venv --clear .venv"
INSTALL_RUN = "3.14 -m pip install --quiet -e ."
INSTALL_DEV = "3.14 -m pip install --quiet -e .[dev]"


def test_syntax_is_valid_on_python_3_6():
    ast.parse((ROOT / "start.py").read_text(), feature_version=(3, 6))


@pytest.mark.parametrize("name", ["running/python", "path/python3.14", "path/python3"])
def test_installed_interpreter_is_used_without_uv(machine, name):
    machine.write_python(name, "3.14")
    assert machine.run_start("modalbridge", "run") == [CREATE, INSTALL_RUN, "3.14 run"]


@pytest.mark.parametrize("script", ["#!/bin/sh\nexit 127\n", "#!/bin/sh\necho 3.14t\n"])
def test_uv_provides_the_interpreter_when_the_one_on_path_is_unusable(machine, script):
    machine.write_script("path/python3.14", script)
    calls = machine.run_start("modalbridge", "run")
    assert calls[1].endswith(" uv")
    assert calls[2:] == [CREATE, INSTALL_RUN, "3.14 run"]


@pytest.mark.parametrize(("program", "reason"), [("uv", "no network"), ("pip", "pip failed")])
def test_no_interpreter_gives_one_message_and_keeps_the_venv(machine, capfd, program, reason):
    old_python = machine.write_python("check out/.venv/bin/python", "3.11")
    (machine.directory / f"fail-{program}").touch()
    with pytest.raises(SystemExit, match=rf"\({reason}\)\. Install Python 3\.14 from"):
        machine.run_start("modalbridge")
    assert capfd.readouterr().err == "Looking for Python 3.14 with uv.\n"
    assert old_python.exists()


def test_venv_of_another_version_is_rebuilt(machine):
    machine.write_python("path/python3.14", "3.14")
    machine.run_start("modalbridge")
    machine.write_python("check out/.venv/bin/python", "3.11")
    assert machine.run_start("modalbridge", "run") == [CREATE, INSTALL_RUN, "3.14 run"]


def test_venv_of_a_moved_checkout_is_rebuilt(machine):
    machine.run_start("modalbridge")
    machine.checkout = machine.checkout.rename(machine.directory / "moved")
    assert CREATE in machine.run_start("modalbridge")


@pytest.mark.parametrize("command", [["pytest"], ["python", "-m", "benchmarks"]])
def test_dev_extra_is_added_once_and_kept(machine, command):
    machine.run_start("modalbridge")
    assert machine.run_start(*command)[:-1] == [INSTALL_DEV]
    assert machine.run_start("modalbridge", "run") == ["3.14 run"]
    assert machine.run_start(*command)[:-1] == []


def test_changed_pyproject_reinstalls_each_set_on_demand(machine):
    machine.run_start("pytest")
    assert machine.run_start("modalbridge")[:-1] == []
    (machine.checkout / "pyproject.toml").write_text("# second\n")
    assert machine.run_start("modalbridge")[:-1] == [INSTALL_RUN]
    assert machine.run_start("pytest")[:-1] == [INSTALL_DEV]


def test_failed_install_is_retried(machine):
    machine.write_python("path/python3.14", "3.14")
    (flag := machine.directory / "fail-pip").touch()
    with pytest.raises(SystemExit, match="install failed"):
        machine.run_start("modalbridge")
    flag.unlink()
    assert machine.run_start("modalbridge")[:-1] == [INSTALL_RUN]


def test_compilation_is_deferred_when_python_writes_bytecode(machine, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    assert "--no-compile" in machine.run_start("modalbridge")[-2]


def test_exit_status_is_returned_and_an_unknown_command_is_named(machine):
    machine.run_start("modalbridge", "--fail")
    assert machine.exit_status == 3
    with pytest.raises(SystemExit, match="modalbrige is not in"):
        machine.run_start("modalbrige")
