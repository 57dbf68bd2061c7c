"""Saved policies, Stable-Baselines3 models and ONNX graphs give the labels of their own runtime."""

import re
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from onnx import TensorProto, helper, numpy_helper
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import modalbridge as mb
from modalbridge.pipeline.teacher_stage import hash_teacher
from tests.support.teachers import BOX, MULTI_DISCRETE, OFFSET, label_steps, make_spec

POLICIES = Path(__file__).parents[1] / "compatibility/stored/format-1/policies"
STATES = 3 * np.random.default_rng(0).normal(size=(5, 6, 2)).astype(np.float32)
STATE_SPACE = spaces.Box(-20, 20, (2,))
BOX_SPACE = spaces.Box(np.float32(BOX.low), np.float32(BOX.high))


def sample_steps(policy, step_count=6):
    rng, specs = np.random.default_rng(0), policy.spec.sensors
    return [
        {x: rng.uniform(0, 1, (3, *specs[x].shape)).astype(specs[x].dtype) for x in policy.sensors}
        for _ in range(step_count)
    ]


def play_steps(teacher, steps):
    actor, indices, actions = teacher.create_actor(3), np.arange(3), []
    for index, step in enumerate(steps):
        actor.observe(indices, {k: torch.from_numpy(x) for k, x in step.items()}, index == 0)
        actions.append(actor.act(indices).numpy())
    return actions


@pytest.mark.parametrize("name", ["raw-random_projection-td3", "mopoe-pbl-sac", "raw-dqn_levels"])
def test_saved_policy_acts_as_it_does_in_deployment(name):
    policy = mb.Policy.load(POLICIES / name)
    steps, batch = sample_steps(policy), policy.create_batch(3)
    repeat = policy.controller.action_repeat
    teacher = mb.load_teacher(POLICIES / name, policy.spec, action_repeat=repeat)
    np.testing.assert_allclose(play_steps(teacher, steps), list(map(batch.act, steps)), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "field"), [("gmc-dqn", "values"), ("mvae-ppo_discrete", "probabilities")]
)
def test_soft_targets_of_a_policy_select_its_actions(name, field):
    policy = mb.Policy.load(POLICIES / name)
    for labels in label_steps(mb.load_teacher(policy, policy.spec), *sample_steps(policy)):
        assert torch.equal(getattr(labels, field).argmax(dim=1), labels.actions)


def test_policy_follows_the_action_repeat_of_the_world():
    policy = mb.Policy.load(POLICIES / "raw-sac")
    every_step, every_third = (
        play_steps(mb.load_teacher(policy, policy.spec, action_repeat=n), sample_steps(policy))
        for n in (1, 3)
    )
    np.testing.assert_array_equal(every_third, np.repeat(every_step[::3], 3, axis=0))
    assert (every_step[0] != every_step[1]).any()


def test_policy_rejects_another_world():
    policy = mb.Policy.load(POLICIES / "raw-gru-dqn")
    repeat, sensor = policy.controller.action_repeat, policy.sensors[0]
    for update, message in [
        ({"sensors": {}}, "but the world has only"),
        (
            {
                "sensors": policy.spec.sensors
                | {sensor: mb.SensorSpec(shape=(99,), dtype="float32")}
            },
            "float32 [99]",
        ),
        ({"actions": mb.DiscreteActions(count=17)}, "count=17"),
    ]:
        with pytest.raises(mb.InputError, match=re.escape(message)):
            mb.load_teacher(policy, policy.spec.model_copy(update=update), action_repeat=repeat)
    with pytest.raises(mb.InputError, match="memory was trained with"):
        mb.load_teacher(policy, policy.spec, action_repeat=repeat + 1)


