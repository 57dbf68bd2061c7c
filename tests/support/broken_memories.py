"""Memories, and agents and protocols that use a memory, with one injected fault each."""

from contextlib import contextmanager
from dataclasses import replace
from random import random
from typing import ClassVar

import torch
from torch import nn

import modalbridge as mb
from modalbridge.testing.stubs import StubMemory, StubMemoryConfig
from tests.support.broken_plugins import Agent, DiscreteConfig, mark_violation


class Memory(StubMemory):
    config: StubMemoryConfig


@mark_violation("states-fit-the-history", r"shape \[4, 6\], not \[4, 6, 6\]")
class ReturnsLastState(Memory):
    def forward(self, history, state):
        return super().forward(history, state)[:, -1]


@mark_violation("states-fit-the-history", "`size` is None")
class HasNoSize(Memory):
    def __init__(self, config, inputs, actions):
        super().__init__(config, inputs, actions)
        del self.size


@mark_violation("leaves-inputs-alone", "forward.. modified")
class ClearsStateInPlace(Memory):
    def forward(self, history, state):
        state[history.starts[:, 0]] = 0
        return super().forward(history, state)


@mark_violation("leaves-inputs-alone", "losses.. modified")
class CentersTargetsInPlace(Memory):
    def losses(self, history, states):
        history.inputs.sub_(history.inputs.mean())
        return super().losses(history, states)


@mark_violation("states-are-deterministic", "not deterministic")
class AppliesDropoutInEval(Memory):
    def embed_inputs(self, history):
        return nn.functional.dropout(super().embed_inputs(history))


@mark_violation("rows-are-independent", "depend on the batch")
class CentersOverBatch(Memory):
    def embed_inputs(self, history):
        return (embed_inputs := super().embed_inputs(history)) - embed_inputs.mean(dim=0)


@mark_violation("never-looks-ahead", "future steps")
class AveragesOverTime(Memory):
    def embed_inputs(self, history):
        return (embed_inputs := super().embed_inputs(history)) + embed_inputs.mean(
            dim=1, keepdim=True
        )


@mark_violation("steps-match-unrolling", "at step 1")
class IgnoresInitialState(Memory):
    def forward(self, history, state):
        return super().forward(history, torch.zeros_like(state))


@mark_violation("nothing-survives-a-start", "the previous episode")
class IgnoresStarts(Memory):
    def reset_state(self, state, starts):
        return state


@mark_violation("nothing-survives-a-start", "the previous action")
class LeaksPreviousAction(Memory):
    def action_codes(self, history):
        return super().action_codes(replace(history, starts=torch.zeros_like(history.starts)))


@mark_violation("nothing-survives-a-start", "a NaN state")
class MultipliesByZero(Memory):
    def reset_state(self, state, starts):
        return state * ~starts


@mark_violation("carries-the-past", "ignores the previous step")
class HasNoRecurrence(Memory):
    def reset_state(self, state, starts):
        return torch.zeros_like(state)


@mark_violation("trains-its-trunk", "contains no trunk")
class OmitsTrunk(Memory):
    def __init__(self, config, inputs, actions):
        super().__init__(config, replace(inputs, new_trunk=None), actions)


@mark_violation("trains-its-trunk", "no gradient")
class DetachesTrunk(Memory):
    def __init__(self, config, inputs, actions):
        super().__init__(config, inputs, actions)
        self.trunk.register_forward_hook(lambda _, __, out: out.detach())


@mark_violation("survives-saving", "the states differ")
class HasUnregisteredGain(Memory):
    def __init__(self, config, inputs, actions):
        super().__init__(config, inputs, actions)
        self.gain = torch.rand(self.size)

    def embed_inputs(self, history):
        return self.gain * super().embed_inputs(history)


@mark_violation("losses-are-named-scalars", r"shape \[4, 6\]")
class ReturnsUnreducedLoss(Memory):
    def losses(self, history, states):
        return {"size": states.norm(dim=-1)}


@mark_violation("losses-take-any-window", "'change' contains NaN")
class AveragesEmptyBatch(Memory):
    def losses(self, history, states):
        return {"change": states.diff(dim=1)[~history.starts[:, 1:]].square().mean()}


@mark_violation("losses-take-any-window", "IndexError")
class RequiresTwoSteps(Memory):
    def losses(self, history, states):
        return {"change": (states[:, 1] - states[:, 0]).square().mean()}


@mark_violation("has-losses-is-truthful", "is True, but no loss")
class TrainsOnlyHead(Memory):
    def losses(self, history, states):
        return super().losses(history, states.detach())


@mark_violation("has-losses-is-truthful", "is False, but a loss")
class HasUndeclaredLosses(StubMemory):
    config: mb.MemoryConfig


@mark_violation("works-in-bfloat16", "torch.bfloat16, not torch.float32")
class ReturnsBfloat16States(Memory):
    def forward(self, history, state):
        states = super().forward(history, state)
        return states @ torch.eye(self.size)


class JointConfig(DiscreteConfig):
    trains_jointly: ClassVar[bool] = True


class JointAgent(Agent):
    config: JointConfig


class DetachingReplay:
    def __init__(self, replay):
        self.replay = replay

    @contextmanager
    def sampling(self, *arguments):
        with self.replay.sampling(*arguments) as sample:
            yield replace(sample, latent=sample.latent.detach())


@mark_violation("reaches-a-memory", "left no gradient")
class DetachesStates(JointAgent):
    def learn(self, replay, progress, rng):
        return super().learn(DetachingReplay(replay), progress, rng)


class CurveConfig(mb.ProtocolConfig):
    uses_encoder: ClassVar[bool] = False
    uses_agent: ClassVar[bool] = False
    needs_memory: ClassVar[bool] = True


class CurveProtocol(mb.TransferProtocol):
    config: CurveConfig

    def run(self, trial):
        trial.train_memory(trial.fit_scaling(trial.collect(self.config.train)), self.config.train)
        for value in self.get_values(trial):
            trial.add_curve("value", "nothing", [(0, value)])

    def get_values(self, trial):
        return [1]


@mark_violation("makes-rows", "no curves")
class AddsNoCurve(CurveProtocol):
    def get_values(self, trial):
        return []


@mark_violation("seed-decides-the-rows", "two runs")
class AddsUnseededCurve(CurveProtocol):
    def get_values(self, trial):
        return [random()]


@mark_violation("survives-reuse", "cached stages differs")
class ReliesOnBuildSideEffect(CurveProtocol):
    def get_values(self, trial):
        values = [1]
        trial.stage("measure", {}, lambda directory, monitor: values.append(2))
        return values
