"""State coverage of pair collection and agent training."""

from dataclasses import replace

import numpy as np
import pytest

import modalbridge as mb
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from modalbridge_worlds.hyperhot.world import Hyperhot
from tests.support.toys import (
    CounterWorld,
    IdentityEncoder,
    ScriptedAgent,
    make_pairs,
    make_vector_avae,
)


def collect_states(env_count=1, **data):
    world = mb.make_world("hyperhot", env_count)
    state = {"state": Vector(VectorConfig(), world.spec.sensors["state"])}
    return mb.collect_pairs(world, state, mb.DataConfig(**data))


def test_retry_starts_near_end_of_previous_attempt():
    pairs = collect_states(pairs=3000, retries=2, rewind=5)
    attempts = np.split(pairs.state, np.flatnonzero(pairs.starts)[1:])
    assert len(attempts) > 30
    for index in range(1, len(attempts)):
        first, env_step = attempts[index][0], round(attempts[index][0, 3] * 450)
        if index % 3 == 0:
            assert env_step == 0
        else:
            assert 1 <= round(attempts[index - 1][-1, 3] * 450) - env_step <= 5
            earlier = np.concatenate(attempts[index - index % 3 : index])
            assert (earlier == first).all(axis=1).any()


def test_retries_reach_late_states_and_ignore_rewards(monkeypatch):
    def compute_last_enemy_fraction(pairs):
        return np.mean(pairs.state[:, 7:19:3].sum(axis=1) == 1)

    retried = collect_states(16, pairs=20_000, retries=10)
    assert compute_last_enemy_fraction(retried) > 3 * compute_last_enemy_fraction(
        collect_states(16, pairs=20_000)
    )
    step = Hyperhot.step

    def step_without_reward(self, rows, actions):
        return replace(step(self, rows, actions), reward=np.zeros(len(rows)), won=None)

    monkeypatch.setattr(Hyperhot, "step", step_without_reward)
    assert np.array_equal(collect_states(16, pairs=20_000, retries=10).state, retried.state)


@pytest.mark.parametrize(("full_stacks", "repeats"), [(False, True), (True, False)])
def test_full_stacks_excludes_padded_stacks_from_training(full_stacks, repeats):
    pairs = make_pairs(a=np.arange(400)[:, None], b=np.arange(400)[:, None])
    pairs.starts[:] = np.arange(400) % 5 == 0
    encoder = make_vector_avae(size=1, modality={"stack": 3}, steps=3, full_stacks=full_stacks)
    stacks, losses = [], encoder.losses

    def record_losses(batch):
        stacks.extend(batch.readings["a"].flatten(1).tolist() if encoder.training else [])
        return losses(batch)

    encoder.losses = record_losses
    mb.train_encoder(encoder, pairs)
    assert any(len(set(stack)) < 3 for stack in stacks) == repeats
    assert {stack[-1] % 5 for stack in stacks} >= {2, 3, 4}


def test_episode_step_limit_keeps_bootstrap():
    world = CounterWorld()
    agent = ScriptedAgent(world.spec.actions, steps=6)
    agent.config = agent.config.model_copy(update={"episode_frames": 3})
    mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"])
    transitions = agent.replay.get_transitions(np.arange(6), 1, 0.5)
    assert transitions.next_latent[:, 1].tolist() == [1, 2, 3, 101, 102, 103]
    assert transitions.bootstrap.tolist() == [0.5] * 6
