import json
import runpy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import concatenate, create_empty_array

import modalbridge as mb
from modalbridge.data.actions import to_world_actions
from modalbridge.export.flat_controller import FlatController
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import ROOT, ScriptedAgent, make_vector_spec

SPACES = {
    "discrete": Discrete(3, start=-1, dtype=np.int32),
    "multi_discrete": MultiDiscrete([[2, 3], [4, 1]], np.int8, start=[[10, 0], [-2, 5]]),
    "single_multi_discrete": MultiDiscrete([5], start=[1]),
    "large_multi_discrete": MultiDiscrete([11] * 5, start=[-5] * 5),
    "multi_binary": MultiBinary((2, 3)),
    "large_multi_binary": MultiBinary(20),
    "scalar_box": Box(0.1, 0.7, (), np.float64),
    "half_box": Box(-0.3, 0.3, (2, 1, 2), np.float16),
    "bool_box": Box(0, 1, (2,), np.bool_),
    "integer_box": Box(5, 9, (), np.int16),
    "large_integer_box": Box(0, 255, (3,), np.uint8),
    "discrete_tuple": spaces.Tuple([Discrete(2, start=3), spaces.Dict(a=MultiBinary(2))]),
    "continuous_dict": spaces.Dict([("z", Box(0, 1, (2,))), ("a", Box(-3, -2, (1, 1)))]),
    "mixed": spaces.Dict(
        [
            ("tool", Discrete(3, start=1)),
            ("arm", spaces.Tuple([Box(-2, 2, (2,)), MultiBinary(1)])),
        ]
    ),
}


class RecordingEnv(gymnasium.Env):
    """Appends each action to `actions`, after checking that it is in the action space."""

    actions = []  # noqa: RUF012

    def __init__(self, space):
        self.action_space, self.observation_space = SPACES[space], Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        return np.zeros(1, np.float32), 0.0, False, False, {}


def make_recording_env(space):
    settings = {"id": f"{__name__}:RecordingEnv", "kwargs": {"space": space}, "workers": 0}
    env = mb.make_env("gymnasium", **settings)
    env.reset(seed=0)
    return env


def make_policy(spec, agent_action):
    pipeline = mb.RawSenses({"observation": Vector(VectorConfig(), make_vector_spec(1))})
    return mb.Policy(pipeline, ScriptedAgent(spec.actions, lambda _: agent_action), spec)


@pytest.fixture(scope="module")
def decode_action():
    return runpy.run_path(str(ROOT / "examples/onnx_player.py"))["decode_action"]


def read_logged_actions(path, spec):
    """Return the env actions that the pairs of the log at `path` hold."""
    modalities = {"observation": Vector(VectorConfig(), make_vector_spec(1))}
    pairs, _ = mb.read_logs(modalities, mb.DataConfig(path=path), spec)
    actions = to_world_actions(spec.actions, torch.as_tensor(pairs.previous_actions[1:]))
    return mb.ActionConverter(spec.action_space).to_env_actions(actions)


def assert_actions_close(space, actual, expected):
    flat = [[spaces.flatten(space, x) for x in actions] for actions in (actual, expected)]
    np.testing.assert_allclose(*flat, atol=1e-6)


def assert_actions_equal(space, actual, expected):
    assert space.contains(actual)
    np.testing.assert_array_equal(spaces.flatten(space, actual), spaces.flatten(space, expected))


@pytest.mark.parametrize("name", SPACES)
def test_make_env_has_the_env_action_space_and_passes_actions_unchanged(name):
    env, space = make_recording_env(name), SPACES[name]
    assert env.action_space == space
    space.seed(0)
    for action in [space.sample() for _ in range(10)]:
        env.step(action)
        assert_actions_equal(space, RecordingEnv.actions[-1], action)
    with pytest.raises(mb.InputError, match="not in the action space"):
        env.step({"unknown": 1})


@pytest.mark.parametrize("name", SPACES)
def test_policy_and_onnx_player_return_the_action_that_the_env_gets_in_training(
    name, decode_action
):
    world = make_recording_env(name).world
    spec = mb.WorldSpec.model_validate_json(world.spec.model_dump_json())
    assert spec == world.spec
    actions = mb.random_actions(spec.actions, 4, np.random.default_rng(0))
    if actions.is_floating_point():
        actions[0], actions[1] = -1, 1
    for action in actions[:, None]:
        policy, world_action = make_policy(spec, action), to_world_actions(spec.actions, action)
        world.step(np.array([0]), world_action.numpy())
        metadata = json.loads(json.dumps(FlatController(policy).build_metadata()))
        for actual in (
            policy.act({"observation": [0.0]}),
            *policy.create_batch(1).act({"observation": [[0.0]]}),
            decode_action(world_action.numpy()[0], metadata),
        ):
            assert_actions_equal(SPACES[name], actual, RecordingEnv.actions[-1])


