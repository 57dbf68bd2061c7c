"""The data that `Rollout` passes to pair collection, the replay buffer and evaluation."""

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.utils.seeds import MAX_SEED, SeedPurpose, get_episode_seeds
from tests.support.toys import (
    CounterConfig,
    CounterWorld,
    IdentityEncoder,
    ScriptedAgent,
    hash_weights,
    make_small_dqn,
    make_vector_avae,
    make_vector_spec,
)


def train_policy(world, agent=None):
    agent = agent or ScriptedAgent(world.spec.actions, steps=10 * world.count)
    return mb.train_agent(agent, world, mb.Perception(IdentityEncoder()), ["count"])


def collect_transitions(world, n_step=1):
    replay = train_policy(world).agent.replay
    return replay.get_transitions(np.arange(len(replay)), n_step, 0.99)


def collect_counter_pairs(world, **settings):
    modalities = dict(IdentityEncoder().modalities.items())
    return mb.collect_pairs(world, modalities, mb.DataConfig(**{"pairs": 100, **settings}))


def test_stacks_and_transitions_do_not_span_resets():
    transitions = collect_transitions(CounterWorld(count=2))
    before, after = transitions.latent.tolist(), transitions.next_latent.tolist()
    assert before[0:6:2] == [[0, 0], [0, 1], [1, 2]]  # Not [2, 2], though the array is reused.
    assert (before[12], after[12]) == ([5, 6], [6, 7])
    assert (before[14], after[14]) == ([100, 100], [100, 101])
    assert before[15] == [1006, 1007]  # The other environment's stack is unchanged.


def test_action_repeat_stacks_consecutive_frames_and_stops_at_episode_end():
    transitions = collect_transitions(CounterWorld(CounterConfig(action_repeat=3)))
    assert transitions.latent[:4].tolist() == [[0, 0], [2, 3], [5, 6], [100, 100]]
    assert transitions.next_latent[2].tolist() == [6, 7]
    assert transitions.reward[:4].tolist() == [-3, -3, -1, -3]


@pytest.mark.parametrize(
    ("ending", "target"), [("truncated", 8.9), ("terminated", -1), ("both", -1)]
)
def test_only_termination_drops_bootstrap(ending, target):
    transitions = collect_transitions(CounterWorld(CounterConfig(ending=ending)))
    assert (transitions.reward[6] + transitions.bootstrap[6] * 10).item() == pytest.approx(target)


def test_n_step_return_stops_at_episode_end_and_newest_slot():
    transitions = collect_transitions(CounterWorld(CounterConfig(ending="truncated")), n_step=3)
    for index, steps, last in [(0, 3, [2, 3]), (5, 2, [6, 7]), (9, 1, [102, 103])]:
        assert transitions.reward[index].item() == pytest.approx(
            -sum(0.99**k for k in range(steps))
        )
        assert transitions.bootstrap[index].item() == pytest.approx(0.99**steps)
        assert transitions.next_latent[index].tolist() == last


def test_n_step_return_does_not_wrap_around_full_buffer():
    replay, not_done = mb.Replay(4, 1, 1, mb.DiscreteActions(count=1)), np.array([False])
    for t in range(6):
        latent = torch.tensor([[float(t)]])
        replay.add(latent, torch.zeros(1), np.ones(1), not_done, not_done, latent + 1)
    transitions = replay.get_transitions(np.arange(4), 3, 1.0)
    assert transitions.latent.flatten().tolist() == [4, 5, 2, 3]
    assert transitions.next_latent.flatten().tolist() == [6, 6, 5, 6]
    assert transitions.reward.tolist() == [2, 1, 3, 3]


def test_pairs_store_each_frame_once_in_order():
    world = CounterWorld(count=2)
    pairs = collect_counter_pairs(world, pairs=101)
    counts = pairs.features["count"][:, 0].tolist()
    assert counts[:10] == [0, 1, 2, 3, 4, 5, 6, 7, 100, 101]
    assert counts[50:] == list(range(1000, 1051))
    assert np.flatnonzero(pairs.starts).tolist() == [0, 8, 16, 24, 32, 40, 48, 50]
    assert pairs.previous_actions[1:8].tolist() == world.received[0:14:2]
    stacks = pairs.batch(np.array([[0, 7, 8, 9, 50]]), {"count": 3}).readings["count"]
    expected = [[0, 0, 0], [5, 6, 7], [100, 100, 100], [100, 100, 101], [1000] * 3]
    assert stacks[0, :, :, 0].tolist() == expected


