"""The weights of the errors in the behavior cloning loss."""

import pytest
import torch

import modalbridge as mb
from modalbridge_agents.bc import BCConfig
from modalbridge_agents.bc.agent import BC


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1 / 4),
        ({"chunk_decay": 0.5}, 1 / 3 * 1 / 2),
        ({"normalize_errors": False}, 1 / 2 * 9 / 10),
    ],
)
def test_loss_weights_an_error_by_its_chunk_step_and_range(settings, expected):
    actions = mb.ContinuousActions(low=(0, 0), high=(1, 3))
    agent, latents = BC(BCConfig(chunk=2, **settings), mb.Inputs(1), actions), torch.zeros(1, 1)
    labels = agent.actor.predict(latents).detach()
    labels[0, 1, 1] += 0.5  # The only error: the second step of the second action.
    assert agent.compute_losses(latents, labels).item() == pytest.approx(0.25 * expected)
