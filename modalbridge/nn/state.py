"""`state_dict` and `load_state_dict` for training state.

A state dict is plain data. It names no class to import, so loading it runs no code from a file.
It is loaded in place, into objects that were constructed in the same way.
"""

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Buffer, Callable, Iterator
from enum import Enum
from functools import partial
from inspect import ismodule, isroutine
from operator import attrgetter, methodcaller
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from ..utils.errors import PluginError
from .devices import get_training_device

_SCALARS = type(None), bool, int, float, complex, str, bytes
_CONTAINERS = list, tuple, set, frozenset, deque, dict, OrderedDict, Counter, torch.Size
_BUILTIN_TYPES = {cls.__qualname__: cls for cls in (*_CONTAINERS, defaultdict, int, float)}
# Files, clocks, loggers and threads belong to the process, so they are neither saved nor rejected.
_FILE_PACKAGES = {"_csv", "_io", "datetime", "logging", "pathlib", "tempfile"}
_THREAD_PACKAGES = {"_thread", "concurrent", "multiprocessing", "threading", "weakref"}
_MODULE_INTERNALS = vars(nn.Module()).keys()
# By name: the generator's class, and the functions that get and set its state.
_GENERATORS: dict[str, tuple[Any, Callable[..., Any], Callable[..., Any]]] = {
    "numpy": (
        np.random.Generator,
        attrgetter("bit_generator.state"),
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    "legacy": (np.random.RandomState, methodcaller("get_state"), np.random.RandomState.set_state),
    "torch": (torch.Generator, torch.Generator.get_state, torch.Generator.set_state),
    "random": (random.Random, random.Random.getstate, random.Random.setstate),
}
_MISSING: Any = object()


class StateMismatchError(Exception):
    """A saved value has no counterpart to be loaded into. The message is its attribute path."""


class Stateful:
    """Provides `state_dict` and `load_state_dict` for the attributes in `state_attributes`.

    An attribute may hold numbers, strings, enums, tensors, arrays, random generators, modules,
    optimizers, and containers or plain objects of these. Functions, immutable values, files,
    loggers and threads are not saved. Iterators and byte buffers are an error, unless the class
    overrides both methods. Any other compiled object makes a resumed loop restart.
    """

    state_attributes: ClassVar[tuple[str, ...] | None] = None
    """The attributes that change during training. None means all of them."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain data that shares memory with this object's tensors.

        Raises:
            PluginError: If an attribute holds unsupported mutable state, such as an iterator.
        """
        return {"attributes": StateEncoder(self).state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state` in place, or raise StateMismatchError and change nothing."""
        restore_state(self, state["attributes"])


def _get_attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    attributes = {**(attributes or {}), **(slots or {})}
    names = getattr(type(value), "state_attributes", None)
    if isinstance(value, torch.optim.Optimizer):
        names = "param_groups", "state"  # In this order, because the parameters are state's keys.
    if names is not None:
        attributes = {name: attributes[name] for name in names if name in attributes}
    if isinstance(value, nn.Module):
        attributes = {name: x for name, x in attributes.items() if name not in _MODULE_INTERNALS}
        attributes.update(value.named_parameters(recurse=False), training=value.training)
        attributes.update([*value.named_buffers(recurse=False), *value.named_children()])
    return attributes


def _find_custom_methods(value: object) -> tuple[Any, Any] | None:
    """Return the two methods with which `value` saves and loads further state, if it has both."""
    base, names = Stateful, ("state_dict", "load_state_dict")
    if isinstance(value, nn.Module):
        base, names = nn.Module, ("get_extra_state", "set_extra_state")  # type: ignore[assignment]
    if any(getattr(type(value), name, None) in (None, getattr(base, name)) for name in names):
        return None
    is_optimizer = isinstance(value, torch.optim.Optimizer)  # Its loader rejects added groups.
    return None if is_optimizer else attrgetter(*names)(value)


def _describe_type(value: object) -> str:
    """Return the class name. A module's has its hook count, because hooks cannot be restored."""
    attributes = vars(value).items() if isinstance(value, nn.Module) else ()
    hook_count = sum(len(x) for name, x in attributes if name.endswith("_hooks"))
    return type(value).__qualname__ + (f" with {hook_count} hooks" if hook_count else "")


def _describe_constant(value: Any) -> str | None:
    """Return the text that identifies code or an immutable value, or None for anything else."""
    cls: Any = type(value)
    packages = [base.__module__.partition(".")[0] for base in cls.__mro__]
    if cls in (object, torch.device) or (_FILE_PACKAGES | _THREAD_PACKAGES) & set(packages):
        return ""
    if cls is partial:
        arguments = [x for x in (*value.args, *value.keywords.values()) if type(x) in _SCALARS]
        return f"{_describe_constant(value.func)}{arguments}"
    if isroutine(value) or ismodule(value) or hasattr(value, "__wrapped__") or type in cls.__mro__:
        code = getattr(value, "__code__", None)  # All lambdas have the same name.
        return f"{getattr(value, '__name__', '')}{code and (code.co_firstlineno, code.co_code)}"
    is_value = cls.__hash__ not in (None, object.__hash__) and not isinstance(value, _CONTAINERS)
    is_builtin = packages[0] in sys.stdlib_module_names or isinstance(value, BaseModel | np.dtype)
    is_metadata = cls in (torch.dtype, torch.finfo, torch.iinfo, np.ufunc)
    return repr(value) if (is_value and is_builtin) or is_metadata else None


class StateEncoder:
    """Encodes the attributes or items of `root`. Save `state` before `root` changes.

    Attributes:
        state: A scalar, or a node `(kind, node_id, content)` whose content holds further nodes.
        parameters: The trainable tensors that were encoded.
    """

    def __init__(self, root: object) -> None:
        self.parameters: list[Tensor] = []
        self._root, self._custom_depth = root, 0
        # Values are referenced here so that their ids cannot be reused.
        self._visited: dict[int, tuple[int, object]] = {}
        self.state = self._encode(root, "state")

    def _encode(self, value: Any, path: str) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._visited:
            return "reference", None, self._visited[id(value)][0]
        self._visited[id(value)] = (node_id := len(self._visited)), value
        kind, content = self._encode_content(value, path)
        return kind, node_id, content

    def _encode_content(self, value: Any, path: str) -> tuple[str, Any]:
        if isinstance(value, Tensor):
            if isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf):
                self.parameters.append(value)
                gradient = None if value.grad is None else value.grad.detach().cpu()
                return "parameter", (value.detach().cpu(), value.requires_grad, gradient)
            return "tensor", (value.detach().cpu(), str(value.device))
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            flat = np.require(value, requirements=["C", "W"]).reshape(-1)
            # torch.save rejects one storage under two dtypes, and a tensor may share this array's.
            if not (flat.dtype.kind in "biuf" and flat.dtype.isnative and flat.itemsize <= 8):
                flat = flat.view(np.uint8)
            layout = np.lib.format.dtype_to_descr(value.dtype), value.shape
            return "array", (torch.from_numpy(flat), *layout, isinstance(value, np.generic))
        for kind, (generator_type, get_state, _) in _GENERATORS.items():
            if isinstance(value, generator_type):
                return kind, self._encode(get_state(value), path)
        if isinstance(value, Enum):
            return "enum", value.name
        if (description := _describe_constant(value)) is not None:
            return "constant", description
        items: list[Any] | None = None
        option = getattr(value, "maxlen", None) if isinstance(value, deque) else None
        if isinstance(value, dict):
            option = getattr(getattr(value, "default_factory", None), "__qualname__", None)
            items = [
                (self._encode(k, path), self._encode(x, f"{path}[{k!r}]")) for k, x in value.items()
            ]
        elif isinstance(value, _CONTAINERS):
            items = [self._encode(item, path) for item in value]
        elif not (hasattr(value, "__dict__") or hasattr(type(value), "__slots__")):
            if self._custom_depth:  # An enclosing object's own methods are responsible for it.
                return "skipped", None
            if isinstance(value, Iterator | Buffer):
                raise PluginError(
                    f"Cannot checkpoint {path}: its type {type(value).__name__!r} hides its state. "
                    "Keep that state in numbers, tensors or containers, or save it yourself."
                )
            return "opaque", None
        methods = _find_custom_methods(value)
        prefix = type(value).__name__ if isinstance(value, Stateful | nn.Module) else path
        self._custom_depth += bool(methods)
        nodes = {k: self._encode(x, f"{prefix}.{k}") for k, x in _get_attributes(value).items()}
        self._custom_depth -= bool(methods)
        custom = [self._encode(methods[0](), path)] if methods and value is not self._root else []
        return "object", (_describe_type(value), option, items, nodes, custom)


def restore_state(root: object, state: Any) -> None:
    """Load a `StateEncoder.state` into `root`, or raise StateMismatchError and change nothing."""
    decoder = _StateDecoder()
    decoder.decode(state, root, "state")
    with torch.no_grad():
        for apply_change in decoder.changes:
            apply_change()


def _is_valid_copy_target(target: Any, source: Any) -> bool:
    if type(target) is not type(source) or target.dtype != source.dtype:
        return False
    is_writable = (
        target.is_contiguous() and target.is_leaf
        if isinstance(target, Tensor)
        else target.flags.writeable
    )
    return bool(is_writable and target.shape == source.shape)


def _load_tensor(tensor: Tensor, data: Tensor, requires_grad: bool, gradient: Any) -> None:
    tensor.copy_(data).requires_grad_(requires_grad)
    tensor.grad = None if gradient is None else torch.empty_like(tensor).copy_(gradient)


class _StateDecoder:
    """Plans `changes` that restore values in place, because other objects may hold views."""

    def __init__(self) -> None:
        self.changes: list[Callable[[], object]] = []
        self._decoded: dict[int, Any] = {}
        self._claimed: dict[int, object] = {}

    def decode(self, node: Any, current: Any, path: str) -> Any:
        """Return the value of `node`, which is `current` wherever that can be updated in place."""
        if type(node) in _SCALARS:
            return node
        kind, node_id, content = node
        if kind == "reference":
            value = self._decoded.get(content, _MISSING)
        else:
            if kind == "skipped":
                return current
            if kind not in ("constant", "enum") and not isinstance(current, tuple):
                # Attributes that share an object after construction may have diverged since.
                current = _MISSING if id(current) in self._claimed else current
                self._claimed[id(current)] = current
            if kind == "object":
                current = _resolve_object(current, *content[:2])
            self._decoded[node_id] = current  # Its content may refer back to it.
            self._decoded[node_id] = value = self._decode_content(kind, content, current, path)
        if value is _MISSING:
            raise StateMismatchError(path)
        return value

    def _decode_content(self, kind: str, content: Any, current: Any, path: str) -> Any:
        match kind:
            case "tensor":
                data, device = content[0], torch.device(content[1])
                if device.type == get_training_device().type:  # It may resume on another GPU.
                    device = get_training_device()
                if not _is_valid_copy_target(current, data) or current.device != device:
                    return data.to(device, copy=True)
                self.changes.append(partial(_load_tensor, current, data, False, None))
            case "array":
                flat, layout, shape, is_scalar = content
                array = flat.numpy().view(np.lib.format.descr_to_dtype(layout)).reshape(shape)
                if is_scalar or not _is_valid_copy_target(current, array):
                    return array[()] if is_scalar else array.copy()
                self.changes.append(partial(np.copyto, current, array))
            case "parameter" if isinstance(current, Tensor) and current.shape == content[0].shape:
                self.changes.append(partial(_load_tensor, current, *content))
            case "enum" if isinstance(current, Enum):
                return type(current)[content]
            case "constant" if not content or content == _describe_constant(current):
                pass
            case _ if kind in _GENERATORS:
                generator_type, _, set_state = _GENERATORS[kind]
                if not isinstance(current, generator_type):
                    current = np.random.default_rng(0) if kind == "numpy" else generator_type()
                self.changes.append(partial(set_state, current, self.decode(content, None, path)))
            case "object" if current is not _MISSING:
                items, attributes, custom = content[2:]
                current = current if items is None else self._decode_items(items, current, path)
                self._decode_attributes(attributes, current, path)
                if custom and (methods := _find_custom_methods(current)):
                    self.changes.append(partial(methods[1], self.decode(custom[0], _MISSING, path)))
            case _:
                return _MISSING
        return current

    def _decode_attributes(self, nodes: dict[str, Any], current: Any, path: str) -> None:
        attributes, is_module = _get_attributes(current), isinstance(current, nn.Module)
        prefix = type(current).__name__ if is_module or isinstance(current, Stateful) else path
        assign = setattr if is_module else object.__setattr__  # Also for frozen dataclasses.
        for name, node in nodes.items():
            value = self.decode(node, attributes.get(name, _MISSING), f"{prefix}.{name}")
            if value is not attributes.get(name, _MISSING):
                self.changes.append(partial(assign, current, name, value))
        self.changes += [partial(delattr, current, name) for name in attributes.keys() - nodes]

    def _decode_items(self, nodes: list[Any], current: Any, path: str) -> Any:
        if isinstance(current, dict):
            items, factory = {}, getattr(current, "default_factory", None) or (lambda: _MISSING)
            for key_node, node in nodes:
                key = self.decode(key_node, _MISSING, path)
                item = current[key] if key in current else factory()
                items[key] = self.decode(node, item, f"{path}[{key!r}]")
            self.changes += [current.clear, partial(current.update, items)]
            return current
        old_items = iter(current)
        values = [self.decode(node, next(old_items, _MISSING), path) for node in nodes]
        if isinstance(current, tuple | frozenset):
            return getattr(current, "_make", type(current))(values)
        extend = current.update if isinstance(current, set) else current.extend
        self.changes += [current.clear, partial(extend, values)]
        return current


def _resolve_object(current: Any, name: str, option: Any) -> Any:
    """Return `current` or a new container. `option` is a maxlen or a factory's name."""
    if _describe_type(current) == name and (name != "deque" or current.maxlen == option):
        return current
    if name == "deque":
        return deque(maxlen=option)
    if name == "defaultdict":
        return defaultdict(_BUILTIN_TYPES[option]) if option in _BUILTIN_TYPES else _MISSING
    return _BUILTIN_TYPES[name]() if name in _BUILTIN_TYPES else _MISSING
