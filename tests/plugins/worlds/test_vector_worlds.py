from contextlib import closing
from functools import partial

import envpool
import gymnasium
import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.rollout.actors import RandomActor
from modalbridge.rollout.loop import Rollout
from modalbridge.testing import check
from modalbridge.wrappers.retries import RetryWrapper
from modalbridge_agents.dqn import DQNConfig
from modalbridge_agents.dqn.agent import DQN
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from modalbridge_worlds.vector import VectorEnvConfig, wrap_vector_env
from modalbridge_worlds.vector.world import VectorWorld
from tests.support.vector_envs import VectorCounter, get_endings, get_length

ENVS = "tests.support.vector_envs"
MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]
VARIANTS = [
    *(
        (name, {"mode": m})
        for name in ("make_sync", "make_wrapped", "VectorCounter")
        for m in MODES
    ),
    ("VectorCounter", {"mode": "SAME_STEP", "output": "torch"}),
    ("VectorCounter", {"mode": "NEXT_STEP", "output": "global"}),
]
for_each_variant = pytest.mark.parametrize(("name", "kwargs"), VARIANTS, ids=str)


def open_world(name, kwargs, count=5, **settings):
    env_id = f"{ENVS}:{name}"
    return closing(mb.make_world("vector_env", count, id=env_id, kwargs=kwargs, **settings))


class RecordingActor(RandomActor):
    """Takes random actions, and keeps the observations of each episode in order of its start."""

    def __init__(self, world, seed=0):
        super().__init__(world.spec.actions, np.random.default_rng(seed))
        self.episodes, self._current = [], {}

    def observe(self, env_indices, observations, first):
        for position, index in enumerate(env_indices.tolist()):
            if first:
                self._current[index] = []
                self.episodes.append(self._current[index])
            values = [x[position].flatten() for x in observations.values()]
            self._current[index].append(torch.cat(values).tolist())


def record_episodes(world, seeds, action_seed=0, **options):
    actor = RecordingActor(world, action_seed)
    steps = list(Rollout(world, actor, list(world.spec.sensors), seeds, **options))
    episodes = [episode for step in steps for episode in step.episodes]
    return actor.episodes, sorted(episodes, key=lambda episode: episode.seed)


def train_and_read_replay(world, **settings):
    """Return the stored transitions as (observation, reward, next observation), and the replay."""

    class SpyAgent(DQN):
        def begin(self, replay):
            replays.append(replay)

        def learn(self, replay, progress, rng):
            return {}

        def explore(self, latents, progress, rng):
            return torch.from_numpy(rng.integers(2, size=len(latents)))

    replays, [(sensor, spec)] = [], world.spec.sensors.items()
    pipeline = mb.RawSenses({sensor: Vector(VectorConfig(stack=1, hidden=[2]), spec)})
    config = DQNConfig(steps=150, warm_up=0, hidden=[2], normalize_rewards=False, **settings)
    mb.train_agent(SpyAgent(config, pipeline.inputs, world.spec.actions), world, pipeline, [sensor])
    [replay] = replays
    indices = np.arange(replay.added - len(replay), replay.added)
    before, after = (replay.storage.read_inputs(indices, x)[1][sensor][:, 0] for x in (False, True))
    return before.numpy().T, after.numpy().T, replay, indices


@pytest.mark.parametrize(("repeat", "limit"), [(1, None), (3, 5)])
@for_each_variant
def test_replay_holds_only_true_transitions(name, kwargs, repeat, limit):
    with open_world(name, kwargs, concatenate=True, action_repeat=repeat) as world:
        before, after, replay, indices = train_and_read_replay(world, episode_frames=limit)
    (code, step), (next_code, next_step) = before, after
    assert np.array_equal(code, next_code)
    last_step = np.minimum(step + repeat, get_length(code))
    assert (next_step <= last_step).all()
    assert replay.ended[indices][next_step < last_step].all()
    assert (next_step > step).all()
    assert np.array_equal(
        replay.rewards[indices], (1 + replay.actions[indices]) * (next_step - step)
    )
    terminated, truncated = get_endings(code, next_step)
    assert np.array_equal(replay.terminated[indices], terminated)
    assert terminated.any()
    assert truncated.any()
    assert replay.ended[indices][truncated].all()
    # An n-step return reads on in the same env until `ended`.
    continues = ~replay.ended[indices][:-5]
    assert np.array_equal(after[:, :-5][:, continues], before[:, 5:][:, continues])


