"""The `callback` argument of the stage functions."""

import pytest
import torch

import modalbridge as mb
from tests.support.toys import (
    CounterWorld,
    IdentityEncoder,
    hash_weights,
    make_pairs,
    make_small_dqn,
    make_vector_avae,
)


def train_encoder(callback):
    values = [[index % 7] * 3 for index in range(200)]
    encoder = make_vector_avae(steps=200, batch_size=8)
    return mb.train_encoder(encoder, make_pairs(a=values, b=values), seed=3, callback=callback)


def train_agent(callback):
    world = CounterWorld(count=4)
    agent, perception = make_small_dqn(2, world.spec.actions), mb.Perception(IdentityEncoder())
    return mb.train_agent(agent, world, perception, ["count"], callback=callback)


def test_callback_receives_losses_and_progress():
    events = []
    train_encoder(events.append)
    assert {(event.stage, event.seed, event.cached) for event in events} == {("encoder", 3, False)}
    assert [event.step for event in events if "loss" in event.metrics] == [100, 200]
    progress = [event.metrics["progress"] for event in events if "progress" in event.metrics]
    assert progress == [percent / 100 for percent in range(1, 101)]


def test_callback_receives_episode_returns():
    events = []
    train_agent(events.append)
    # Each episode of the first env has 7 steps with a reward of -1.
    assert {event.metrics["return"] for event in events if "return" in event.metrics} == {-7}


def evaluate_random(callback):
    return mb.evaluate_random(CounterWorld(), range(200), callback=callback)


@pytest.mark.parametrize("run_stage", [train_encoder, train_agent, evaluate_random])
def test_returning_false_stops_the_stage(run_stage):
    steps = []

    def stop_after_100_steps(event):
        steps.append(event.step)
        return event.step < 100

    with pytest.raises(mb.RunStopped):
        run_stage(stop_after_100_steps)
    assert steps[-2] < 100 <= steps[-1] < 110


def test_exception_in_callback_propagates_unchanged():
    with pytest.raises(ZeroDivisionError):
        train_agent(lambda event: 1 / 0)


def test_random_draws_in_a_callback_do_not_change_the_weights():
    def train_with_seed(callback):
        torch.manual_seed(0)
        return hash_weights(train_encoder(callback))

    assert train_with_seed(lambda event: bool(torch.rand(()) < 2)) == train_with_seed(None)
