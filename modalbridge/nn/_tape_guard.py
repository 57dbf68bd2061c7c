"""Inspection of the Python code and state that a trace would freeze. Uses private torch APIs."""

import sys
from collections.abc import Collection, Sequence
from inspect import isfunction, ismethod, isroutine
from operator import getitem, is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.utils.hooks import RemovableHandle

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}  # Containers, which are never replaced.
_HOOK_TABLES = [name for name in _MODULE_INTERNALS if "hooks" in name]


def is_safe(roots: Sequence[object]) -> bool:
    """Return whether the objects reachable from `roots` have no hooks and only trace-safe code."""
    objects = _find_objects(roots)
    if _has_any_global_hook() or any(map(_has_hooks, objects)):
        return False
    instances = [*filter(_has_attributes, objects), *(x.__self__ for x in objects if ismethod(x))]
    bases = {base for x in instances for base in type(x).__mro__ if not _is_stdlib(base)}
    methods = [
        x for cls in bases for x in vars(cls).values() if isfunction(x) and not _is_stdlib(x)
    ]
    code = *map(type, instances), *bases, *methods, *filter(isroutine, objects)
    packages = {name: sys.modules.get(name) for name in map(_get_package, code)}
    safe = {"torch", "modalbridge", "pydantic"}
    for name, package in packages.items():
        if getattr(package, "TAPE_SAFE", False):
            safe.update([name], getattr(package, "TAPE_SAFE_DEPENDENCIES", ()))
    return packages.keys() <= safe


class Guard:
    """A snapshot of the attributes and items reachable from `roots`, except the keys `ignore`."""

    def __init__(self, roots: Sequence[object], ignore: Collection[str]) -> None:
        objects = _find_objects(roots)
        self._parameters = [x for x in objects if isinstance(x, nn.Parameter)]
        modules = [x for x in objects if isinstance(x, nn.Module)]
        # Most empty containers are hook tables, which `_compute_summary` checks faster.
        skipped = {id(x) for m in modules for k in _HOOK_TABLES if not (x := getattr(m, k))}
        self._containers = [
            x for x in objects if isinstance(x, dict | list) and id(x) not in skipped
        ]
        entries = [
            (container, key, value)
            for container in self._containers
            for key, value in _get_items(container)
            if key not in ignore and key not in _MODULE_INTERNALS
        ]
        self._owners, self._keys, self._values = ([x[i] for x in entries] for i in range(3))
        self._summary = self._compute_summary()

    def _compute_summary(self) -> object:
        flags = [(x.requires_grad, x.data_ptr()) for x in self._parameters]
        # Registering any hook increments `next_id`, which is cheaper to read than every hook table.
        return flags, list(map(len, self._containers)), RemovableHandle.next_id

    def has_changed(self) -> bool:
        """Return whether a value, `requires_grad` flag or storage differs, or a hook was added."""
        if self._compute_summary() != self._summary:
            return True
        try:
            values = map(getitem, self._owners, self._keys, strict=True)
            return not all(map(is_, values, self._values, strict=True))
        except KeyError:
            return True


def _find_objects(roots: Sequence[object]) -> list[Any]:
    visited: dict[int, object] = {}
    pending = list(roots)
    while pending:
        if id(value := pending.pop()) not in visited:
            visited[id(value)] = value
            if isinstance(value, dict | list | tuple):
                pending += [item for _, item in _get_items(value)]
            elif _has_attributes(value) and not _is_stdlib(type(value)):
                pending.append(vars(value))
    return list(visited.values())


def _get_items(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _has_attributes(value: object) -> bool:
    is_data = isinstance(value, Tensor | dict | type) or isroutine(value)
    return hasattr(value, "__dict__") and not is_data


def _has_hooks(x: object) -> bool:
    if isinstance(x, nn.Parameter):
        return bool(x._backward_hooks or x._post_accumulate_grad_hooks)
    return isinstance(x, nn.Module) and any(
        (x._forward_hooks, x._forward_pre_hooks, x._backward_hooks, x._backward_pre_hooks)
    )


def _get_package(code: object) -> str:
    return str(getattr(code, "__module__", None)).partition(".")[0]


def _is_stdlib(code: object) -> bool:
    return _get_package(code) in sys.stdlib_module_names