@for_each_variant
def test_evaluation_plays_whole_episodes_that_are_repeatable_and_held_out(name, kwargs):
    seeds = mb.evaluation_seeds(0, 13)
    with open_world(name, kwargs, concatenate=True, win="is_success") as world:
        observations, episodes = record_episodes(world, seeds)
        training_codes = train_and_read_replay(world)[0][0]
        # Fault evaluation repeats the seeds within one rollout.
        repeated, _ = record_episodes(world, [*seeds] * 2, action_seed=1, reset_period=2)
    assert repeated == observations * 2
    codes = [episode[0][0] for episode in observations]
    assert len(set(codes)) == 13
    assert not set(codes) & set(training_codes)
    for code, observed, episode in zip(codes, observations, episodes, strict=True):
        assert observed == [[code, step] for step in range(get_length(int(code)) + 1)]
        assert (episode.frames, episode.won) == (get_length(code), code % 2 == 0)


def test_sync_env_plays_the_same_episodes_at_any_count():
    with (
        open_world("make_sync", {"mode": "NEXT_STEP"}, 1) as single,
        open_world("make_sync", {"mode": "DISABLED"}, 4) as batched,
    ):
        assert record_episodes(single, range(9))[0] == record_episodes(batched, range(9))[0]


@pytest.mark.parametrize("mode", ["NEXT_STEP", "DISABLED"])
@pytest.mark.parametrize("name", ["make_sync", "VectorCounter"])
def test_rendered_frames_include_the_final_one(name, mode):
    settings = {"kwargs": {"mode": mode}, "render": "camera"}
    with open_world(name, concatenate=True, **settings) as world:
        observations, _ = record_episodes(world, range(8))
    assert all(set(frame) == {step} for episode in observations for _, step, *frame in episode)
    check(VectorWorld, VectorEnvConfig(id=f"{ENVS}:{name}", **settings))


def test_global_generator_of_caller_is_preserved():
    np.random.seed(3)
    with open_world("VectorCounter", {"mode": "NEXT_STEP", "output": "global"}) as world:
        record_episodes(world, range(6))
    assert np.random.random() == np.random.RandomState(3).random()


@pytest.mark.parametrize(
    ("name", "kwargs", "settings", "message"),
    [
        ("VectorCounter", {}, {}, "no 'autoreset_mode'"),
        ("VectorCounter", {"mode": "DISABLED"}, {"autoreset_mode": "next_step"}, "declares"),
        ("VectorCounter", {"mode": "SAME_STEP", "final_key": "last"}, {}, "info\\['final_obs'\\]"),
        ("make_sync", {"mode": "SAME_STEP"}, {"render": "camera"}, "final frame"),
        ("make_sync", {"num_envs": 3}, {}, "remove \\['num_envs'\\]"),
        ("get_length", {}, {}, "Expected a gymnasium.vector.VectorEnv"),
    ],
)
def test_unusable_env_is_rejected(name, kwargs, settings, message):
    with pytest.raises(mb.ModalbridgeError, match=message):
        open_world(name, kwargs, **settings)


def test_calls_that_need_independent_envs_are_rejected():
    rows = np.arange(5)
    with closing(mb.make_world("vector_env", 5)) as world:
        world.reset(rows, rows)
        with pytest.raises(mb.PluginError, match="while others run"):
            world.reset(rows[:1], rows[:1])
        world.step(rows[2:], np.zeros(3, int))
        with pytest.raises(mb.PluginError, match="without a running episode"):
            world.step(rows[1:], np.zeros(4, int))
        with pytest.raises(mb.SettingError, match="retries = 0"):
            RetryWrapper(world, 1, 1, np.random.default_rng(0))


