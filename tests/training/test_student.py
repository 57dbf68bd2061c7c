import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge_agents.bc import BCConfig
from modalbridge_agents.bc.agent import BC
from modalbridge_memories.gru import GRUConfig
from modalbridge_memories.recurrent import Recurrent
from tests.support.toys import (
    hash_weights,
    make_pairs,
    make_signpost_recipe,
    make_vector_avae,
    make_vector_spec,
)

DISCRETE, CONTINUOUS = mb.DiscreteActions(count=3), mb.ContinuousActions(low=(-1,), high=(1,))
CLASSES = np.random.default_rng(0).integers(3, size=300)
CODES = {"a": np.eye(3), "b": -np.eye(3)[[1, 2, 0]]}


def make_student(actions=DISCRETE, has_memory=False, **settings):
    torch.manual_seed(0)
    perception = mb.Perception(make_vector_avae(modality={"stack": 1}))
    config = GRUConfig(size=16, length=6)
    memory = Recurrent(config, perception.inputs, actions) if has_memory else None
    defaults = {"hidden": [16], "steps": 80, "batch_size": 48, "learning_rate": 0.03}
    config = BCConfig(**defaults | settings, precision="float32")
    agent = BC(config, mb.Inputs(memory.size) if memory else perception.inputs, actions)
    spec = mb.WorldSpec(sensors=dict.fromkeys(CODES, make_vector_spec(3)), actions=actions)
    return mb.Policy(perception, agent, spec, memory=memory)


def make_demonstrations(labels):
    pairs = make_pairs(**{name: code[CLASSES] for name, code in CODES.items()})
    return mb.Demonstrations(pairs, np.arange(len(CLASSES)), labels[CLASSES])


def list_actions(policy, name):
    return [policy.reset() or policy.act({name: x.astype(np.float32)}) for x in CODES[name]]


@pytest.mark.parametrize(
    ("actions", "labels", "expected"),
    [
        (DISCRETE, np.array([2, 0, 1]), [2, 0, 1]),
        (DISCRETE, np.float32(0.2 + 0.4 * np.eye(3)[[2, 0, 1]]), [2, 0, 1]),
        (CONTINUOUS, np.float32([[1], [-0.5], [0.25]]), [1, -0.5, 0.25]),
    ],
)
def test_one_student_learns_every_subset_and_survives_saving(actions, labels, expected, tmp_path):
    initial = make_student(actions)
    weights = hash_weights(initial.controller)
    mb.train_student(initial, [make_demonstrations(labels)], [["a"], ["b"]]).save(tmp_path)
    policy = mb.Policy.load(tmp_path)
    for name in CODES:
        assert np.ravel(list_actions(policy, name)) == pytest.approx(expected, abs=0.05)
    assert hash_weights(initial.controller) == weights


@pytest.mark.parametrize("lr_scale", [0, 1])
def test_encoder_lr_scale_of_zero_freezes_the_encoder(lr_scale):
    initial = make_student(steps=3, encoder_lr_scale=lr_scale)
    policy = mb.train_student(initial, [make_demonstrations(np.arange(3))], [["a"]])
    before, after = (hash_weights(x.controller.perception) for x in (initial, policy))
    assert (before == after) == (lr_scale == 0)
    assert not any(x.requires_grad for x in policy.controller.perception.parameters())


def test_absent_frames_do_not_affect_the_student():
    weights = set()
    for filler, label in [(np.nan, 0), (7, 1)]:
        data = make_demonstrations(np.arange(3))
        data.pairs.present["a"][::2], data.pairs.features["a"][::2] = False, filler
        data.labels[::2] = label
        policy = mb.train_student(make_student(steps=5), [data], [["a"]])
        weights.add(hash_weights(policy.controller))
    assert len(weights) == 1


def test_memory_unrolls_over_the_labeled_steps_only():
    # An episode is a cue and three blank env steps, and every second env step is labeled.
    frames = np.zeros((len(CLASSES), 4, 3))
    frames[:, 0], frames[:, 1] = CODES["a"][CLASSES], 5
    pairs = make_pairs(a=frames.reshape(-1, 3))
    pairs.starts[:] = np.arange(len(pairs)) % 4 == 0
    pairs.previous_actions[:] = np.random.default_rng(1).integers(3, size=len(pairs))
    data = mb.Demonstrations(pairs, np.arange(0, len(pairs), 2), CLASSES.repeat(2))
    policy = mb.train_student(make_student(has_memory=True), [data], [["a"]])
    for index, cue in enumerate(np.float32(CODES["a"])):
        policy.reset()
        policy.act({"a": cue})
        assert policy.act({"a": 0 * cue}) == index


def test_invalid_demonstrations_are_rejected():
    data = mb.Demonstrations(make_pairs(a=CODES["a"]), np.arange(3), np.arange(3))
    with pytest.raises(mb.InputError, match=r"lack the modalities \['b'\]"):
        mb.train_student(make_student(), [data], [["b"]])
    with pytest.raises(mb.InputError, match="2 labels for 3 indices"):
        mb.Demonstrations(data.pairs, data.indices, data.labels[:2])


def test_rl_protocols_reject_a_student():
    recipe = make_signpost_recipe()
    with pytest.raises(mb.RecipeError, match=r"on rewards, which bc cannot learn from\. Use .*dqn"):
        mb.Recipe.from_dict(recipe.to_dict() | {"agent": {"type": "bc"}}, registry=recipe.registry)
