"""A frozen backbone keeps its parameters and batch-norm statistics in every training stage."""

import numpy as np
import pytest
import torch
from torch import nn

import modalbridge as mb
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import CounterConfig, CounterWorld, hash_weights, make_vector_spec

SUPERVISED = {"steps": 4, "batch_size": 8, "weight_decay": 0.5, "precision": "float32"}
AGENT = {"hidden": [4], "steps": 32, "worlds": 4, "batch_size": 8, "precision": "float32"}


class Backbone(nn.Sequential):
    """Has the same frozen weights in every instance, as if loaded from a file."""

    def __init__(self):
        with mb.use_torch_seed(7):
            norms = nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False)
            super().__init__(nn.Linear(4, 4), *norms, nn.Dropout())
        self.requires_grad_(False)


class BackboneVector(Vector):
    def trunk(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(1, 4), Backbone(), nn.Linear(4, 4)), 4

    def decoder(self, size):
        return nn.Sequential(nn.Linear(size, 4), Backbone(), super().decoder(4))


def build_plugin(kind, name, *arguments, **settings):
    plugin = mb.Registry.installed().get(kind, name)
    return plugin.load()(plugin.config(**settings), *arguments)


def collect_pairs():
    config = VectorConfig(sensor="count", stack=1, decoder_hidden=[])
    modalities = {name: BackboneVector(config, make_vector_spec(1)) for name in "ab"}
    return modalities, mb.collect_pairs(CounterWorld(count=2), modalities, mb.DataConfig(pairs=100))


def assert_backbones_unchanged(network):
    backbones = [module for module in network.modules() if isinstance(module, Backbone)]
    assert {hash_weights(backbone) for backbone in backbones} == {hash_weights(Backbone())}


@pytest.mark.parametrize("name", ["avae", "gmc"])
def test_encoder_decoders_and_refit_train_around_a_frozen_backbone(name):
    modalities, pairs = collect_pairs()
    encoder = build_plugin("encoder", name, modalities, latent_dim=2, **SUPERVISED)
    parameter_count = sum(parameter.requires_grad for parameter in encoder.parameters())
    for _ in range(2):  # The second call receives an encoder that the first one froze.
        initial = [parameter.clone() for parameter in encoder.parameters()]
        perception = mb.train_encoder(encoder, pairs)
        changed = [not x.equal(y) for x, y in zip(initial, encoder.parameters(), strict=True)]
        assert sum(changed) == parameter_count
        assert_backbones_unchanged(perception)
    for anchor in "ab":
        refitted = mb.refit(perception, pairs, [anchor], 3, 0.1)
        assert hash_weights(refitted) != hash_weights(perception)
        assert_backbones_unchanged(perception := refitted)


@pytest.mark.parametrize("name", ["dqn", "ddpg", "td3", "sac", "ppo"])
def test_actor_critics_and_targets_train_around_a_frozen_backbone(name):
    pipeline = mb.RawSenses(collect_pairs()[0])
    world = CounterWorld(CounterConfig(continuous=name != "dqn"), 4)
    schedule = {"horizon": 4} if name == "ppo" else {"warm_up": 8, "update_every": 8}
    agent = build_plugin("agent", name, pipeline.inputs, world.spec.actions, **AGENT | schedule)
    initial = hash_weights(agent.actor.trunk)
    mb.train_agent(agent, world, pipeline, ["a", "b"])
    assert hash_weights(agent.actor.trunk) != initial
    assert_backbones_unchanged(agent.learner.algorithm)


@pytest.mark.parametrize("stage", ["pretraining", "joint", "joint, all frozen"])
def test_memory_trains_around_a_frozen_backbone(stage):
    (modalities, pairs), world = collect_pairs(), CounterWorld(count=4)
    pipeline, actions = mb.RawSenses(modalities), world.spec.actions
    settings = SUPERVISED | {"size": 4, "length": 4, "horizon": 2, "latent_dim": 4}
    memory = build_plugin("memory", "pbl", pipeline.inputs, actions, **settings)
    if all_frozen := stage.endswith("frozen"):
        memory.requires_grad_(False)
    initial = hash_weights(memory)
    if stage == "pretraining":
        mb.train_memory(memory, pipeline, pairs, ["a", "b"])
    else:
        agent = build_plugin("agent", "ppo", mb.Inputs(memory.size), actions, **AGENT, horizon=4)
        mb.train_agent(agent, world, pipeline, ["a", "b"], memory=memory, jointly=True)
    assert (hash_weights(memory) == initial) == all_frozen
    assert_backbones_unchanged(memory)


@pytest.mark.parametrize("name", ["dqn", "ddpg"])
def test_target_networks_track_trainable_batch_norm_statistics(name):
    config = VectorConfig(sensor="count", stack=1, hidden=[4], norm="batch")
    pipeline = mb.RawSenses({"a": Vector(config, make_vector_spec(1))})
    world = CounterWorld(CounterConfig(continuous=name != "dqn"), 4)
    schedule = {"warm_up": 8, "update_every": 4}
    schedule |= {"target_every": 1} if name == "dqn" else {"tau": 0.5}
    agent = build_plugin("agent", name, pipeline.inputs, world.spec.actions, **AGENT | schedule)
    mb.train_agent(agent, world, pipeline, ["a"])
    buffers = agent.learner.algorithm.named_buffers()
    means = [x for key, x in buffers if "_old." in key and key.endswith("running_mean")]
    assert means
    assert all(mean.any() for mean in means)


def test_trainable_batch_norm_beside_a_frozen_one_updates_its_statistics():
    network = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1).requires_grad_(False)).eval()
    mb.set_training_mode(network)(torch.tensor([[1.0], [3.0]]))
    np.testing.assert_allclose([layer.running_mean.item() for layer in network], [0.2, 0])
