"""GRU unrolling with episode resets. `nn.GRU` cannot reset, and a `GRUCell` loop is slow."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# Below this many multiplications per matmul, oneDNN's call overhead exceeds its speedup.
MIN_ONEDNN_MULTIPLICATIONS = 2**20


def unroll_gru(cell: nn.GRUCell, inputs: Tensor, starts: Tensor, state: Tensor) -> Tensor:
    """Run `cell` over time, and return the state after each step, [batch, time, hidden].

    Args:
        cell: Supplies the weights.
        inputs: [batch, time, features].
        starts: Mask [batch, time] of the steps before which the state is reset to 0.
        state: The initial state, [batch, hidden].
    """
    if inputs.shape[1] == 1:
        output: Tensor = cell(inputs[:, 0], state.masked_fill(starts, 0))
        return output[:, None]
    projected = F.linear(inputs.transpose(0, 1).contiguous(), cell.weight_ih, cell.bias_ih)
    arguments = projected, starts.T[..., None], state, cell.weight_hh, cell.bias_hh
    states: Tensor = _GRUSequence.apply(*arguments)
    return states.transpose(0, 1).contiguous()


class _GRUSequence(torch.autograd.Function):
    """A GRU over a time-major sequence, with a hand-written backward pass.

    With a = W_i x + b_i and c = W_h h + b_h, each split into three gates:

    r = sigmoid(a_r + c_r),  z = sigmoid(a_z + c_z),  n = tanh(a_n + r c_n),  h' = (1 - z) n + z h.

    Only the operations that depend on the previous step run in the loop, and they run in place.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Tensor) -> Tensor:
        """Return all hidden states, given (a, starts, initial state, W_h, b_h)."""
        projected, starts, initial, weight, bias = arguments
        size, weight_t = initial.shape[1], weight.T.contiguous()
        gates, n = projected + bias, projected[..., 2 * size :].clone()
        r, z, c_n = gates.chunk(3, dim=2)
        c_n.copy_(bias[2 * size :])
        state, states = initial, torch.empty_like(n)
        steps = _iter_steps(starts, gates, gates[..., : 2 * size], r, z, c_n, n, states)
        with _select_backend(initial, weight):
            for start, gates_t, rz_t, r_t, z_t, c_t, n_t, output in steps:
                if start is not None:
                    state = state.masked_fill(start, 0)
                gates_t.addmm_(state, weight_t)
                rz_t.sigmoid_()
                state = torch.lerp(n_t.addcmul_(r_t, c_t).tanh_(), state, z_t, out=output)
        ctx.save_for_backward(starts, initial, weight, states, r, z, c_n, n)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate `grad_output`, [time, batch, hidden], through time."""
        starts, initial, weight, states, r, z, c_n, n = ctx.saved_tensors
        previous = torch.cat([initial[None], states[:-1]]).masked_fill_(starts, 0)
        # dh'/da for each gate. dh'/dc is the same, except for a factor of r on c_n.
        d_n = torch.ops.aten.tanh_backward(1 - z, n)
        d_r = torch.ops.aten.sigmoid_backward(d_n * c_n, r)
        d_z = torch.ops.aten.sigmoid_backward(previous - n, z)
        # The loop updates these two in place to the gradients of c and h'.
        grad_c = torch.stack([d_r, d_z, d_n * r], dim=2)
        grad_h = grad_output.clone(memory_format=torch.contiguous_format)
        carry = torch.zeros_like(initial)
        steps = _iter_steps(starts, grad_h, grad_h[:, :, None], grad_c, grad_c.flatten(2), z)
        with _select_backend(initial, weight):
            for start, grad_t, broadcast_t, gates, flat_t, z_t in reversed(list(steps)):
                grad_t.add_(carry)
                gates.mul_(broadcast_t)
                torch.mul(grad_t, z_t, out=carry).addmm_(flat_t, weight)
                if start is not None:
                    carry.masked_fill_(start, 0)
        grad_flat = grad_c.flatten(2).flatten(0, 1)
        grad_weight, grad_bias = grad_flat.T @ previous.flatten(0, 1), grad_flat.sum(dim=0)
        torch.mul(d_n, grad_h, out=grad_c[:, :, 2])  # grad_c now holds the gradient of a.
        return grad_c.flatten(2), None, carry, grad_weight, grad_bias


def _iter_steps(starts: Tensor, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Yield, per time step, the `starts` mask (None if all false) and slices of `tensors`."""
    any_start = starts.flatten(1).any(dim=1).tolist()
    masks = [starts[t] if has_start else None for t, has_start in enumerate(any_start)]
    return zip(masks, *(tensor.unbind() for tensor in tensors), strict=True)


def _select_backend(state: Tensor, weight: Tensor) -> AbstractContextManager[Any]:
    """Return a context that disables oneDNN if the matmul of `state` and `weight` is small."""
    if len(state) * weight.numel() >= MIN_ONEDNN_MULTIPLICATIONS:
        return nullcontext()
    return torch.backends.mkldnn.flags(False, None, None, None)
