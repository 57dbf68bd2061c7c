"""Contract rules for memories."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import modalbridge as mb

from ..config.registry import ConfiguredPlugin
from .assertions import is_close, require, require_round_trip, require_tensor
from .losses import Tensors, apply_sign_update, find_nonzero, find_used_parameters, validate_losses
from .rules import Case, Contract, Report, filter_supported
from .samples import SAMPLE_ACTIONS, sample_observations
from .stubs import StubModality, TrunkFactory

LATENT_DIM = 6
BATCH_SIZE, SEQ_LEN, MIDDLE = 4, 6, 3
# Episode start steps per sequence. These include no start at all, and an episode of one step.
STARTS = [[], [0], [MIDDLE], [0, MIDDLE, MIDDLE + 1]]
MODALITY = mb.ModalityConfig(hidden=[12], decoder_hidden=[8])
SENSORS = {
    "image": mb.SensorSpec(shape=(3, 12, 16), dtype="uint8"),
    "vector": mb.SensorSpec(shape=(4,), dtype="float32"),
}


class RawDtypeModality(StubModality):
    """A stub modality that keeps the sensor's dtype, so image features are uint8."""

    def preview(self, feature: Tensor) -> Tensor | str:
        """Return an image `feature` as uint8 [height, width, channels]."""
        return feature.byte().movedim(0, -1) if feature.ndim == 3 else super().preview(feature)

    def features(self, raw: Tensor) -> Tensor:
        """Return `raw` unchanged."""
        return raw


@dataclass
class MemoryCase(Case):
    """A memory with one action spec. Its inputs come from `pipeline`, or are latents if None."""

    pipeline: mb.RawSenses | None
    inputs: mb.Inputs
    actions: mb.ActionSpec

    def get_arguments(self) -> tuple[Any, ...]:
        """Return the input spec and the action spec."""
        return self.inputs, self.actions

    def validate(self) -> None:
        """Check the config against the raw sensors, if any, and the action spec."""
        self.configured.config.check(SENSORS if self.pipeline else {}, self.actions)

    def make_history(
        self, seed: int = 0, batch_size: int = BATCH_SIZE, seq_len: int = SEQ_LEN
    ) -> mb.History:
        """Return a random history, [batch_size, seq_len], that is determined by `seed`."""
        rng, shape, frames = np.random.default_rng(seed), (batch_size, seq_len), {}
        for name in self.inputs.modalities:
            samples = sample_observations(SENSORS[name], None)
            frames[name] = samples[rng.integers(len(samples), size=(*shape, MODALITY.stack))]
        if self.pipeline:
            inputs = self.pipeline.join({name: x.flatten(0, 1) for name, x in frames.items()})
            inputs = torch.unflatten(inputs, 0, shape)
        else:
            inputs = torch.from_numpy(rng.standard_normal((*shape, LATENT_DIM), np.float32))
        actions = mb.random_actions(self.actions, batch_size * seq_len, rng)
        starts = [[t in steps for t in range(seq_len)] for steps in STARTS[:batch_size]]
        return mb.History(inputs, torch.unflatten(actions, 0, shape), torch.tensor(starts), frames)

    def perturb_history(self, input_mask: Tensor, action_mask: Tensor) -> mb.History:
        """Return the default history with inputs and actions resampled where their mask is true.

        `input_mask` and `action_mask` must broadcast to [BATCH_SIZE, SEQ_LEN].
        """
        base, other = self.make_history(), self.make_history(1)
        inputs = mb.where_present(input_mask.expand(BATCH_SIZE, SEQ_LEN), other.inputs, base.inputs)
        mask = action_mask.expand(BATCH_SIZE, SEQ_LEN)
        actions = mb.where_present(mask, other.previous_actions, base.previous_actions)
        return replace(base, inputs=inputs, previous_actions=actions)

    @cached_property
    def memory(self) -> mb.Memory:
        """A memory in eval mode, after one update of its weights and running statistics."""
        memory: mb.Memory = self.build_plugin()
        states = memory(self.make_history(), torch.zeros(BATCH_SIZE, memory.size))
        apply_sign_update(memory, [states.sum()])
        return memory.eval()


CONTRACT = Contract[MemoryCase]()


def run_contract(configured: ConfiguredPlugin[mb.MemoryConfig]) -> Report:
    """Run the memory rules on `configured`, with each input type and action spec it accepts."""
    modalities = {name: RawDtypeModality(MODALITY, sensor) for name, sensor in SENSORS.items()}
    for modality in modalities.values():
        modality.fit(sample_observations(modality.sensor, None))
    raw = mb.RawSenses(modalities)
    sources = [("a latent", None, mb.Inputs(LATENT_DIM)), ("raw modalities", raw, raw.inputs)]
    cases = [
        MemoryCase(f"{source} and {kind}", configured, pipeline, inputs, actions)
        for source, pipeline, inputs in sources
        for kind, actions in SAMPLE_ACTIONS.items()
    ]
    hint = "The test modalities are named image and vector. Use those names in the settings."
    return CONTRACT.run_rules(filter_supported(cases, hint))