@pytest.mark.parametrize(
    "make_env",
    [
        partial(VectorCounter, 3, "SAME_STEP", "torch"),
        partial(gymnasium.make_vec, "Pendulum-v1", 3),
        partial(envpool.make_gymnasium, "Pendulum-v1", num_envs=3),
        lambda: gymnasium.vector.VectorWrapper(envpool.make_gymnasium("Pendulum-v1", num_envs=3)),
    ],
)
def test_instance_is_seeded_by_each_rollout(make_env):
    with closing(wrap_vector_env(make_env(), max_frames=3)) as world:
        first, other, again = (record_episodes(world, range(x, x + 4))[0] for x in (0, 50, 0))
    assert world.count == 3
    assert first == again
    assert len({tuple(episode[0]) for episode in first + other}) == 8


def test_pool_seeds_each_episode_and_keeps_its_final_observation():
    with (
        closing(mb.make_world("envpool", 3, id="CartPole-v1")) as batched,
        closing(mb.make_world("envpool", 5, id="CartPole-v1")) as other,
    ):
        observations, _ = record_episodes(batched, range(7))
        assert [x[0] for x in observations] == [x[0] for x in record_episodes(other, range(7))[0]]
        (position, *_), after, replay, indices = train_and_read_replay(other)
    fell = (abs(after[0]) > 2.4) | (abs(after[2]) > np.radians(12))
    assert fell.any()
    assert np.array_equal(replay.terminated[indices], fell)
    assert abs(after[0] - position).max() < 0.1


def test_pool_skip_sums_rewards_and_stops_at_the_end_of_an_episode():
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=8, seed=list(range(8)))
    pool.reset()
    steps = [pool.step(np.ones(8, int)) for _ in range(15)]
    lengths = np.argmax([step[2] for step in steps], axis=0) + 1
    assert len(set(lengths % 4)) > 1
    with closing(mb.make_world("envpool", 8, id="CartPole-v1", skip=4)) as world:
        world.reset(rows := np.arange(8), rows)
        returns = np.zeros(8)
        while len(rows):
            outcome = world.step(rows, np.ones(len(rows), int))
            returns[rows] += outcome.reward
            rows = rows[~outcome.terminated]
        final = world.read("observation", np.arange(8))
    assert returns.tolist() == lengths.tolist()
    assert final.tolist() == [steps[n - 1][0][i].tolist() for i, n in enumerate(lengths)]


def test_simple_graphics_keeps_the_physics():
    make_world = partial(mb.make_world, "envpool", id="FingerSpin-v1", max_frames=30)
    with closing(make_world()) as stock, closing(make_world(simple_graphics=True)) as simple:
        assert record_episodes(stock, [1]) == record_episodes(simple, [1])
    assert stock.spec.sensors["position"].low is None


def test_multitask_distillation_runs_while_envs_wait_for_their_autoreset(tmp_path):
    vector, finetune = {"type": "vector", "hidden": [4]}, {"steps": 96, "worlds": 6, "horizon": 8}
    values = {
        "world": {"type": "vector_env", "id": f"{ENVS}:VectorCounter", "envs": 3},
        "tasks": {mode: {"kwargs": {"mode": mode}} for mode in ("NEXT_STEP", "SAME_STEP")},
        "modalities": {"code": vector, "step": vector},
        "data": {"pairs": 100},
        "encoder": {"type": "avae", "latent_dim": 2, "steps": 2, "batch_size": 8},
        "protocol": {
            **{"type": "distill", "train": ["code"], "test": [["step"]], "start": "scratch"},
            **{"frames": 100, "rounds": 1, "episodes": 5, "validation_episodes": 0},
            "teacher": {"function": lambda _: 1, "sensors": ["code"]},
            "student": {"hidden": [4], "steps": 20, "learning_rate": 0.1},
            "finetune": finetune | {"critic_warm_up": 0},
            "controls": False,
        },
    }
    result = mb.run(mb.Recipe.from_dict(values), tmp_path / "run", progress=False, report=False)
    # Action 1 earns 2 at every step.
    assert {row["reward_per_step"] for row in result.rows} == {2}
