"""Built-in agents replay their updates, and a replay never ignores a change that a user makes."""

import numpy as np
import pytest
import torch
from torch import nn

import modalbridge as mb
from modalbridge_agents.ddpg import DDPGConfig
from modalbridge_agents.ddpg.agent import DDPG
from tests.support.toys import CounterConfig, CounterWorld, IdentityEncoder, hash_weights

SETTINGS = {"hidden": [8], "steps": 96, "worlds": 4, "batch_size": 8, "precision": "float32"}
OFF_POLICY = SETTINGS | {"warm_up": 16, "update_every": 4}


@pytest.fixture
def replays(monkeypatch):
    """A list that receives the result of each replayed agent update."""
    from modalbridge.nn._tape_recorder import Recorder  # noqa: PLC0415

    results, build = [], Recorder.build_replay_function

    def build_counted(recorder, result):
        replay = build(recorder, result)
        if replay and isinstance(result, tuple):
            return lambda inputs: results.append(replay(inputs)) or results[-1]
        return replay

    monkeypatch.setattr(Recorder, "build_replay_function", build_counted)
    monkeypatch.setattr("modalbridge.nn.tape.BREAK_EVEN_CALLS", 2)
    return results


def build_agent(name):
    plugin = mb.Registry.installed().get("agent", name)
    settings = SETTINGS | {"horizon": 2, "epochs": 2} if name == "ppo" else OFF_POLICY
    actions = CounterConfig(continuous=name != "dqn").spec().actions
    return plugin.load()(plugin.config(**settings), mb.Inputs(2), actions)


def train_with_change(build, change=None):
    """Return the actor's hash and all metrics. A callback calls `change(agent)` once, midway."""
    torch.manual_seed(0)
    agent, metrics = build(), []

    def on_metrics(event):
        metrics.append(dict(event.metrics))
        if change and len(metrics) == 14:
            change(agent)

    world = CounterWorld(CounterConfig(continuous=agent.actions.kind == "continuous"), 4)
    mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"], callback=on_metrics)
    return hash_weights(agent.actor), metrics


@pytest.mark.parametrize(
    ("name", "replay_count"), [("dqn", 17), ("ddpg", 17), ("td3", 16), ("sac", 17), ("ppo", 21)]
)
def test_built_in_updates_are_replayed_with_eager_weights_and_metrics(
    name, replay_count, replays, monkeypatch
):
    taped = train_with_change(lambda: build_agent(name))
    assert len(replays) == replay_count
    monkeypatch.setenv("MODALBRIDGE_TAPE", "0")
    assert train_with_change(lambda: build_agent(name)) == taped
    assert len(replays) == replay_count


def set_hyperparameter(name, value):
    return lambda agent: setattr(agent.learner.algorithm, name, value)


def add_forward_hook(agent):
    agent.learner.algorithm.critic.register_forward_hook(lambda module, inputs, output: -output)


def add_gradient_hook(agent):
    agent.actor.network[0].weight.register_hook(torch.neg)


class NumPyNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.sample = np.random.default_rng(0).normal

    def forward(self, features):
        return features * self.sample()


CHANGES = {
    "tau": ("ddpg", set_hyperparameter("tau", 0.9)),
    "target noise": ("td3", set_hyperparameter("policy_noise", 3.0)),
    "actor period": ("td3", set_hyperparameter("update_actor_freq", 3)),
    "Huber threshold": ("dqn", set_hyperparameter("huber_loss_delta", 0.01)),
    "target period": ("dqn", set_hyperparameter("target_update_freq", 2)),
    "entropy coefficient": ("ppo", set_hyperparameter("ent_coef", 5.0)),
    "requires_grad": ("sac", lambda agent: agent.actor.network[0].requires_grad_(False)),
    "forward hook": ("ddpg", add_forward_hook),
    "gradient hook": ("ddpg", add_gradient_hook),
    "new layer": (
        "ddpg",
        lambda agent: agent.learner.algorithm.critic.network.append(NumPyNoise()),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_from_a_callback_takes_effect_as_in_eager_training(change, replays, monkeypatch):
    name, apply_change = CHANGES[change]
    taped = train_with_change(lambda: build_agent(name), apply_change)
    assert replays
    monkeypatch.setenv("MODALBRIDGE_TAPE", "0")
    assert taped == train_with_change(lambda: build_agent(name), apply_change)
    assert taped[0] != train_with_change(lambda: build_agent(name))[0]


class ScheduledDDPG(DDPG):
    def learn(self, replay, progress, rng):
        self.learner.algorithm.tau = 0.9 if progress > 0.5 else 0.03
        return super().learn(replay, progress, rng)


class CustomConfig(DDPGConfig):
    pass


def build_ddpg(agent_type=DDPG, config_type=DDPGConfig, **attributes):
    actions = CounterConfig(continuous=True).spec().actions
    agent = agent_type(config_type(**OFF_POLICY), mb.Inputs(2), actions)
    vars(agent).update(attributes)
    return agent


@pytest.mark.parametrize(
    "options",
    [
        {"agent_type": ScheduledDDPG},
        {"config_type": CustomConfig},
        {"preprocess_transitions": lambda transitions: transitions},
    ],
    ids=["subclass", "config subclass", "instance function"],
)
def test_customized_agent_is_not_taped(options, replays):
    weights, _ = train_with_change(lambda: build_ddpg(**options))
    assert not replays
    assert (weights != train_with_change(build_ddpg)[0]) == ("agent_type" in options)


@pytest.mark.parametrize(
    ("name", "method"),
    [("dqn", "compute_q_values"), ("ddpg", "forward"), ("ppo", "compute_params")],
)
def test_update_calls_an_actor_subclass_override(name, method):
    agent, grad_modes = build_agent(name), set()
    base = type(agent.actor)

    def record_grad_mode(actor, latents):
        grad_modes.add(torch.is_grad_enabled())
        return getattr(base, method)(actor, latents)

    agent.actor.__class__ = type("CustomActor", (base,), {method: record_grad_mode})
    train_with_change(lambda: agent)
    assert grad_modes == {False, True}