def _make_state(memory: mb.Memory, batch_size: int = BATCH_SIZE) -> Tensor:
    """Return a state from one forward step, since an arbitrary tensor may not be a valid state."""
    with mb.use_torch_seed(0), torch.no_grad():
        inputs = torch.randn(batch_size, 1, memory.inputs.size)
        actions = mb.random_actions(memory.actions, batch_size, np.random.default_rng(0))[:, None]
        first = mb.History(inputs, actions, torch.ones(batch_size, 1, dtype=torch.bool))
        return memory.forward(first, torch.zeros(batch_size, memory.size))[:, 0]


def _run_memory(memory: mb.Memory, history: mb.History) -> Tensor:
    return memory.forward(history, _make_state(memory, len(history.starts)))


def _compute_losses(
    memory: mb.Memory, batch: mb.History, precision: mb.Precision = "float32"
) -> tuple[Tensors, Tensors]:
    state = _make_state(memory.eval(), len(batch.starts))
    memory.train()
    return validate_losses(memory, lambda: memory.losses(batch, memory(batch, state)), precision)


@CONTRACT.add_blocking_rule(
    "states-fit-the-history",
    "Set `size` in __init__, and return float32 [batch, time, size] from forward().",
)
def _check_state_shape(case: MemoryCase) -> None:
    memory = case.build_plugin()
    size = getattr(memory, "size", None)
    require(isinstance(size, int) and size > 0, f"`size` is {size!r}, not a positive int")
    for batch_size, seq_len in ((BATCH_SIZE, SEQ_LEN), (1, 1)):
        state, shape = torch.zeros(batch_size, memory.size), (batch_size, seq_len, memory.size)
        for training in (True, False):
            states = memory.train(training)(case.make_history(0, batch_size, seq_len), state)
            require_tensor(states, "the result of forward()", shape, torch.float32)


@CONTRACT.add_blocking_rule("leaves-inputs-alone", "Avoid in-place operations on inputs.")
def _check_inputs_unmodified(case: MemoryCase) -> None:
    memory, history = case.build_plugin(), case.make_history()
    state = _make_state(memory)
    arguments = [vars(history), state]
    before = deepcopy(arguments)
    with torch.no_grad():
        states = memory(history, state)
        require(is_close(arguments, before, 0), "forward() modified an argument in place")
        before.append(states.clone())
        memory.losses(history, states)
    require(is_close([*arguments, states], before, 0), "losses() modified an argument in place")


@CONTRACT.add_blocking_rule(
    "states-are-deterministic",
    "In forward(), use the mean, apply dropout only if `self.training`, and set no attributes.",
)
def _check_state_determinism(case: MemoryCase) -> None:
    first, second = (_run_memory(case.memory, case.make_history()) for _ in range(2))
    require(is_close(first, second, 0), "forward() is not deterministic in eval mode")


@CONTRACT.add_rule(
    "rows-are-independent", "Use no batch statistics in eval mode: a policy has batch size 1."
)
def _check_batch_independence(case: MemoryCase) -> None:
    memory, history = case.memory, case.make_history()
    state = _make_state(memory)
    expected = memory(history, state)
    for i in torch.arange(BATCH_SIZE).split(1):
        sample = mb.History(history.inputs[i], history.previous_actions[i], history.starts[i])
        require(is_close(memory(sample, state[i]), expected[i]), "states depend on the batch")


@CONTRACT.add_rule(
    "never-looks-ahead",
    "Make forward() causal: mask attention, and use no statistics over time. losses() is exempt.",
)
def _check_causality(case: MemoryCase) -> None:
    later = torch.arange(SEQ_LEN) >= MIDDLE - 1
    expected = _run_memory(case.memory, case.make_history())
    other = _run_memory(case.memory, case.perturb_history(later, later))
    require(is_close(expected[:, ~later], other[:, ~later]), "a state depends on future steps")


@CONTRACT.add_rule(
    "steps-match-unrolling",
    "Training unrolls sequences and rollouts use step(). Start from the `state` argument, and "
    "return all recurrent state.",
)
def _check_stepwise_unroll(case: MemoryCase) -> None:
    memory, history = case.memory, case.make_history()
    state, unrolled = _make_state(memory), _run_memory(memory, history)
    for t in range(SEQ_LEN):
        inputs = history.inputs[:, t], history.previous_actions[:, t], history.starts[:, t]
        state = memory.step(*inputs, state)
        require(is_close(state, unrolled[:, t]), f"step() differs from forward() at step {t}")


