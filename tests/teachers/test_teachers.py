"""Teachers label observations with the right agent actions, and invalid ones fail early."""

import pickle
import re

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.pipeline.teacher_stage import hash_teacher
from tests.support.teachers import BOX, MULTI_DISCRETE, OFFSET, label_steps, make_spec
from tests.support.toys import create_registry, make_signpost_recipe

STATES = np.array([[0, 1], [1, 0], [2, 2]], np.float32)


def label_with(source, space):
    return label_steps(mb.load_teacher(source, make_spec(space)), {"state": STATES})[0]


@pytest.mark.parametrize(
    ("space", "table", "expected"),
    [
        (OFFSET, {"function": lambda x: x["state"][0] - 1}, [0, 1, 2]),
        (OFFSET, {"function": lambda x: x["state"][:, 0] - 1, "batched": True}, [0, 1, 2]),
        (
            OFFSET,
            {"function": lambda x: x["s"][1], "sensors": {"s": "state"}, "normalized": True},
            [1, 0, 2],
        ),
        (MULTI_DISCRETE, {"function": lambda x: x["state"] + [5, 0]}, [1, 4, 10]),
        (BOX, {"function": lambda x: x["state"]}, [[-1, 0], [-0.5, -0.5], [0, 0.5]]),
        (BOX, {"function": lambda x: 9 * x["state"], "clip": True}, [[-1, 1], [1, -0.5], [1, 1]]),
        (BOX, {"function": lambda x: x["state"] / 2, "normalized": True}, STATES / 2),
    ],
)
def test_function_actions_become_agent_actions(space, table, expected):
    np.testing.assert_allclose(label_with(table, space).actions, expected)


@pytest.mark.parametrize(
    ("space", "source", "message"),
    [
        (OFFSET, lambda _: 2, "expected an integer in [-1, 1], got 2"),
        (OFFSET, lambda _: 0.5, "expected an integer in [-1, 1], got 0.5"),
        (OFFSET, lambda _: None, "expected numbers of shape [], got None"),
        (BOX, lambda _: [1, np.nan], "expected finite numbers, got nan"),
        (BOX, lambda _: [1, 3.5], "element 1 is 3.5, outside [-1, 3]"),
        (BOX, lambda _: [1, 1, 1], "expected numbers of shape [2]"),
        (BOX, lambda x: x["lidar"], "KeyError: 'lidar'"),
        (BOX, {"function": lambda _: [[0, 0]], "batched": True}, "must return 3 actions"),
        (BOX, {"function": abs, "sensors": ["stat"]}, "Did you mean 'state'?"),
        (BOX, {"function": abs, "output": "y"}, "output: it does not apply to a function"),
        (BOX, "math:sinn", "math has no 'sinn'"),
        (BOX, "math:pi", "pi is a float"),
        (BOX, "missing.zip", "missing.zip is not a file"),
        (BOX, "missing", "missing is not a directory"),
        (BOX, {}, "set either `path` or `function`"),
    ],
)
def test_invalid_teacher_raises(space, source, message):
    with pytest.raises(mb.InputError, match=re.escape(message)):
        label_with(source, space)


class CallCounter:
    def __init__(self):
        self.count = -1

    def __call__(self, observation):
        self.count += 1
        return [self.count, 0]


class ResettableCounter(CallCounter):
    reset = CallCounter.__init__


@pytest.mark.parametrize("source", [CallCounter, ResettableCounter()])
def test_stateful_teacher_has_state_per_episode_and_advances_once_per_agent_step(source):
    teacher = mb.load_teacher(source, make_spec(BOX), action_repeat=2)
    actor, indices = teacher.create_actor(2), np.arange(2)
    observations = {"state": torch.zeros(2, 2)}
    actor.observe(indices, observations, True)
    for _ in range(2):
        actor.label(indices), actor.label(indices)
        actor.observe(indices, observations, False)
        actor.observe(indices, observations, False)
    actor.observe(indices[1:], {"state": torch.zeros(1, 2)}, True)
    restored = teacher.create_actor(2)
    restored.load_state_dict(actor.state_dict())
    assert restored.act(indices)[:, 0].tolist() == [2, 0]


class LabelConfig(mb.ProtocolConfig):
    teacher: mb.TeacherConfig
    uses_encoder = False


class LabelProtocol(mb.TransferProtocol):
    def run(self, trial):
        trial.load_teacher(self.config.teacher)


def make_registry():
    registry = create_registry()
    registry.add("protocol", "label", LabelConfig, LabelProtocol)
    return registry


def make_recipe(teacher):
    values = make_signpost_recipe().to_dict()
    values["protocol"] = {"type": "label", "train": ["sign"], "teacher": teacher}
    return mb.Recipe.from_dict(values, registry=make_registry())


def test_recipe_accepts_a_closure_and_keys_it_by_content():
    def create_config(action):
        return make_recipe(lambda _: action).protocol.config.teacher

    first, same, other = map(create_config, [1, 1, 2])
    assert hash_teacher(first, [0]) == hash_teacher(same, [0]) != hash_teacher(other, [0])
    assert pickle.loads(pickle.dumps(other)).instance({}) == 2


def test_invalid_teacher_fails_when_the_trial_loads_it(tmp_path):
    with pytest.raises(mb.RecipeError, match=r"protocol\.teacher: .* integer in \[0, 2\], got 3"):
        mb.run(make_recipe(lambda _: 3), tmp_path / "run", progress=False)


def test_teacher_paths_are_relative_to_the_recipe_that_sets_them(tmp_path):
    (tmp_path / "child").mkdir()
    (tmp_path / "base.toml").write_text(make_recipe("math:sin").to_toml())
    (tmp_path / "child/scripted_teacher.py").write_text("def act(x): return 0\n")
    (file := tmp_path / "child/a.toml").write_text(
        'extends = "../base.toml"\n[protocol]\nteacher = "scripted_teacher.py:act"\n'
    )
    recipe = mb.Recipe.load(file, {"protocol.teacher.clip": True}, registry=make_registry())
    table = recipe.to_dict(tmp_path)["protocol"]["teacher"]
    assert (table["function"], table["clip"]) == ("child/scripted_teacher.py:act", True)
    assert recipe.protocol.config.modules() == ["scripted_teacher"]
