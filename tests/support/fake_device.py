"""A fake torch device for machines with no GPU. It computes on the CPU with CUDA's device checks.

Mixing its tensors with CPU tensors raises wherever CUDA would, as does conversion to NumPy. It
permanently registers the PrivateUse1 backend as torch's accelerator, so use a separate process.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
NAME = "fakedevice"
CPU = torch.device("cpu")

_generator = torch.Generator()

_COPIES = {aten.copy_, aten._foreach_copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Like pointwise ops, these accept a 0-dimensional CPU tensor as a scalar.
_SCALAR_OPS = {aten.fill_, aten.masked_fill_, aten.where, aten.index_fill_, aten.floor_divide}


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=torch.device(NAME, 0),
        )
        tensor.cpu_tensor = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch_op(op, *args, **(kwargs or {}))

    def __repr__(self):
        return f"FakeDeviceTensor({self.cpu_tensor})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol):
        raise RuntimeError("Cannot pickle a tensor on a non-CPU device. Call .cpu() first.")

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"can't convert {NAME} device type tensor to numpy. Use Tensor.cpu().")

    def tolist(self):
        return self.detach().cpu().tolist()

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.cpu_tensor = other.cpu_tensor


def _iter_leaves(values):
    for value in values:
        yield from _iter_leaves(value) if isinstance(value, list | tuple) else [value]


def _map_leaves(function, value):
    """Apply `function` to each leaf of `value`. Torch's `tree_map` is much slower."""
    if isinstance(value, list | tuple):
        return type(value)([_map_leaves(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    return function(value)


def _check_devices(op, args, kwargs):
    packet = op.overloadpacket
    if packet in _COPIES or packet is aten._to_copy:
        return
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator in {op}.")
    cpu_tensors = [leaf for leaf in _iter_leaves([*args, *kwargs.values()]) if _is_on_cpu(leaf)]
    if packet in _INDEXING and not _is_on_cpu(args[0]):
        cpu_tensors = [values for values in args[2:3] if _is_on_cpu(values) and values.ndim]
    elif (
        cpu_tensors
        and _accepts_cpu_scalars(op)
        and not (op._schema.is_mutable and _is_on_cpu(args[0]))
    ):
        cpu_tensors = [
            tensor for tensor in cpu_tensors if tensor.ndim or tensor is kwargs.get("out")
        ]
    if cpu_tensors:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} found {NAME} and cpu."
        )


def _is_on_cpu(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, FakeDeviceTensor)


@functools.cache
def _accepts_cpu_scalars(op):
    packet = op.overloadpacket
    # An in-place op does not always have the tags of its out-of-place variant.
    out_of_place = getattr(aten, packet.__name__.removesuffix("_"), packet)
    tags = [tag for name in out_of_place.overloads() for tag in getattr(out_of_place, name).tags]
    return torch.Tag.pointwise in tags or packet in _SCALAR_OPS or "_foreach_" in packet.__name__


def _dispatch_op(op, *args, **kwargs):
    _check_devices(op, args, kwargs)
    wrappers = {}

    def unwrap_tensor(value):
        if isinstance(value, torch.Tensor):
            inner = getattr(value, "cpu_tensor", value)
            wrappers[id(inner)] = value
            return inner
        return CPU if isinstance(value, torch.device) else value

    def wrap_tensor(value):
        if not isinstance(value, torch.Tensor):
            return value
        if not op._schema.is_mutable or id(value) not in wrappers:
            return FakeDeviceTensor(value)
        outer = wrappers[id(value)]
        if (outer.shape, outer.stride()) != (value.shape, value.stride()):
            _sync_shape(outer)
        return outer

    with (
        _use_device_rng()
        if torch.Tag.nondeterministic_seeded in op.tags
        else contextlib.nullcontext()
    ):
        result = op(*_map_leaves(unwrap_tensor, args), **_map_leaves(unwrap_tensor, kwargs))
    return result if kwargs.get("device") == CPU else _map_leaves(wrap_tensor, result)


@contextlib.contextmanager
def _use_device_rng():
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _sync_shape(tensor):
    """Update the wrapper's shape after an in-place op such as `squeeze_` or `resize_`."""
    with torch._C._DisableTorchDispatch():
        torch.Tensor.data.__set__(tensor, FakeDeviceTensor(tensor.cpu_tensor))


def _copy_from(source, target, non_blocking=False):
    return _dispatch_op(aten.copy_.default, target, source)


def _run_gru(
    inputs, state, weights, has_biases, layers, dropout, training, bidirectional, batch_first
):
    """Run a one-layer GRU. Torch's implementation needs a kernel that only real devices have."""
    assert (has_biases, layers, bidirectional) == (True, 1, False), "Unsupported GRU configuration."
    if not state.is_contiguous():
        raise RuntimeError("rnn: hx is not contiguous")
    outputs = [state[0]]
    for step in inputs.unbind(int(batch_first)):
        outputs.append(_run_gru_cell(step, outputs[-1], *weights))
    stacked = torch.stack(outputs[1:], int(batch_first))
    if stacked.requires_grad and not training:
        # Raised earlier than in cuDNN, as an error in this device's backward pass aborts Python.
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    return stacked, outputs[-1][None]


def _run_gru_cell(inputs, state, input_weight, state_weight, input_bias=None, state_bias=None):
    from_input = torch.nn.functional.linear(inputs, input_weight, input_bias).chunk(3, -1)
    from_state = torch.nn.functional.linear(state, state_weight, state_bias).chunk(3, -1)
    reset, keep = ((from_input[gate] + from_state[gate]).sigmoid() for gate in (0, 1))
    new = (from_input[2] + reset * from_state[2]).tanh()
    return new + keep * (state - new)


# The subset of CUDA's autocast op lists that the tested networks use.
_LOW_PRECISION_OPS = (
    "linear conv1d conv2d conv_transpose1d conv_transpose2d.input matmul mm bmm gru_cell"
)
_FLOAT32_OPS = (
    "exp log log1p pow.Tensor_Scalar softplus layer_norm group_norm softmax.int log_softmax.int "
    "sum sum.dim_IntList cumsum logsumexp mse_loss smooth_l1_loss huber_loss nll_loss "
    "binary_cross_entropy_with_logits"
)


def _run_with_autocast(op, low_precision, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if low_precision else torch.float32

    def cast_tensor(value):
        eligible = isinstance(value, FakeDeviceTensor) and value.is_floating_point()
        return value.to(dtype) if eligible and value.dtype != torch.float64 else value

    with torch.autocast(NAME, enabled=False):
        return op(*_map_leaves(cast_tensor, args), **_map_leaves(cast_tensor, kwargs))


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed ^ 1)  # A GPU's random stream differs from the CPU's.

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)