@CONTRACT.add_rule(
    "nothing-survives-a-start",
    "Reset the state at `history.starts` with masked_fill or torch.where, since 0 * NaN is NaN. "
    "Read actions with self.action_codes, which zeroes them there.",
)
def _check_episode_reset(case: MemoryCase) -> None:
    memory, history = case.memory, case.make_history()
    starts, state, expected = history.starts, _make_state(memory), _run_memory(memory, history)
    started = starts.cumsum(dim=1) > 0
    changes = {
        "the previous episode": (case.perturb_history(~started, ~started), state.roll(1, 0)),
        "the previous action": (case.perturb_history(torch.tensor(False), starts), state),
        "a NaN state": (history, mb.where_present(starts[:, 0], state * torch.nan, state)),
    }
    for label, arguments in changes.items():
        actual = memory(*arguments)
        require(is_close(actual[started], expected[started]), f"{label} leaks past a reset")


@CONTRACT.add_rule("carries-the-past", "Compute each state from the previous state and the input.")
def _check_recurrence(case: MemoryCase) -> None:
    first = torch.arange(SEQ_LEN) == 0
    expected = _run_memory(case.memory, case.make_history())
    other = _run_memory(case.memory, case.perturb_history(first, first))
    require(not is_close(expected[:, 1], other[:, 1], 1e-6), "a state ignores the previous step")


@CONTRACT.add_rule(
    "trains-its-trunk", "Make inputs.trunk() a submodule, undetached, so that reward trains it."
)
def _check_trunk_gradient(case: MemoryCase) -> None:
    factory = TrunkFactory(case.inputs.size)
    memory = replace(case, inputs=replace(case.inputs, new_trunk=factory)).build_plugin()
    trunks = factory.initial_weights
    names = {f"{name}.weight" for name, module in memory.named_modules() if module in trunks}
    require(names, "the memory contains no trunk from inputs.trunk()")
    states = memory(case.make_history(), torch.zeros(BATCH_SIZE, memory.size))
    require(names & find_used_parameters(memory, states), "the trunk receives no gradient")


@CONTRACT.add_rule("survives-saving", "Only state_dict() is saved: use submodules and buffers.")
def _check_state_dict_round_trip(case: MemoryCase) -> None:
    compute_states = partial(_run_memory, history=case.make_history())
    require_round_trip(case.memory, case.build_plugin(1), compute_states, "the states differ")


@CONTRACT.add_blocking_rule(
    "losses-are-named-scalars",
    "Return finite scalars by name. `history.frames` is empty for latent inputs: if the losses "
    "need it, reject empty `sensors` in the config's check().",
)
def _check_loss_format(case: MemoryCase) -> None:
    _compute_losses(case.build_plugin(), case.make_history())


@CONTRACT.add_rule(
    "losses-take-any-window",
    "A sequence may have no two steps from one episode. Divide sums by max(count, 1).",
)
def _check_short_sequences(case: MemoryCase) -> None:
    memory, history = case.build_plugin(), case.make_history()
    _compute_losses(memory, replace(history, starts=torch.ones_like(history.starts)))
    for batch_size, seq_len in ((BATCH_SIZE, 2), (BATCH_SIZE, 1), (1, 1)):
        _compute_losses(memory, case.make_history(0, batch_size, seq_len))


@CONTRACT.add_rule(
    "has-losses-is-truthful",
    "`has_losses` enables pretraining. Set it exactly if losses() trains the state's parameters.",
)
def _check_has_losses_flag(case: MemoryCase) -> None:
    memory, config = case.build_plugin(), case.configured.config
    history = case.make_history(seq_len=config.length)
    used = find_used_parameters(memory, memory(history, torch.zeros(BATCH_SIZE, memory.size)))
    trains = bool(used & find_nonzero(_compute_losses(memory, history)[1]))
    message = f"`has_losses` is {config.has_losses}, but {'a' if trains else 'no'} loss"
    require(trains == config.has_losses, f"{message} trains the state")


@CONTRACT.add_rule("works-in-bfloat16", "Call .float() on network outputs, which autocast lowers.")
def _check_autocast(case: MemoryCase) -> None:
    memory, history = case.build_plugin(), case.make_history()
    with mb.autocast("bfloat16"):
        states = memory(history, torch.zeros(BATCH_SIZE, memory.size))
    require_tensor(states, "the state", (BATCH_SIZE, SEQ_LEN, memory.size), torch.float32)
    _compute_losses(memory, history, "bfloat16")
