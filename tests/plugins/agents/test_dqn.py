import threading
from dataclasses import replace
from itertools import product
from typing import ClassVar

import numpy as np
import pytest
import torch
from tianshou.data import Batch, ReplayBuffer

import modalbridge as mb
from modalbridge.nn.threads import use_thread_count
from modalbridge_agents.dqn import DQNConfig
from tests.support.toys import (
    CounterConfig,
    CounterWorld,
    IdentityEncoder,
    hash_weights,
    make_small_dqn,
    use_stock_tianshou,
)

ACTIONS = mb.DiscreteActions(count=3)


@pytest.mark.parametrize("double", [True, False])
def test_updates_match_unmodified_tianshou(double, monkeypatch):
    agents = []
    for use_stock in (False, True):
        if use_stock:
            use_stock_tianshou(monkeypatch)
        torch.manual_seed(0)
        settings = {"n_step": 3, "discount": 0.9, "target_every": 3, "precision": "float32"}
        agents.append(make_small_dqn(2, ACTIONS, double=double, learning_rate=0.05, **settings))
        agents[-1].begin(None)
    agent, reference = agents
    replay, buffer, rng = mb.Replay(40, 1, 2, ACTIONS), ReplayBuffer(40), np.random.default_rng(0)
    for t in range(30):
        latent, next_latent = torch.randn(2, 1, 2)
        action, reward = rng.integers(3), rng.normal()
        terminated, truncated = t in (6, 20), t in (11, 12)
        outcome = np.array([reward]), np.array([terminated]), np.array([truncated])
        replay.add(latent, torch.tensor([action]), *outcome, next_latent)
        buffer.add(
            Batch(
                obs=latent[0].numpy(),
                act=action,
                rew=reward,
                terminated=terminated,
                truncated=truncated,
                obs_next=next_latent[0].numpy(),
                info={},
            )
        )
    for _ in range(8):
        loss = agent.learner.update(replay.get_transitions(np.arange(30), 3, 0.9))["loss"]
        assert loss == pytest.approx(reference.learner.algorithm.update(buffer, 0).loss, rel=1e-3)
    latents = torch.randn(10, 2)
    torch.testing.assert_close(
        agent.actor.compute_q_values(latents),
        reference.actor.compute_q_values(latents),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize(("double", "value"), [(True, 10), (False, 30)])
def test_double_dqn_target_evaluates_online_argmax(double, value):
    agent = make_small_dqn(2, ACTIONS, hidden=[], dueling=False, double=double, precision="float32")
    layer = agent.actor.network[0]
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor([10.0, 20, 30])
    learner = agent.build_learner()  # The target network is copied here.
    layer.bias.data = torch.tensor([1.0, 0, 0])
    zeros = torch.zeros(1, 2)
    transitions = mb.Transitions(
        zeros, torch.tensor([0]), torch.tensor([-1]), torch.tensor([0.5]), zeros
    )
    assert learner.compute_td_targets(transitions).item() == -1 + 0.5 * value


def test_dueling_head_adds_centered_advantages_to_value():
    actor = make_small_dqn(1, ACTIONS, hidden=[]).actor
    actor.network[0].bias.data = torch.tensor([10.0, 1, 2, 6])
    assert actor.compute_q_values(torch.zeros(1, 1)).tolist() == [[8, 9, 13]]


def test_epsilon_decays_linearly_over_configured_fraction():
    agent = make_small_dqn(1, ACTIONS, epsilon_start=1, epsilon_end=0.2, epsilon_share=0.5)
    assert [agent.compute_epsilon(progress) for progress in (0, 0.25, 0.5, 1)] == pytest.approx(
        [1, 0.6, 0.2, 0.2]
    )


@pytest.mark.parametrize("worlds", [1, 4, 200])
def test_update_count_is_independent_of_env_count(worlds):
    agent = make_small_dqn(2, ACTIONS, steps=600, warm_up=100, update_every=50)
    mb.train_agent(agent, CounterWorld(count=worlds), mb.Perception(IdentityEncoder()), ["count"])
    assert agent.learner.update_count == 10


@pytest.mark.parametrize(("anneal", "rate"), [(True, 0.001 * 200 / 600), (False, 0.001)])
def test_learning_rate_anneals_with_progress(anneal, rate):
    agent = make_small_dqn(2, ACTIONS, steps=600, anneal=anneal)
    mb.train_agent(agent, CounterWorld(count=200), mb.Perception(IdentityEncoder()), ["count"])
    assert agent.learner.algorithm.optim.adam.rate == pytest.approx(rate)


BOX = mb.ContinuousActions(low=(0, -1), high=(5, 3))


def test_levels_discretize_continuous_actions():
    agent = make_small_dqn(
        2, BOX, levels=3, steps=2000, discount=0, learning_rate=0.02, update_every=8
    )
    world = CounterWorld(CounterConfig(continuous=True), 4)
    step = world.step

    def step_with_distance_reward(env_indices, actions):
        return replace(step(env_indices, actions), reward=-np.abs(actions - [5, 1]).sum(axis=1))

    world.step, world.read = (
        step_with_distance_reward,
        lambda _, env_indices: np.ones((len(env_indices), 1), "float32"),
    )
    policy = mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"])
    assert set(map(tuple, world.received)) == set(product([0, 2.5, 5], [-1, 1, 3]))
    assert policy.act({"count": [1]}).tolist() == [5, 1]


@pytest.mark.parametrize(
    ("actions", "levels", "message"),
    [(ACTIONS, 3, "are discrete"), (BOX, 65, "4,225 actions"), (BOX, None, "dqn with `levels`")],
)
def test_levels_incompatible_with_action_spec_are_rejected(actions, levels, message):
    with pytest.raises(mb.SettingError, match=message):
        make_small_dqn(2, actions, levels=levels)


@pytest.mark.parametrize(("async_updates", "lag"), [(False, 0), (True, 1)])
def test_synchronous_updates_see_the_newest_transition_before_the_next_action(async_updates, lag):
    agent = make_small_dqn(
        2, ACTIONS, steps=40, warm_up=4, async_updates=async_updates, update_every=4
    )
    explore, learn, action_counts, lags = agent.explore, agent.learn, [], []
    agent.explore = lambda *args: action_counts.append(len(args[0])) or explore(*args)

    def record_lag(replay, *args):
        lags.append((sum(action_counts) - replay.added) // replay.worlds)
        return learn(replay, *args)

    agent.learn = record_lag
    mb.train_agent(agent, CounterWorld(count=4), mb.Perception(IdentityEncoder()), ["count"])
    assert lags == [lag] * 9 + [0]


def test_class_variable_of_a_config_subclass_overrides_async_updates():
    class SynchronousConfig(DQNConfig):
        learns_meanwhile: ClassVar[bool] = False

    assert DQNConfig().learns_meanwhile
    assert not SynchronousConfig().learns_meanwhile


@pytest.mark.parametrize("name", ["hyperhot_avae_dqn", "hyperhot_direct_dqn"])
def test_paper_recipes_update_synchronously(name):
    assert not mb.Recipe.load(f"paper/{name}").agent.config.learns_meanwhile


def test_background_updates_match_single_threaded_weights():
    def train_with_threads(threads):
        torch.manual_seed(0)
        agent, thread_ids = make_small_dqn(2, ACTIONS, update_every=4), set()
        learn = agent.learn
        agent.learn = lambda *args: thread_ids.add(threading.get_ident()) or learn(*args)
        with use_thread_count(threads):
            mb.train_agent(
                agent, CounterWorld(count=4), mb.Perception(IdentityEncoder()), ["count"]
            )
            assert torch.get_num_threads() == threads
        return hash_weights(agent.actor), len(thread_ids)

    (serial_hash, serial_threads), (parallel_hash, parallel_threads) = (
        train_with_threads(1),
        train_with_threads(2),
    )
    assert (serial_hash, serial_threads, parallel_threads) == (parallel_hash, 1, 2)
