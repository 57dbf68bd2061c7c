"""Records the files that plugin code reads and the modules that it imports by name.

An audit hook sees what Python opens, lists and executes. Native libraries raise no audit events,
so `sys.monitoring` also reports each call whose first argument is the path of a file. All other
call sites are disabled after their first call, and then cost nothing.

A value that was read once can stay in memory, so each read is remembered under the source file
that made it. During a stage, reads are also appended to a log, which child processes inherit.
"""

import atexit
import json
import logging
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from itertools import takewhile
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple

from .file_versions import MISSING, get_file_version, is_installed_path, list_referenced_files

logger = logging.getLogger(__name__)

LOG_ENV_VAR = "_MODALBRIDGE_ACCESS_LOG"
# Per source file. It bounds the memory of a long-running host program that keeps opening new files.
MAX_HOST_ACCESSES = 10_000

_TOOL_IDS = 4, 3, 5  # Debuggers, coverage tools and profilers have the others.
_CORE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_STDLIB_PREFIXES = f"{Path(os.__file__).parent}{os.sep}", "<"
_SYSTEM_PREFIXES = "/proc/", "/sys/", "/dev/", "/etc/", "/run/"
_DATA_MOUNT_PREFIXES = "/dev/shm/", "/run/media/"
_MODULE_SUFFIXES = ".py", ".pyi", ".so", ".pyd"
# Bytecode, and numba's compiled functions, which are derived from source files.
_DERIVED_SUFFIXES = ".pyc", ".nbi", ".nbc"
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_WRITE_EVENTS = frozenset({"os.mkdir", "os.remove", "os.rename"})
_EVENTS = _WRITE_EVENTS | {"open", "exec", "os.listdir", "os.scandir", "ctypes.dlopen"}
_EXISTENCE_CHECKS = "exists", "is_file", "isfile"
# These modules search `sys.path`, or read source lines for tracebacks.
_IGNORED_READERS = "importlib._bootstrap_external", "tokenize", "zipimport"


AccessKind = Literal["read", "write", "argument", "exec", "import"]


class Access(NamedTuple):
    """One use of the absolute path or module `name`. A write or an import has no `version`."""

    kind: AccessKind
    name: str
    version: str = ""


@dataclass
class AccessLog:
    """The file `path`, with one JSON line per access by the code in the source files `readers`.

    If `readers` is None, as in a child process, every access is logged.
    """

    path: Path
    readers: Collection[str] | None = None
    _logged: set[Access] = field(default_factory=set)

    def append(self, access: Access) -> None:
        """Append `access`, unless it is a duplicate or the stage has ended."""
        if access not in self._logged:
            self._logged.add(access)
            with suppress(FileNotFoundError), self.path.open("a") as file:
                file.write(f"\n{json.dumps(access)}")


class _ThreadState(threading.local):
    is_recording = False


_thread = _ThreadState()
_logs: list[AccessLog] = []
# By source file: the latest access of each (function, kind, name).
_accesses: dict[str, dict[tuple[str, str, str], Access]] = defaultdict(dict)
_written_paths: dict[str, set[str]] = defaultdict(set)  # By source file.
_imported_versions: dict[str, str] = {}


def install_audit_hook() -> None:
    """Start recording Python's reads. In a child process of a stage, also write to its log."""
    # The hook outlives this module's globals at shutdown, so it uses only its closure until then.
    events, is_finalizing = _EVENTS, sys.is_finalizing

    def filter_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and not is_finalizing():
            _handle_audit_event(sys._getframe().f_back, event, arguments)

    sys.addaudithook(filter_event)
    if path := os.environ.get(LOG_ENV_VAR):
        _logs.append(AccessLog(Path(path)))
        start_call_monitoring()


