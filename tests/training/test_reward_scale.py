"""Training is independent of the unit of the rewards, and scores keep that unit."""

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.data.rewards import RewardNormalizer
from tests.support.toys import CounterConfig, CounterWorld, IdentityEncoder, ScriptedAgent

SETTINGS = {"hidden": [8], "steps": 96, "worlds": 4, "batch_size": 8, "precision": "float32"}
OFF_POLICY = SETTINGS | {"warm_up": 16, "update_every": 8}


class RewardTableWorld(CounterWorld):
    """Returns the rows of `rewards`, [step_count, env_count], in order."""

    def __init__(self, rewards, continuous=False):
        super().__init__(CounterConfig(continuous=continuous), rewards.shape[1])
        self.rewards = iter(rewards)

    def step(self, rows, actions):
        outcome = super().step(rows, actions)
        return mb.Outcome(next(self.rewards), outcome.terminated, outcome.truncated)


def sample_rewards(seed):
    """Return heavy-tailed rewards of random density, with none until after the warm-up."""
    rng = np.random.default_rng(seed)
    rewards = rng.standard_cauchy((24, 4)) * (rng.random((24, 4)) < rng.uniform(0.2, 1))
    rewards[:7] = 0
    return rewards


def train_agent(name, rewards, jointly=False, tasks=None, **settings):
    """Return the agent, its actor's flattened weights and its logged returns."""
    world, events = RewardTableWorld(rewards, name in ("ddpg", "td3", "sac")), []
    if tasks is not None:
        world.tasks = np.array(tasks)
    registry, inputs, memory = mb.Registry.installed(), mb.Inputs(2), None
    torch.manual_seed(0)
    if jointly:
        plugin = registry.get("memory", "gru")
        config = plugin.config(size=4, length=2, precision="float32")
        memory, inputs = plugin.load()(config, inputs, world.spec.actions), mb.Inputs(4)
    plugin = registry.get("agent", name)
    defaults = SETTINGS | {"horizon": 4, "epochs": 1} if name == "ppo" else OFF_POLICY
    agent = plugin.load()(plugin.config(**defaults | settings), inputs, world.spec.actions)
    options = {"memory": memory, "jointly": jointly, "callback": events.append}
    mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"], **options)
    weights = torch.nn.utils.parameters_to_vector(agent.actor.parameters())
    return agent, weights, [x.metrics["return"] for x in events if "return" in x.metrics]


@pytest.mark.parametrize(
    ("seed", "name", "options"),
    [
        (0, "dqn", {}),
        (1, "ddpg", {}),
        (2, "td3", {}),
        (3, "sac", {}),
        (4, "sac", {"tune_alpha": False}),
        (5, "ppo", {}),
        (6, "dqn", {"jointly": True}),
        (7, "ppo", {"jointly": True}),
    ],
)
def test_weights_are_independent_of_reward_scale_and_returns_are_not(seed, name, options):
    rewards = sample_rewards(seed)
    _, expected, returns = train_agent(name, rewards, **options)
    assert any(returns)
    for scale in (1e-6, 1e6):
        _, weights, scaled_returns = train_agent(name, scale * rewards, **options)
        torch.testing.assert_close(weights, expected)
        np.testing.assert_allclose(scaled_returns, scale * np.array(returns))
    assert not torch.allclose(train_agent(name, 0 * rewards, **options)[1], expected)


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_each_task_has_its_own_reward_scale(name):
    rewards, tasks = sample_rewards(8), [0, 1, 0, 1]
    expected = train_agent(name, rewards, tasks=tasks)[1]
    actual = train_agent(name, rewards * [1e-6, 1e6, 1e-6, 1e6], tasks=tasks)[1]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0] * 100, {0}),
        ([3e6] * 1000, {1}),  # Dense: the mean magnitude is 1.
        ([0] * 99 + [-1e-6], {0, -10}),  # Sparse: the peak is 10.
        ([0] * 90 + [-1] * 5 + [10] * 5, {0, -1, 10}),
        ([1e30] + [2] * 1000 + [-1e12], {100, 1, -100}),  # Outliers do not set the scale.
        ([-1e-3] * 995 + [1e3] * 5, {-1e-5, 10}),  # A recurring reward is no outlier.
    ],
)
def test_normalized_rewards_have_expected_values(rewards, expected):
    normalizer, rewards = RewardNormalizer(np.zeros(1, np.int64)), np.array(rewards, float)
    for reward in rewards:
        normalizer.update_statistics(np.array([reward]))
    actual = normalizer.normalize_rewards(rewards, np.zeros(len(rewards), np.int64))
    assert np.unique(actual) == pytest.approx(sorted(expected), rel=0.01)


@pytest.mark.parametrize(("normalize", "expected"), [(True, [0.01, 10]), (False, [1, 1000])])
def test_plugin_agent_samples_old_and_new_rewards_at_one_scale(normalize, expected):
    world = RewardTableWorld(np.array([1.0] * 15 + [1000] * 5)[:, None])
    agent = ScriptedAgent(world.spec.actions)
    agent.config = mb.AgentConfig(steps=20, normalize_rewards=normalize)
    mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"])
    transitions = agent.replay.get_transitions(np.array([0, 19]), 1, 1.0)
    assert transitions.reward.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("tune_alpha", [False, True])
def test_configured_sac_alpha_is_in_env_reward_units(tune_alpha):
    rewards = sample_rewards(9)
    expected = train_agent("sac", rewards + 1, alpha=0.5, tune_alpha=tune_alpha)[1]
    actual = train_agent("sac", 100 * (rewards + 1), alpha=50, tune_alpha=tune_alpha)[1]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("anneal", "expected"), [(True, 1e-3 * 4 / 96), (False, 1e-3)])
def test_anneal_decays_sac_alpha_learning_rate(anneal, expected):
    agent = train_agent("sac", sample_rewards(0), anneal=anneal)[0]
    assert agent.learner.algorithm.alpha._optim.rate == pytest.approx(expected)