@pytest.mark.parametrize("name", SPACES)
def test_safe_action_accepts_env_actions(name):
    spec, space = make_recording_env(name).world.spec, SPACES[name]
    policy = make_policy(spec, None)
    space.seed(0)
    expected = space.sample()
    fallback = policy.with_fallback(safe_action=expected).controller.fallback
    saved = mb.FallbackConfig.model_validate_json(fallback.model_dump_json())
    actual = policy.with_fallback(**saved.model_dump()).act({})
    assert space.contains(actual)
    assert_actions_close(space, [actual], [expected])


@pytest.mark.parametrize("name", [name for name, x in SPACES.items() if x.shape is not None])
def test_logged_env_actions_are_converted(name):
    spec, space = make_recording_env(name).world.spec, SPACES[name]
    space.seed(0)
    expected = [space.sample() for _ in range(5)]
    np.savez("log", observation=np.zeros((6, 1)), actions=expected)
    assert_actions_close(space, read_logged_actions("log.npz", spec), expected)


def test_logged_indices_are_accepted_and_invalid_elements_are_rejected():
    spec = make_recording_env("multi_discrete").world.spec
    np.savez("log", observation=np.zeros((2, 1)), actions=[23])
    assert read_logged_actions("log.npz", spec)[0].tolist() == [[11, 2], [1, 5]]
    np.savez("log", observation=np.zeros((2, 1)), actions=[[[11, 3], [1, 5]]])
    with pytest.raises(mb.InputError, match=r"'actions' has an invalid action.*\[0, 2\], got 3"):
        read_logged_actions("log.npz", spec)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["discrete_tuple", "mixed"])
def test_nested_minari_actions_are_converted(name, monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    spec, space = make_recording_env(name).world.spec, SPACES[name]
    space.seed(0)
    expected = [space.sample() for _ in range(5)]
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.zeros((6, 1), np.float32),
        actions=concatenate(space, expected, create_empty_array(space, 5)),
        rewards=[0.0] * 5,
        terminations=[False] * 4 + [True],
        truncations=[False] * 5,
    )
    minari.create_dataset_from_buffers(
        "toy-v0", [episode], observation_space=Box(0, 1, (1,)), action_space=space
    )
    assert_actions_close(space, read_logged_actions("toy-v0", spec), expected)


@pytest.mark.parametrize(
    ("name", "world_action", "expected"),
    [
        ("multi_discrete", 23, [[11, 2], [1, 5]]),
        ("single_multi_discrete", 2, [3]),
        ("half_box", [0, 0.25, 0, 0], [[[0, 0.25]], [[0, 0]]]),
    ],
)
def test_safe_action_and_make_env_accept_world_actions(name, world_action, expected):
    env = make_recording_env(name)
    env.step(world_action)
    assert RecordingEnv.actions[-1].tolist() == expected
    policy = make_policy(env.world.spec, None).with_fallback(safe_action=world_action)
    assert policy.act({}).tolist() == expected


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"tool": 1}, r"keys \['tool', 'arm'\]"),
        ({"tool": 4, "arm": [[0, 0], [1]]}, r"an integer in \[1, 3\], got 4"),
        ({"tool": 1.5, "arm": [[0, 0], [1]]}, "an integer .* got 1.5"),
        ({"tool": 1, "arm": [[0, 3], [1]]}, r"a number in \[-2.0, 2.0\], got 3"),
        ({"tool": 1, "arm": [[0], [1]]}, r"shape \[2\]"),
        ({"tool": 1, "arm": [[0, 0]]}, "tuple of length 2"),
        ({"tool": "saw"}, "finite numbers"),
    ],
)
def test_invalid_safe_action_is_rejected(action, message):
    policy = make_policy(make_recording_env("mixed").world.spec, None)
    with pytest.raises(mb.ModalbridgeError, match=f"safe_action.*{message}"):
        policy.with_fallback(safe_action=action)


@pytest.mark.parametrize("name", ["mixed", "large_multi_discrete", "large_integer_box"])
def test_uniform_world_actions_select_integers_uniformly(name):
    spec, space = make_recording_env(name).world.spec, SPACES[name]
    actions = mb.random_actions(spec.actions, 30_000, np.random.default_rng(0))
    converter = mb.ActionConverter(spec.action_space)
    env_actions = converter.to_env_actions(to_world_actions(spec.actions, actions))
    values = [x["tool"] for x in env_actions] if isinstance(space, spaces.Dict) else env_actions
    _, counts = np.unique(values, return_counts=True)
    assert len(counts) == {"mixed": 3, "large_multi_discrete": 11, "large_integer_box": 256}[name]
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.25)


def test_policy_without_env_actions_returns_the_index():
    spec = make_recording_env("multi_discrete").world.spec.model_copy(update={"env_actions": None})
    assert make_policy(spec, torch.tensor([23])).act({"observation": [0.0]}) == 23