def _preserve_parameter_identity(apply):
    """Wrap `Module._apply` to swap tensors, so `module.to` keeps each Parameter as on CUDA."""

    @functools.wraps(apply)  # A method from a third-party module would disable taping.
    def apply_with_swap(*args, **kwargs):
        with mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
            return apply(*args, **kwargs)

    return apply_with_swap


@functools.cache
def _register_backend():
    """Register the backend and return its libraries, which must outlive their kernels."""
    _setup_privateuseone_for_python_backend(NAME, backend_module=_Backend())
    torch.nn.Module._apply = _preserve_parameter_identity(torch.nn.Module._apply)
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallbacks.fallback(_dispatch_op, "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    kernels.impl("gru.input", _run_gru, "AutogradPrivateUse1")
    kernels.impl("gru_cell", _run_gru_cell, "AutogradPrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, low_precision in ((_LOW_PRECISION_OPS, True), (_FLOAT32_OPS, False)):
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            kernels.impl(
                name,
                functools.partial(_run_with_autocast, op, low_precision),
                "AutocastPrivateUse1",
            )
    return kernels, fallbacks


@contextlib.contextmanager
def use_fake_device():
    """Register the fake backend and yield its device."""
    _register_backend()
    # Multithreaded autograd needs a device thread, which torch starts only for built-in devices.
    with torch.autograd.set_multithreading_enabled(False):
        yield torch.device(NAME, 0)
