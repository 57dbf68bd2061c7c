"""A plugin's state survives a checkpoint, or is rejected by name."""

import io
import itertools
import logging
import threading
import zlib
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import modalbridge as mb
from modalbridge.nn.state import StateMismatchError
from tests.support.resuming import FakeClock, make_corridor_recipe, run_recipe, summarize_run

AGENT_SOURCE = """
from collections import defaultdict, deque
import itertools
import torch
import modalbridge as mb

class Actor(mb.MLP):
    def forward(self, latents):
        return super().forward(latents).argmax(dim=1)

class Base(mb.Agent):
    def __init__(self, config, inputs, actions):
        super().__init__(config, inputs, actions)
        self.actor, self.call_count = Actor(inputs.size, [8], actions.count), 0

    def begin(self, replay):
        self.optimizer = torch.optim.Adam(self.actor.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [5, 50])
        self.rewards = defaultdict(lambda: deque(maxlen=3))

    def explore(self, latents, progress, rng):
        return mb.random_actions(self.actions, len(latents), rng)

    def learn(self, replay, progress, rng):
        self.call_count += 1
        sample = replay.sample(8, 1, 0.9, rng)
        values = mb.MLP.forward(self.actor, sample.latent)
        (values - self.compute_target(rng)).square().mean().backward()
        if self.should_step():
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return {}

    def compute_target(self, rng):
        return 1.0

    def should_step(self):
        return True

class FreezesLayer(Base):
    def should_step(self):
        if self.call_count == 10:
            self.actor[0].requires_grad_(False)
        return True

class KeepsBoundedDeques(Base):
    def compute_target(self, rng):
        history = self.rewards[self.call_count % 2]
        history.append(rng.normal())
        return sum(history)

class AccumulatesGradients(Base):
    def should_step(self):
        return self.call_count % 25 == 0

class AddsParameterGroup(Base):
    def begin(self, replay):
        super().begin(replay)
        self.optimizer = torch.optim.Adam(self.actor[0].parameters(), 0.01)
        self.scheduler.step = lambda: None

    def should_step(self):
        if self.call_count == 10:
            self.optimizer.add_param_group({"params": self.actor[-1].parameters()})
        return True

class ExportsOnlyActor(Base):
    def state_dict(self):
        return self.actor.state_dict()

    def load_state_dict(self, state):
        self.actor.load_state_dict(state)

class KeepsIterator(Base):
    def begin(self, replay):
        super().begin(replay)
        self.targets = itertools.count()

    def compute_target(self, rng):
        return float(next(self.targets))

class SavesIterator(KeepsIterator):
    def state_dict(self):
        return super().state_dict() | {"next_target": self.call_count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.targets = itertools.count(state["next_target"])
"""


def make_plugin_recipe(class_name):
    Path("stateful_agents.py").write_text(AGENT_SOURCE)
    agent = {"type": f"stateful_agents.py:{class_name}", "steps": 300, "worlds": 4}
    return make_corridor_recipe(agent=agent)


@pytest.mark.parametrize(
    "class_name",
    [
        "FreezesLayer",
        "KeepsBoundedDeques",
        "AccumulatesGradients",
        "SavesIterator",
        "AddsParameterGroup",
        "ExportsOnlyActor",
    ],
)
def test_resumed_plugin_agent_matches_uninterrupted_run(class_name, monkeypatch):
    # The plugin file is newer than this process, so it would get a new cache key for each run.
    monkeypatch.setattr("modalbridge.pipeline.fingerprint._IMPORTED_AT", float("inf"))
    recipe, clock = make_plugin_recipe(class_name), FakeClock(monkeypatch)
    expected = summarize_run(
        run_recipe(recipe, "expected", cache="expected-cache"), recipe.registry
    )
    step_count, clock.steps = clock.steps, 0
    monkeypatch.setattr(mb.Monitor, "notify_callbacks", stop_halfway_through_agent)
    with pytest.raises(mb.RunStopped):
        run_recipe(recipe)
    monkeypatch.setattr(mb.Monitor, "notify_callbacks", lambda *_, **__: None)
    clock.steps = 0
    assert summarize_run(run_recipe(recipe), recipe.registry) == expected
    assert 40 < clock.steps < step_count - 100


def stop_halfway_through_agent(monitor, step, metrics, cached=False):
    if step == 152:  # Only the agent's stage has this many steps.
        raise mb.RunStopped


def test_iterator_attribute_is_rejected_by_name_before_training():
    with pytest.raises(mb.PluginError, match=r"KeepsIterator\.targets.*'count'"):
        run_recipe(make_plugin_recipe("KeepsIterator"))


class Holder(mb.Stateful):
    def __init__(self, value):
        self.value = value


def copy_state(source, target):
    file = io.BytesIO()
    torch.save(Holder(source).state_dict(), file)
    holder = Holder(target)
    holder.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return holder.value


@pytest.mark.parametrize(
    "value",
    [
        deque([1, 2], maxlen=2),
        defaultdict(list, a=[deque([1], maxlen=5)]),
        Counter("aab"),
        OrderedDict(b=1, a=2),
        frozenset([1]),
        torch.Size([2, 3]),
        1 + 2j,
    ],
    ids=repr,
)
def test_container_created_during_training_keeps_its_type_and_options(value):
    assert repr(copy_state(value, None)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [iter([1]), itertools.cycle([1]), (x for x in [1]), bytearray(1), np.array([None])],
    ids=lambda value: type(value).__name__,
)
def test_hidden_mutable_state_is_rejected_by_name(value):
    with pytest.raises(mb.PluginError, match=r"Holder\.value\.nested\['key'\]"):
        Holder(SimpleNamespace(nested={"key": value})).state_dict()


@pytest.mark.parametrize(
    ("saved", "constructed"),
    [
        (torch.relu, torch.tanh),
        (lambda: 1, lambda x: x),
        (partial(round, ndigits=1), partial(round, ndigits=2)),
        (zlib.compressobj(), zlib.compressobj()),
        (range(3), range(2)),
        (mb.Dropout(chance=0.1), mb.Dropout(chance=0.9)),
        ([namedtuple("Step", "reward")(1)], []),
        (defaultdict(lambda: 5), None),
    ],
)
def test_replaced_value_that_cannot_be_rebuilt_is_a_mismatch(saved, constructed):
    with pytest.raises(StateMismatchError, match=r"Holder\.value"):
        copy_state(saved, constructed)


def test_resources_and_constants_are_left_in_place():
    def create_values():
        constants = [Path("a"), torch.float32, np.dtype("f4"), nn.ReLU, np.tanh, lambda: 0]
        return [io.StringIO(), logging.getLogger(), threading.Lock(), *constants]

    expected = create_values()
    assert copy_state(create_values(), list(expected)) == expected


def test_module_with_state_attributes_keeps_its_parameters_and_loses_deleted_ones():
    class Network(nn.Linear):
        state_attributes = ()

    saved, constructed = Network(2, 2), Network(2, 2)
    del saved.bias
    assert copy_state(saved, constructed).weight.equal(saved.weight)
    assert not hasattr(constructed, "bias")


def test_removed_hook_is_a_mismatch():
    constructed = nn.ReLU()
    constructed.register_forward_hook(print)
    with pytest.raises(StateMismatchError):
        copy_state(nn.ReLU(), constructed)
