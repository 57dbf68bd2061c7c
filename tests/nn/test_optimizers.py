from copy import deepcopy

import pytest
import torch

import modalbridge as mb
from modalbridge.nn.matmul import select_matmul_backend


@pytest.mark.parametrize("max_gradient", [None, 0.1])
def test_adam_matches_torch_adamw_and_skips_parameters_without_gradients(max_gradient):
    model = mb.MLP(3, [4], 2)
    reference = deepcopy(model)
    adam = mb.Adam(model.parameters(), 0.1, beta2=0.9, weight_decay=0.2, max_gradient=max_gradient)
    torch_adam = torch.optim.AdamW(reference.parameters(), 0.1, betas=(0.9, 0.9), weight_decay=0.2)
    for step, batch in enumerate(torch.randn(5, 8, 3)):
        for network, optimizer in ((model, adam), (reference, torch_adam)):
            optimizer.zero_grad()
            (network if step % 2 else network[0])(batch).square().sum().backward()
        if max_gradient:
            torch.nn.utils.clip_grad_norm_(reference.parameters(), max_gradient)
        adam.step()
        torch_adam.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def take_step(adam, scale=1.0):
    adam.zero_grad()
    (scale * sum(parameter.pow(3).sum() for parameter in adam.parameters)).backward()
    adam.step()


def test_adam_continues_identically_from_its_state_dict():
    adam = mb.Adam([torch.ones(3, requires_grad=True)], 0.1)
    take_step(adam, 100)
    adam.rate = 0.25
    restored = mb.Adam(deepcopy(adam.parameters), 0.1)
    restored.load_state_dict(adam.state_dict())
    for optimizer in (adam, restored):
        take_step(optimizer)
    assert restored.rate == 0.25
    assert torch.equal(restored.parameters[0], adam.parameters[0])


def test_adam_scales_the_rate_and_clips_the_gradient_per_group():
    first, second = (torch.ones((), requires_grad=True) for _ in range(2))
    adam = mb.Adam([mb.Group([first], 0.5), mb.Group([]), mb.Group([second])], 0.2, max_gradient=1)
    take_step(adam)
    assert adam.rate == pytest.approx(0.2)
    assert [first.item(), second.item()] == pytest.approx([0.9, 0.8])
    assert [first.grad.item(), second.grad.item()] == pytest.approx([1, 1])


def test_large_matmul_keeps_float32_precision_and_restores_backend_flag():
    a, b = torch.randn(2, 300, 300)
    previous = torch.backends.mkldnn.matmul.fp32_precision
    with select_matmul_backend(large=True):
        product = a @ b
    # In bfloat16 the error would be about 0.1.
    torch.testing.assert_close(product.double(), a.double() @ b.double(), rtol=0, atol=1e-3)
    assert torch.backends.mkldnn.matmul.fp32_precision == previous
