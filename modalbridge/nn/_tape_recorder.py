"""Recording of dispatched kernels into a TorchScript graph. Uses private torch APIs."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from threading import RLock
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.jit._fuser import optimized_execution
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten

# Ordered by torch's MemoryFormat enum values.
_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
_NEEDS_AUTOGRAD = {aten.mkldnn_rnn_layer.default}
_UNTRACEABLE_CALLS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "tensor_split"}
_TENSOR_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_RECORDING_LOCK = RLock()  # Some dispatch mode state is shared between threads.

map_tensors: Callable[..., Any] = partial(pytree.tree_map_only, Tensor)


def get_signature(arguments: object) -> tuple[object, list[Tensor]]:
    """Return the trace key of `arguments`, or None under autocast, and their tensors."""
    if torch._C._is_any_autocast_enabled():  # Its cache may hold stale weight casts.
        return None, []
    leaves, tree_spec = pytree.tree_flatten(arguments)
    keys = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else (type(x), x) for x in leaves]
    return (tree_spec, *keys), [x for x in leaves if isinstance(x, Tensor)]


def record_call[R](
    function: Callable[..., R], args: Any, kwargs: Any, returns_items: bool
) -> tuple[R, Callable[[Sequence[Tensor]], R] | None]:
    """Call `function` once. Return its result, and a replay function or None if untraceable."""
    # Clone the inputs so that they alias neither each other nor a captured tensor.
    clone = partial(torch.clone, memory_format=torch.contiguous_format)
    args, kwargs = map_tensors(clone, (args, kwargs))
    recorder = Recorder(find_tensors((args, kwargs)), returns_items)
    with _RECORDING_LOCK, recorder, _UntraceableCallDetector() as detector:
        profiler = sys.getprofile()
        sys.setprofile(detector.inspect_frame)
        try:
            result = function(*args, **kwargs)
        finally:
            sys.setprofile(profiler)
    return result, None if detector.detected else recorder.build_replay_function(result)


def check_replay() -> None:
    """Raise an exception unless this torch can trace and replay a small function."""
    get_signature(inputs := [torch.arange(3, dtype=torch.float64, device="cpu")])
    _, replay = record_call(lambda x: (2 * x[1:]).sum().item(), inputs, {}, True)
    if replay is None or replay([inputs[0] + 1]) != 10:
        raise RuntimeError("A test function was not replayed correctly.")


class _UntraceableCallDetector(TorchFunctionMode):
    """Detect calls that read or change training state without dispatching a kernel."""

    detected = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ in _TENSOR_CONSTRUCTORS:
            self.detected |= any(find_tensors(x) for x in args if isinstance(x, list | tuple))
        self.detected |= function.__name__ in _UNTRACEABLE_CALLS or function == _SET_DATA
        return function(*args, **(kwargs or {}))

    def inspect_frame(self, frame: FrameType, event: str, argument: object) -> None:
        """Detect `torch.optim`, which keeps step counts and learning rates in Python."""
        if frame.f_code.co_name in ("step", "zero_grad"):
            self.detected |= isinstance(frame.f_locals.get("self"), Optimizer | LRScheduler)


def find_tensors(tree: object) -> list[Tensor]:
    """Return the tensor leaves of the pytree `tree`."""
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _find_operands(value: object) -> list[Tensor]:
    """Like `find_tensors` but several times faster, for a kernel's arguments or result."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _find_operands(item)]
    return [value] if isinstance(value, Tensor) else []