def test_run_supplies_the_same_seed_and_its_training_modalities(tmp_path):
    for seed, name in enumerate(["avae-ddpg", "jmvae-sac"]):
        shutil.copytree(POLICIES / name, tmp_path / f"seed-{seed}/policy")
    policy = mb.Policy.load(POLICIES / "jmvae-sac")
    train = policy.modalities.names[:1]
    (tmp_path / "recipe.toml").write_text(f"[protocol]\ntrain = {train}")
    for source, seed in [(tmp_path, 1), (tmp_path / "seed-1", 7), (tmp_path / "seed-1/policy", 7)]:
        teacher = mb.load_teacher(source, policy.spec, seed=seed)
        assert (type(teacher.policy.agent), teacher.modalities) == (type(policy.agent), train)
    config = mb.TeacherConfig(path=str(tmp_path))
    assert hash_teacher(config, [0]) != hash_teacher(config, [1])
    with pytest.raises(mb.InputError, match="no seed-2"):
        mb.load_teacher(tmp_path, policy.spec, seed=2)


def test_exported_policy_acts_as_its_source(tmp_path):
    policy = mb.Policy.load(POLICIES / "mopoe-pbl-sac")
    base = policy.controller
    policy = mb.Policy(base.perception, policy.agent, policy.spec, 2, base.fallback, base.memory)
    sources = policy, mb.export_onnx(policy, tmp_path / "policy.onnx")
    teachers = (mb.load_teacher(x, policy.spec, action_repeat=2) for x in sources)
    np.testing.assert_allclose(*(play_steps(x, sample_steps(policy)) for x in teachers), atol=1e-4)


class RandomEnv(gymnasium.Env):
    def __init__(self, action_space, observation_space=STATE_SPACE):
        self.action_space, self.observation_space = action_space, observation_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("algorithm", "action_space", "space", "convert"),
    [
        (PPO, spaces.Discrete(3, start=-1), OFFSET, lambda x: x),
        (DQN, spaces.Discrete(3), OFFSET, lambda x: x),
        (PPO, spaces.MultiDiscrete([3, 4]), MULTI_DISCRETE, lambda x: x @ [4, 1]),
        (SAC, BOX_SPACE, BOX, lambda x: (x - [2, 1]) / 2),
        (RecurrentPPO, BOX_SPACE, BOX, lambda x: (x - [2, 1]) / 2),
        (RecurrentPPO, spaces.Discrete(3), OFFSET, lambda x: x),
    ],
)
def test_sb3_labels_equal_predict(tmp_path, algorithm, action_space, space, convert):
    policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    model = algorithm(policy, RandomEnv(action_space), policy_kwargs={"net_arch": [8]}, seed=0)
    model.save(tmp_path / "model.zip")
    teacher, state = mb.load_teacher(tmp_path / "model.zip", make_spec(space)), None
    for step, labels in zip(
        STATES, label_steps(teacher, *({"state": x} for x in STATES)), strict=True
    ):
        actions, state = model.predict(step, state, deterministic=True)
        np.testing.assert_allclose(labels.actions, convert(actions), atol=1e-6)
        if space is not BOX:
            scores = labels.values if algorithm is DQN else labels.probabilities
            assert torch.equal(scores.argmax(dim=1), labels.actions)


def test_sb3_dict_observations_are_normalized_and_transposed(tmp_path):
    image_space = spaces.Box(0, 255, (36, 40, 3), np.uint8)
    env = RandomEnv(BOX_SPACE, spaces.Dict(state=STATE_SPACE, image=image_space))
    env = VecNormalize(DummyVecEnv([lambda: env]), norm_obs_keys=["state"])
    model = PPO(
        "MultiInputPolicy",
        env,
        n_steps=4,
        batch_size=4,
        n_epochs=1,
        policy_kwargs={"net_arch": [8]},
        seed=0,
    ).learn(4)
    model.policy.action_net.bias.data.fill_(1)
    model.save(path := tmp_path / "model.zip")
    env.save(tmp_path / "statistics.pkl")
    step = {"state": STATES[0], "image": np.stack([image_space.sample() for _ in range(6)])}
    spec = make_spec(
        BOX, **{k: mb.SensorSpec(shape=x.shape[1:], dtype=x.dtype.name) for k, x in step.items()}
    )
    expected = (model.predict(env.normalize_obs(step), deterministic=True)[0] - [2, 1]) / 2
    for source in [model, {"path": path, "vec_normalize": tmp_path / "statistics.pkl"}]:
        [labels] = label_steps(mb.load_teacher(source, spec), step)
        np.testing.assert_allclose(labels.actions, expected, atol=1e-6)
    with pytest.raises(mb.InputError, match="was trained with VecNormalize"):
        mb.load_teacher(path, spec)