@cache
def start_call_monitoring() -> None:
    """Start recording the paths that code passes to functions, which may be native."""
    tool_id = next((x for x in _TOOL_IDS if sys.monitoring.get_tool(x) is None), None)
    if tool_id is None:
        logger.warning(
            "The sys.monitoring tool IDs %s are in use, so the cache cannot detect changes to "
            "files that native code reads. After such a change, pass --no-cache.",
            sorted(_TOOL_IDS),
        )
        return
    sys.monitoring.use_tool_id(tool_id, "modalbridge")
    sys.monitoring.register_callback(tool_id, sys.monitoring.events.CALL, _handle_call)
    sys.monitoring.set_events(tool_id, sys.monitoring.events.CALL)
    atexit.register(sys.monitoring.free_tool_id, tool_id)


@contextmanager
def activate_log(log: AccessLog) -> Iterator[None]:
    """Append to `log` the reads of this process, and of child processes that import modalbridge."""
    start_call_monitoring()
    _logs.append(log)
    os.environ[LOG_ENV_VAR] = str(log.path)
    try:
        yield
    finally:
        _logs.remove(log)
        os.environ.pop(LOG_ENV_VAR, None)
        if _logs:
            os.environ[LOG_ENV_VAR] = str(_logs[-1].path)


def list_past_accesses(source_files: Collection[str]) -> list[Access]:
    """List the accesses so far by the code in `source_files`, and by the files that it executed."""
    accesses = []
    readers = list(source_files)
    for reader in readers:  # The list grows.
        for access in list(_accesses.get(reader, {}).values()):
            if access.kind == "exec" and access.name not in readers:
                readers.append(access.name)
            # A file that was deleted since, such as a temporary one, is no longer an input.
            if access.version in ("", MISSING) or Path(access.name).exists():
                accesses.append(_hash_if_unchanged(access))
    return accesses


def _hash_if_unchanged(access: Access) -> Access:
    """Replace a version that was recorded without `hash_content`, unless the file has changed."""
    if access.version and access.version == get_file_version(access.name, hash_content=False):
        return access._replace(version=get_file_version(access.name))
    return access


def get_imported_version(path: str) -> str | None:
    """Return the version of the source file `path` when it was first executed, if that is known."""
    return _imported_versions.get(path)


@cache
def _classify_path(path: str) -> Literal["core", "stdlib", "library", "local"]:
    if path.startswith(_CORE_PREFIX):
        # `inference` loads saved policies on behalf of plugins.
        return "library" if path.startswith(f"{_CORE_PREFIX}inference") else "core"
    if is_installed_path(path):
        return "library"
    return "stdlib" if path.startswith(_STDLIB_PREFIXES) else "local"


def _handle_audit_event(frame: FrameType | None, event: str, arguments: tuple[Any, ...]) -> None:
    if frame is None or _thread.is_recording:
        return
    if event == "exec":
        if _classify_path(path := getattr(arguments[0], "co_filename", "<")) == "local":
            _record_access(frame, "exec", path)
    elif frame.f_globals.get("__name__") not in _IGNORED_READERS:
        is_write = event in _WRITE_EVENTS or (event == "open" and arguments[2] & _WRITE_FLAGS)
        for argument in arguments[: 2 if event == "os.rename" else 1]:
            if isinstance(argument, str | bytes | PurePath):  # Otherwise, a file descriptor.
                path = os.fsdecode(argument)
                if event != "ctypes.dlopen" or os.sep in path:  # Otherwise, a system library.
                    _record_access(frame, "write" if is_write else "read", path)


def _handle_call(code: CodeType, offset: int, function: object, argument: Any) -> object:
    if not issubclass(type(argument), (str, Path)):
        return sys.monitoring.DISABLE
    if (origin := _classify_path(code.co_filename)) in ("core", "stdlib"):
        return sys.monitoring.DISABLE
    if function is import_module and origin == "local":
        if argument.startswith("."):  # Its package is unknown, but is usually the caller's.
            argument = f"{sys._getframe(1).f_globals.get('__package__')}{argument}"
        _record_access(sys._getframe(1), "import", argument)
        return None
    with suppress(AttributeError):  # A subclass of Path may not be initialized yet.
        # Another callable's `__getattr__` could raise, or have side effects.
        is_function = type(function) in (FunctionType, BuiltinFunctionType, MethodType)
        name = getattr(function, "__name__", "") if is_function else ""
        is_check = origin == "local" and name in _EXISTENCE_CHECKS
        if os.path.isfile(argument) or (is_check and not os.path.isdir(argument)):  # noqa: PTH112, PTH113
            if not (path := os.fspath(argument)).endswith(".py"):
                _record_access(sys._getframe(1), "argument", path)
            return None
    return sys.monitoring.DISABLE