def _get_storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class Recorder(TorchDispatchMode):
    """A dispatch mode that records the kernels run on `inputs` into a graph.

    Each tensor is an input, a kernel output or captured (a parameter, for example). Storage that
    is computed only from literals is constant, so Python may read it. With `returns_items`, each
    tensor that is read with `item()` becomes an extra output.
    """

    def __init__(self, inputs: Sequence[Tensor], returns_items: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._inputs, self._replayable, self._returns_items = inputs, True, returns_items
        self._items: list[tuple[object, Tensor]] = []
        self._graph: Any = torch._C.Graph()
        self._device, self._values = inputs[0].device, WeakIdKeyDictionary()
        self._values.update((x, self._graph.addInput()) for x in inputs)
        self._captured: list[Tensor] = []
        self._random_outputs: list[Tensor] = []
        self._created = set(map(_get_storage, inputs))
        self._constant: set[StorageWeakRef] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if self._replayable:
            try:
                self._record_op(op, args, kwargs or {}, result)
            except Exception:  # For example, TorchScript does not support this overload.
                self._replayable = False
        return result

    def _record_op(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        inputs, outputs = _find_operands([*args, *kwargs.values()]), _find_operands(result)
        random = torch.Tag.nondeterministic_seeded in op.tags
        shape_only = op.__name__.startswith("new_") or "_like" in op.__name__
        constant = not random and (shape_only or set(map(_get_storage, inputs)) <= self._constant)
        literal = op is aten.lift_fresh.default
        if any(x.device != self._device for x in outputs):
            self._replayable &= constant or literal
            self._constant.update(map(_get_storage, outputs))
        elif literal or (op is aten.nonzero.default and constant):
            # Clone on every replay, because a later kernel may modify it in place.
            self._insert_node(aten.clone.default, [result.clone()], {}, result)
            self._constant.add(_get_storage(result))
        elif op is aten._local_scalar_dense.default and self._returns_items and not constant:
            self._items.append((result, snapshot := args[0].clone()))
            self._insert_node(aten.clone.default, args, {}, snapshot)
        elif torch.Tag.data_dependent_output in op.tags:
            self._replayable &= constant
        elif _has_dynamic_shape(op, args) or op in _NEEDS_AUTOGRAD:
            self._replayable = False
        elif op.is_view and args[0] not in self._values and not self._is_created(args[0]):
            pass  # A view of a captured tensor can itself be captured.
        elif op is aten.detach.default:
            self._values[result] = self._get_value(args[0])
        elif torch.Tag.inplace_view in op.tags and self._is_aliased(args[0]):
            self._replayable = False
        else:
            self._insert_node(op, args, kwargs, result)
            self._random_outputs += outputs if random else []
            if constant:
                self._constant.update(map(_get_storage, outputs))
            elif op._schema.is_mutable:
                self._constant.difference_update(map(_get_storage, inputs))

    def _is_created(self, tensor: Tensor) -> bool:
        return _get_storage(tensor) in self._created

    def _is_aliased(self, tensor: Tensor) -> bool:
        value = self._get_value(tensor)
        return sum(x is value for x in self._values.values()) > 1

    def _insert_node(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        graph, schema = self._graph, op._schema
        bound = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
        values = [
            self._get_value(bound.get(x.name, x.default_value), x.type) for x in schema.arguments
        ]
        node = graph.insertNode(graph.create(schema.name, values, len(schema.returns)))
        self._replayable &= node.schema() != "(no schema)"
        results = [result] if len(schema.returns) == 1 else result or []
        input_storages = set(map(_get_storage, _find_operands([*bound.values()])))
        for value, declared, x in zip(node.outputs(), schema.returns, results, strict=True):
            value.setType(declared.type)
            parts, outputs = [value], _find_operands(x)
            if isinstance(x, list):
                unpack = graph.create("prim::ListUnpack", parts, len(outputs))
                parts = graph.insertNode(unpack).outputs()
            for part, tensor in zip(parts, outputs, strict=False):
                self._values[tensor] = part
                self._created |= {_get_storage(tensor)} - input_storages

    def _get_value(self, argument: Any, declared: Any = None) -> Any:
        graph = self._graph
        if isinstance(argument, Tensor):
            if argument.device != self._device:  # Transferred once, not on every call.
                self._replayable &= _get_storage(argument) in self._constant
                argument = argument.to(self._device)
            if argument not in self._values:
                # A view created outside the dispatcher would keep the first call's values.
                self._replayable &= not self._is_created(argument)
                self._captured.append(argument.detach())
                self._values[argument] = graph.addInput()
            return self._values[argument]
        if isinstance(argument, list | tuple):
            node = graph.create("prim::ListConstruct", list(map(self._get_value, argument)), 1)
            optional = isinstance(declared, torch.OptionalType)
            list_type = declared.getElementType() if optional else declared
            return graph.insertNode(node).output().setType(list_type)
        is_format = isinstance(argument, torch.memory_format)
        return graph.insertConstant(_MEMORY_FORMATS.index(argument) if is_format else argument)

    def build_replay_function[R](self, result: R) -> Callable[[Sequence[Tensor]], R] | None:
        """Return a function that recomputes `result` from new inputs, or None if not replayable."""
        leaves, tree_spec = pytree.tree_flatten(result)
        sources = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor)}
        for item, tensor in self._items:
            # Match by value, since a mean of one item is a new object. Ambiguity prevents replay.
            indices = [i for i, x in enumerate(leaves) if isinstance(x, float) and x == item]
            if len(indices) != 1 or indices[0] in sources or not isinstance(item, float):
                return None
            sources[indices[0]] = tensor
        # Unused random samples are outputs too, so that the RNG state advances as in eager mode.
        tensors = [*sources.values(), *self._random_outputs, self._inputs[0]]
        values = [self._get_value(x) for x in tensors]
        if not self._replayable:
            return None
        graph, captured = self._graph, self._captured
        output = graph.insertNode(graph.create("prim::ListConstruct", values, 1)).output()
        graph.registerOutput(output.setType(torch.ListType.ofTensors()))
        kernels = torch._C._create_function_from_graph("tape", graph)
        is_item = {i: not isinstance(leaves[i], Tensor) for i in sources}
        template = [None if i in sources else x for i, x in enumerate(leaves)]

        def replay(inputs: Sequence[Tensor]) -> R:
            # The graph optimizer would fuse kernels, which changes rounding.
            with torch.no_grad(), optimized_execution(False):
                outputs, filled = kernels(*inputs, *captured), template.copy()
            for i, output in zip(is_item, outputs, strict=False):
                filled[i] = output.item() if is_item[i] else output
            replayed: R = pytree.tree_unflatten(filled, tree_spec)
            return replayed

        return replay


def _has_dynamic_shape(op: OpOverload, args: Any) -> bool:
    """Return whether the output shape of `op` depends on the data, as with a boolean mask."""
    if "index" in op.__name__ and len(args) > 1 and isinstance(args[1], list):
        return any(x.dtype in (torch.bool, torch.uint8) for x in find_tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags
