import pytest
import torch

from modalbridge_memories.unrolling import unroll_gru


@pytest.mark.parametrize("time", [1, 2, 9])
def test_unrolled_states_and_gradients_match_gru_cell_loop(time):
    cell = torch.nn.GRUCell(3, 5).double()
    inputs = torch.randn(4, time, 3, dtype=torch.float64, requires_grad=True)
    initial = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    starts, weights = torch.rand(4, time) < 0.3, torch.randn(4, time, 5)
    starts[:2, 0] = torch.tensor([True, False])
    starts[:, 1:2] = False
    state, expected = initial, []
    for t in range(time):
        expected.append(state := cell(inputs[:, t], state * ~starts[:, t, None]))
    results = [unroll_gru(cell, inputs, starts, initial), torch.stack(expected, dim=1)]
    torch.testing.assert_close(*results)
    leaves = inputs, initial, *cell.parameters()
    torch.testing.assert_close(*(torch.autograd.grad((x * weights).sum(), leaves) for x in results))