def test_sb3_rejects_other_spaces():
    model = PPO(
        "MlpPolicy", RandomEnv(spaces.Box(-1, 1, (2,))), policy_kwargs={"net_arch": [8]}, seed=0
    )
    with pytest.raises(mb.InputError, match="`normalized` if a wrapper rescaled"):
        mb.load_teacher(model, make_spec(BOX))
    with pytest.raises(mb.InputError, match=r"shape \[2\] matches no single sensor"):
        mb.load_teacher(model, make_spec(BOX, state=mb.SensorSpec(shape=(3,), dtype="float32")))
    teacher = mb.load_teacher({"function": model, "normalized": True}, make_spec(BOX))
    expected = model.predict(STATES[0], deterministic=True)[0]
    np.testing.assert_allclose(label_steps(teacher, {"state": STATES[0]})[0].actions, expected)


def label_with_graph(path, weights, space, batch="batch", **options):
    weights = numpy_helper.from_array(np.float32(weights), "weights")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["input", "weights"], ["output"])],
        "linear",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, [batch, 2])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [weights],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    path.write_bytes(model.SerializeToString())
    teacher = mb.load_teacher({"path": path, **options}, make_spec(space))
    return label_steps(teacher, {"state": np.eye(2, dtype=np.float32)})[0]


@pytest.mark.parametrize("batch", ["batch", 1])
@pytest.mark.parametrize(
    ("weights", "space", "actions", "probabilities"),
    [
        ([[0, 3], [4, 1]], BOX, [[-1, 1], [1, 0]], None),
        ([[-1], [1]], OFFSET, [0, 2], None),
        (np.log([[1, 1, 2], [1, 6, 1]]), OFFSET, [2, 1], [[0.25, 0.25, 0.5], [0.125, 0.75, 0.125]]),
        ([[0.1, 0.2, 0.7], [1, 0, 0]], OFFSET, [2, 0], [[0.1, 0.2, 0.7], [1, 0, 0]]),
        (
            [[0, 50, 0, 0, 0, 50, 0], [0, 0, 50, 50, 0, 0, 0]],
            MULTI_DISCRETE,
            [6, 8],
            np.eye(12)[[6, 8]],
        ),
    ],
)
def test_onnx_graph_returns_actions_or_logits(
    tmp_path, batch, weights, space, actions, probabilities
):
    labels = label_with_graph(tmp_path / "model.onnx", weights, space, batch)
    np.testing.assert_allclose(labels.actions, actions)
    if probabilities is not None:
        np.testing.assert_allclose(labels.probabilities, probabilities, atol=1e-6)


@pytest.mark.parametrize(
    ("weights", "space", "message"),
    [
        (np.ones((2, 4)), OFFSET, "or 3 logits"),
        (np.full((2, 3), np.nan), OFFSET, "NaN or infinite logits"),
        (np.full((2, 2), 5), BOX, r"element 0 is 5, outside \[0, 4\]"),
    ],
)
def test_invalid_onnx_output_raises(tmp_path, weights, space, message):
    with pytest.raises(mb.InputError, match=message):
        label_with_graph(tmp_path / "model.onnx", weights, space)


@pytest.mark.parametrize("name", ["model.onnx", "model.zip", "model.pt"])
def test_corrupt_model_file_raises(tmp_path, name):
    (tmp_path / name).write_text("text")
    with pytest.raises(mb.InputError, match=name):
        mb.load_teacher(tmp_path / name, make_spec(BOX))