def test_pair_stacks_do_not_span_missing_frames():
    pairs = collect_counter_pairs(CounterWorld())
    pairs.present["count"][3] = False
    stack = pairs.batch(np.array([[5]]), {"count": 4}).readings["count"]
    assert stack.flatten().tolist() == [4, 4, 4, 5]


def test_pairs_are_held_out_by_episode():
    pairs = collect_counter_pairs(CounterWorld(), pairs=400)
    assert (pairs.training, pairs.held_out) == (range(384), range(384, 400))


@pytest.mark.parametrize("hold", [0, 0.7])
def test_action_repeat_rate_matches_data_hold(hold):
    world = CounterWorld(count=20)
    collect_counter_pairs(world, pairs=4000, hold=hold)
    actions = np.reshape(world.received, (-1, 20))[:, 1:]
    assert (actions[1:] == actions[:-1]).mean() == pytest.approx(hold + (1 - hold) / 3, abs=0.03)


def test_nan_reward_error_names_the_world():
    world = CounterWorld()
    world.step = lambda rows, _: mb.Outcome(np.array([np.nan]), rows > 0, rows > 0)
    with pytest.raises(mb.PluginError, match=r"CounterWorld.step\(\) returned a non-finite reward"):
        train_policy(world)


def test_actor_trains_in_train_mode_and_acts_in_eval_mode():
    world, modes = CounterWorld(), set()
    agent = ScriptedAgent(world.spec.actions)
    agent.actor.eval()
    agent.actor.forward = lambda z: modes.add(agent.actor.training) or torch.zeros(1).long()
    train_policy(world, agent)
    assert (modes, agent.actor.training) == ({True}, False)


def test_parallel_envs_receive_different_actions():
    world = CounterWorld(count=3)
    collect_counter_pairs(world)
    assert world.received[1::3] != world.received[2::3]


def test_discrete_actions_with_negative_start_reach_the_world():
    config = CounterConfig(start=-1)
    collecting, exploring, testing = (
        CounterWorld(config),
        CounterWorld(config, 4),
        CounterWorld(config),
    )
    collect_counter_pairs(collecting)
    train_policy(exploring, make_small_dqn(2, exploring.spec.actions))
    assert set(collecting.received) == set(exploring.received) == {-1, 0, 1}

    first_index = train_policy(CounterWorld(config))
    assert first_index.agent.replay.get_transitions(np.arange(5), 1, 1.0).action.tolist() == [0] * 5
    mb.evaluate(first_index, testing, ["count"], [0])
    assert set(testing.received) == {first_index.act({"count": [0.0]})} == {-1}


@pytest.mark.parametrize(("output", "action"), [(-1, [0, -1]), (0, [2.5, 1]), (1, [5, 3])])
def test_continuous_actions_are_scaled_once(output, action):
    world = CounterWorld(CounterConfig(continuous=True))
    agent = ScriptedAgent(world.spec.actions, lambda z: torch.full((len(z), 2), float(output)))
    policy = train_policy(world, agent)
    mb.evaluate(policy, world, ["count"], [0])
    assert all(received == action for received in world.received)
    assert policy.act({"count": [0.0]}).tolist() == action


class VariableLengthWorld(CounterWorld):
    """Even seeds last 1 env step with return 0. Odd seeds last 100 with return 1."""

    def reset(self, rows, seeds):
        self.value[rows] = np.where(seeds % 2, 1000, 99)

    def step(self, rows, actions):
        self.value[rows] += 1
        value = self.value[rows]
        return mb.Outcome(1.0 * (value == 1100), value % 100 == 0, value < 0)


@pytest.mark.parametrize("env_count", [1, 4, 16])
def test_evaluation_runs_exactly_the_requested_seeds(env_count):
    episodes = mb.evaluate(
        train_policy(CounterWorld()), VariableLengthWorld(count=env_count), ["count"], range(10)
    )
    assert [episode.seed for episode in episodes] == list(range(10))
    assert [episode.total_reward for episode in episodes] == [0, 1] * 5


def test_discount_applies_per_env_step_regardless_of_action_repeat():
    config = CounterConfig(action_repeat=4)
    [episode] = mb.evaluate(
        train_policy(CounterWorld(config)), VariableLengthWorld(config), ["count"], [1]
    )
    assert (episode.frames, episode.won) == (100, None)
    assert episode.discounted_reward == pytest.approx(0.99**99)


def test_evaluation_is_greedy_regardless_of_epsilon():
    world = CounterWorld(count=4)
    policy = train_policy(world, make_small_dqn(2, world.spec.actions, epsilon_end=1))
    testing = CounterWorld()
    mb.evaluate(policy, testing, ["count"], [0])
    stacks = torch.tensor([[max(t - 1, 0), t] for t in range(7)]).float()
    assert testing.received == policy.agent.actor.compute_q_values(stacks).argmax(dim=1).tolist()


def test_latent_residual_noise_is_added_only_in_training():
    world, perception = CounterWorld(), mb.Perception(make_vector_avae(["count", "other"], 1))
    perception.whitening.matrix.zero_()
    perception.examples[0], perception.examples[1] = 1, 9
    agent = ScriptedAgent(world.spec.actions, lambda z: z[:, 0].long(), latent_dim=4)
    world.spec.sensors["other"] = make_vector_spec(1)
    policy = mb.train_agent(agent, world, perception, ["count"])
    assert set(world.received) == {9 - 1}
    assert policy.act({"count": [0.0]}) == 0


def test_encoder_stays_frozen_during_agent_training():
    world, encoder = (
        CounterWorld(count=4),
        make_vector_avae(["count"], 1, modality={"norm": "batch"}),
    )
    agent, before = make_small_dqn(4, world.spec.actions), hash_weights(encoder)
    untrained = hash_weights(agent.actor)
    mb.train_agent(agent, world, mb.Perception(encoder).train(), ["count"])
    assert hash_weights(encoder) == before
    assert hash_weights(agent.actor) != untrained


def test_episode_seeds_are_disjoint_across_stages_and_seeds():
    spans = [
        get_episode_seeds(seed, purpose) for seed in (0, 1, MAX_SEED) for purpose in SeedPurpose
    ]
    assert all(a[-1] < b[0] for a, b in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    assert spans[-1][-1] <= np.iinfo(np.int64).max


def test_sensor_spec_violation_error_names_the_world():
    world = CounterWorld()
    world.spec.sensors["count"] = make_vector_spec(2)
    with pytest.raises(mb.PluginError, match=r"CounterWorld declares 'count' as float32 \[2\]"):
        collect_counter_pairs(world)


def test_pairs_exceeding_free_disk_space_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 399}))
    modalities = dict(IdentityEncoder().modalities.items())
    with pytest.raises(mb.SettingError, match=r"data\.pairs"):
        mb.collect_pairs(CounterWorld(), modalities, mb.DataConfig(pairs=100), folder=tmp_path)


def test_episode_frames_truncates_collected_episodes():
    pairs = collect_counter_pairs(CounterWorld(), episode_frames=2)
    assert pairs.features["count"][:6, 0].tolist() == [0, 1, 2, 100, 101, 102]
    assert pairs.starts[:6].tolist() == [True, False, False] * 2


def test_evaluation_runs_networks_only_at_agent_steps():
    calls = []
    agent = ScriptedAgent(CounterConfig().spec().actions)
    agent.actor.register_forward_hook(lambda *_: calls.append(1))

    class VariableLengthWorld(CounterWorld):
        """Episodes last 7 env steps in environment 0, and 40 in environment 1."""

        def step(self, rows, actions):
            outcome = super().step(rows, actions)
            return mb.Outcome(outcome.reward, outcome.terminated, self.value[rows] == 1040)

    world = VariableLengthWorld(count=2)
    policy = mb.Policy(mb.Perception(IdentityEncoder()), agent, world.spec, action_repeat=2)
    episodes = mb.evaluate(policy, world, ["count"], range(6))
    assert [episode.frames for episode in episodes] == [7, 40, 7, 7, 7, 7]
    # One call at each of the five resets, and one every second env step.
    assert len(calls) == 5 + 20
