"""The fake device must reject and allow the same ops as CUDA. A GPU run validates the cases."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

INDICES = torch.tensor([2, 0])
REJECTED = {
    "add": lambda x: x + torch.ones(3),
    "one element": lambda x: x * torch.ones(1),
    "into the cpu": lambda x: torch.tensor(0.0).add_(x.sum()),
    "cat": lambda x: torch.cat([x, torch.ones(3)]),
    "stack of scalars": lambda x: torch.stack([x.sum(), torch.tensor(0.0)]),
    "index_select": lambda x: x.index_select(0, INDICES),
    "gather": lambda x: x.gather(0, INDICES),
    "index_copy": lambda x: x.index_copy(0, INDICES, x[:2]),
    "where": lambda x: torch.where(torch.ones(3, dtype=torch.bool), x, x),
    "index of the cpu": lambda x: torch.ones(3)[INDICES.to(x.device)],
    "put": lambda x: x.index_put((INDICES,), torch.ones(2)),
    "layer": nn.Linear(3, 1),
    "generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
}
ALLOWED = {
    "scalar": lambda x: x * torch.tensor(2.0),
    "scalar first": lambda x: torch.tensor(2.0) - x,
    "index": lambda x: x[INDICES],
    "array index": lambda x: x[INDICES.numpy()],
    "list index": lambda x: x[[1, 2]],
    "copy in": lambda x: x.copy_(torch.ones(3)),
    "where": lambda x: torch.where(x > 0, x, 7.0),
    "arange": lambda x: x + torch.arange(3, device=x.device),
    "eye": lambda x: torch.eye(3, device=x.device) @ x,
    "tensor": lambda x: x + torch.tensor([1, 2, 3], device=x.device),
    "as_tensor": lambda x: x + torch.as_tensor(np.ones(3), device=x.device),
    "new": lambda x: x.new_tensor([1, 2, 3]) + x.new_ones(3),
    "view": lambda x: (x[1:].zero_(), x)[1],
    "reshaped in place": lambda x: x.unsqueeze_(0) + 1,
    "foreach": lambda x: torch._foreach_mul([x], 2)[0],
}


@pytest.mark.parametrize("name", REJECTED)
def test_mixing_devices_raises(device, name):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        REJECTED[name](torch.arange(3.0).to(device))


@pytest.mark.parametrize("name", ALLOWED)
def test_ops_allowed_by_cuda_match_cpu(device, name):
    result = ALLOWED[name](torch.arange(3.0).to(device))
    assert result.device == device
    assert result.tolist() == ALLOWED[name](torch.arange(3.0)).tolist()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(2, 5, 3)
        self.gru = nn.GRU(4, 3, batch_first=True)
        self.cell = nn.GRUCell(3, 3)

    def forward(self, inputs):
        return self.cell(self.gru(self.convolution(inputs))[1][0]).square().mean()


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_network_trains_on_device_and_moves_back_to_cpu(device, kind):
    on_cpu, inputs = Network(), torch.randn(7, 2, 6)
    on_device = copy.deepcopy(on_cpu)
    parameters = list(on_device.parameters())
    on_device.to(device)
    for network, target in ((on_cpu, "cpu"), (on_device, device)):
        optimizer = torch.optim.AdamW(network.parameters(), lr=0.01, **{kind: True})
        for _ in range(3):
            optimizer.zero_grad()
            network(inputs.to(target)).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimizer.step()
    clone = copy.deepcopy(on_device)
    assert clone(inputs.to(device)).item() == pytest.approx(on_cpu(inputs).item(), rel=1e-2)
    on_device.cpu()
    assert all(a is b for a, b in zip(parameters, on_device.parameters(), strict=True))
    assert all(type(parameter) is nn.Parameter for parameter in parameters)
    file = io.BytesIO()
    torch.save(on_device.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    torch.testing.assert_close(loaded, on_cpu.state_dict(), atol=1e-3, rtol=0)


def test_a_gru_in_eval_mode_has_no_backward_pass(device):
    network, inputs = Network().to(device).eval(), torch.randn(7, 2, 6, device=device)
    with pytest.raises(RuntimeError, match="training mode"):
        network(inputs).backward()


def test_device_has_independent_rng(device):
    torch.manual_seed(0)
    on_device, on_cpu = torch.empty(4, device=device).uniform_(), torch.empty(4).uniform_()
    torch.manual_seed(0)
    assert torch.empty(4).uniform_().tolist() == on_cpu.tolist() != on_device.tolist()
    assert torch.empty(4, device=device).uniform_().tolist() == on_device.tolist()


def test_only_device_autocast_affects_device_tensors(device):
    layer, inputs = nn.Linear(2, 2).to(device), torch.ones(2, device=device)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(inputs).dtype == torch.float32
    with torch.autocast(device.type, torch.bfloat16):
        assert layer(inputs).dtype == torch.bfloat16
        assert layer(inputs).exp().dtype == torch.float32
