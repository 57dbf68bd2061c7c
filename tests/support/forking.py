"""Child processes forked from a server that has already imported the third-party libraries.

Each child imports modalbridge itself. Use `subprocess` instead to test which libraries a command
imports, or an environment variable that the interpreter or a library reads at startup.
"""

import os
import runpy
import subprocess
import sys
from multiprocessing import set_forkserver_preload
from multiprocessing.context import ForkServerContext, ForkServerProcess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

set_forkserver_preload(["tests.support.preload"])
_INITIAL_SYS_PATH = sys.path.copy()  # Tests add their own directories later.


class ForkedProcess(ForkServerProcess):
    """Like a spawned process, it has its parent's current environment and unseeded generators."""

    def start(self):
        self.environment = dict(os.environ)
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        np.random.seed()
        super().run()


class ForkedContext(ForkServerContext):
    """A replacement for multiprocessing's spawn context."""

    Process = ForkedProcess


def _run_main(arguments, cwd, env, sys_path, output_paths):
    for descriptor, path in enumerate(output_paths, start=1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.dont_write_bytecode = bool(env.get("PYTHONDONTWRITEBYTECODE"))
    sys.path[:] = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *sys_path]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


def run_forked(*arguments, cwd=".", env=None, timeout=None):
    """Run `python -m MODULE ...` or `python SCRIPT ...`, and return a `CompletedProcess`."""
    arguments = [str(argument) for argument in arguments]
    with TemporaryDirectory() as directory:
        output_paths = [Path(directory, name) for name in ("stdout", "stderr")]
        env = dict(os.environ if env is None else env)
        child_arguments = arguments, cwd, env, _INITIAL_SYS_PATH, output_paths
        process = ForkedProcess(target=_run_main, args=child_arguments)
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            process.kill()
        outputs = [path.read_text() for path in output_paths]
    return subprocess.CompletedProcess(arguments, process.exitcode, *outputs)


def check_forked_output(*arguments, **options):
    """Like `run_forked`, but assert exit status 0 and return stdout."""
    process = run_forked(*arguments, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