def _is_tracked_path(path: str) -> bool:
    """Exclude system files, and code that a stage's cache key covers."""
    if path.endswith(_DERIVED_SUFFIXES) or "__pycache__" in path or ".dist-info" in path:
        return False
    if path.startswith(_SYSTEM_PREFIXES) and not path.startswith(_DATA_MOUNT_PREFIXES):
        return False
    is_code = path.endswith(_MODULE_SUFFIXES) or ".so." in path
    origin = _classify_path.__wrapped__(path)
    return origin == "local" or (origin == "library" and not is_code)


def _record_access(frame: FrameType, kind: AccessKind, name: str) -> None:
    _thread.is_recording = True
    try:
        with suppress(FileNotFoundError):  # The working directory was deleted.
            name = name if kind == "import" else os.path.abspath(name)  # noqa: PTH100
        if kind == "exec":
            _imported_versions.setdefault(name, get_file_version(name))
        if kind == "import" or _is_tracked_path(name):
            _attribute_access(frame, kind, name)
    finally:
        _thread.is_recording = False


def _may_load_plugin_state(local: Sequence[CodeType], kind: AccessKind) -> bool:
    """Whether to keep a host program's access by the `local` callers, listed innermost first."""
    # Every stack of a script ends in its own module frame, which alone does not imply an import.
    if any(code.co_name == "<module>" for code in local[:-1]):
        return True
    # A file that the script itself writes is an input of its plugins, not their output.
    if kind == "write" or not local:
        return False
    # The script's globals may hold what it reads, and another module's function may memoize it.
    return local[0].co_name == "<module>" or local[0].co_filename != local[-1].co_filename


def _attribute_access(frame: FrameType | None, kind: AccessKind, name: str) -> None:
    """Record an access under its innermost local caller, and in the logs of the running stages."""
    callers = []
    while frame and (origin := _classify_path(frame.f_code.co_filename)) != "core":
        if frame.f_globals.get("__name__") == "importlib.metadata":  # It searches `sys.path`.
            return
        callers += [frame.f_code] if origin != "stdlib" else []
        frame = frame.f_back
    local = [code for code in callers if _classify_path(code.co_filename) == "local"]
    owner = next(iter(local or callers[-1:]), None)
    if any(code.co_name == "<module>" for code in takewhile(lambda x: x is not owner, callers)):
        return  # A library is loading its own configuration.
    files = {code.co_filename for code in callers}
    logs = [log for log in _logs if log.readers is None or any(x in log.readers for x in files)]
    is_host_program = not (frame or _logs)
    if kind == "exec" and callers[:1] != [owner]:
        owner = None
    if owner and is_host_program:
        owner_accesses = _accesses[owner.co_filename]
        if kind == "write":  # The path that was passed to the writing function is not an input.
            owner_accesses.pop((owner.co_qualname, "argument", name), None)
        if not _may_load_plugin_state(local, kind) or len(owner_accesses) >= MAX_HOST_ACCESSES:
            return
    if owner is None and not logs:
        return
    outputs = _written_paths[owner.co_filename if owner else ""]
    if kind == "argument" and name in outputs:  # Do not hash a growing log file at every call.
        return
    if kind == "write":
        outputs.add(name)
    accesses = [Access(kind, name)]
    if kind not in ("write", "import"):
        paths = name, *list_referenced_files(name)
        # Most of a host program's files are never a stage's input, so their hashes are deferred.
        accesses = [Access(kind, x, get_file_version(x, not is_host_program)) for x in paths]
    for access in accesses:
        if owner:
            _accesses[owner.co_filename][owner.co_qualname, kind, access.name] = access
        for log in logs:
            log.append(access)
