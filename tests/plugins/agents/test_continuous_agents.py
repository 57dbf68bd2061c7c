import numpy as np
import pytest
import torch
from tianshou.data import Batch, ReplayBuffer

import modalbridge as mb
from tests.support.toys import (
    CounterConfig,
    CounterWorld,
    IdentityEncoder,
    hash_weights,
    use_stock_tianshou,
)

ACTIONS = CounterConfig(continuous=True).spec().actions
AGENTS = pytest.mark.parametrize("name", ["ddpg", "td3", "sac"])


def build_agent(name, **settings):
    plugin = mb.Registry.installed().get("agent", name)
    defaults = {"hidden": [32], "steps": 800, "worlds": 8, "warm_up": 100, "batch_size": 32}
    torch.manual_seed(0)
    return plugin.load()(plugin.config(**defaults | settings), mb.Inputs(2), ACTIONS)


class QuadraticRewardWorld(CounterWorld):
    """One-step episodes whose optimal action is [4, 0]."""

    def reset(self, rows, seeds):
        self.value[rows] = 0

    def step(self, rows, actions):
        self.received += actions.tolist()
        return mb.Outcome(-np.square(actions - [4, 0]).sum(axis=1), rows >= 0, rows < 0)


def train_policy(agent, world):
    return mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"])


@AGENTS
def test_agent_learns_optimal_action_within_asymmetric_bounds(name):
    world = QuadraticRewardWorld(CounterConfig(continuous=True), 8)
    rates = {"learning_rate": 0.002, "critic_learning_rate": 0.01}
    policy = train_policy(
        build_agent(name, steps=6000, update_every=8, hidden=[32, 32], **rates), world
    )
    assert policy.act({"count": [0.0]}) == pytest.approx([4, 0], abs=0.4)
    assert (np.min(world.received, axis=0) >= [0, -1]).all()
    assert (np.max(world.received, axis=0) <= [5, 3]).all()


@AGENTS
def test_evaluation_has_no_noise(name):
    config = CounterConfig(continuous=True)
    agent = build_agent(name, **({"alpha": 100} if name == "sac" else {"noise": 10}))
    policy, test_world = (
        train_policy(agent, QuadraticRewardWorld(config, 8)),
        QuadraticRewardWorld(config),
    )
    mb.evaluate(policy, test_world, ["count"], range(5))
    mean = agent.actor.compute_heads(torch.zeros(1, 2))[0].tanh()[0].detach().numpy()
    np.testing.assert_allclose(test_world.received, [[2.5, 1] + mean * [2.5, 2]] * 5, atol=1e-5)


@AGENTS
def test_losses_match_unmodified_tianshou(name, monkeypatch):
    replay, buffer, rng = mb.Replay(40, 1, 2, ACTIONS), ReplayBuffer(40), np.random.default_rng(0)
    for t in range(30):
        latent, action, next_latent = rng.uniform(-1, 1, (3, 2)).astype(np.float32)
        outcome = {"rew": rng.normal(), "terminated": t == 6, "truncated": t == 11}
        buffer.add(Batch(obs=latent, act=action, obs_next=next_latent, info={}, **outcome))
        latent, action, next_latent = (
            torch.tensor(value[None]) for value in (latent, action, next_latent)
        )
        replay.add(latent, action, *(np.array([value]) for value in outcome.values()), next_latent)

    def compute_final_losses(update):
        learner = build_agent(name, n_step=3, discount=0.9, precision="float32").build_learner()
        return [update(learner) for _ in range(5)][-1]

    actual = compute_final_losses(
        lambda learner: learner.update(replay.get_transitions(np.arange(30), 3, 0.9))
    )
    use_stock_tianshou(monkeypatch)
    expected = compute_final_losses(
        lambda learner: learner.algorithm.update(buffer, 0).get_loss_stats_dict()
    )
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["td3", "sac"])
def test_twin_critics_differ(name):
    algorithm = build_agent(name).build_learner().algorithm
    assert hash_weights(algorithm.critic) != hash_weights(algorithm.critic2)


@pytest.mark.parametrize("theta", [0.15, 1])
def test_exploration_noise_has_ornstein_uhlenbeck_std_and_autocorrelation(theta):
    agent, rng = build_agent("ddpg", noise=0.02, noise_theta=theta), np.random.default_rng(0)
    with torch.no_grad():
        steps = [agent.explore(torch.zeros(4000, 2), 1, rng)[:, 0] for _ in range(40)]
    assert steps[-1].std() == pytest.approx(0.02 / (1 - (1 - theta) ** 2) ** 0.5, rel=0.05)
    assert np.corrcoef(steps[-2], steps[-1])[0, 1] == pytest.approx(1 - theta, abs=0.05)


@AGENTS
def test_discrete_actions_are_rejected(name):
    with pytest.raises(mb.RecipeError, match=r"agent\.type: .* needs continuous .* such as dqn"):
        mb.Recipe.load("quick", {"agent.type": name})
