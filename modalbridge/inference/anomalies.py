"""The rules that detect faulty observations with a fitted `HealthModel`.

A trained policy reaches states that the pairs lack, but it reaches them gradually, and all sensors
follow. So a rule needs an abrupt onset, or disagreement with another sensor, besides an unusual
value. Masks are [batch, modalities], in the order of the pipeline's modalities.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batch import where_present
from .arrays import (
    Array,
    ConstantArrays,
    compute_dot,
    compute_norm,
    get_library,
    is_surely_all,
    may_have_any,
    to_array,
    to_tensor,
)
from .health_model import (
    COMPONENT_COUNT,
    COMPONENTS,
    MEASUREMENT_SIZE,
    SHARED_COUNT,
    HealthModel,
    Measurements,
    measure_point,
)
from .observation_pipeline import State
from .statuses import BLANK, INCONSISTENT, NOISE, OUT_OF_RANGE, SATURATED, STUCK, USED

# Multiples of the largest value in the pairs. The first are those of `compute_levels`.
LEVEL_MARGINS = (3.5, 1.75, 1.75, 3.5)
JUMP_MARGIN = DISAGREEMENT_MARGIN = DRIFT_MARGIN = 1.25
# Within this multiple of a constant's radius, a modality is to blame for a disagreement.
FAINT_MARGIN = 3
# A rejected modality stays so until its disagreement falls below this multiple.
RECOVERY_MARGIN = 0.75
# The further multiple of a level's margin at which it masks even a required modality.
HARD_MARGIN = 1.5
# Agreement is known only near the pairs, so a modality above this level contradicts no other.
MAX_REFERENCE_LEVEL = 1.25
# The tolerated level follows accepted observations, and decays by this factor per env step.
LEVEL_DECAY = 0.99
# Two modalities above this fraction of their largest jump show that the world moves fast.
FAST_SPEED = 0.8
# Beyond this multiple of its limit, a drift cannot be noise, so it holds while the repeat lasts.
LATCH_MARGIN = 4
# The largest last step of a fade to zero, and to a bound, as fractions of the median change.
BLANK_FADE_STEP, BOUND_FADE_STEP = 0.05, 0.5
# A noisy modality is used again after this many env steps without a jump.
NOISE_HOLD_STEPS = 4


class AnomalyDetector:
    """Applies `model`. A modality is stuck no sooner than `repeat_limits` equal observations."""

    def __init__(self, model: HealthModel, repeat_limits: Sequence[int]) -> None:
        self._spaces = model.spaces.items()
        self._space_arrays = [ConstantArrays(dict(x.named_buffers())) for _, x in self._spaces]
        tensors = dict(model.named_buffers(recurse=False))
        tensors["repeat_limits"] = torch.tensor(repeat_limits)
        tensors["level_margins"] = torch.tensor(LEVEL_MARGINS)
        self._limits = ConstantArrays(tensors)

    def create_initial_state(self, batch_size: int) -> State:
        """Return the state of `batch_size` envs at the start of an episode."""
        shape = (batch_size, len(self._spaces))
        state = {f"point/{k}": torch.full((batch_size, x.size), torch.nan) for k, x in self._spaces}
        return state | {
            "health/measured": torch.zeros(*shape, MEASUREMENT_SIZE),
            "health/plausible": torch.zeros(shape, dtype=torch.bool),
            # Whether the next four entries need an update even after an ordinary observation.
            "health/needs_update": torch.zeros(shape, dtype=torch.bool),
            "health/rejected": torch.zeros(shape, dtype=torch.bool),
            "health/level": torch.ones(*shape, len(LEVEL_MARGINS)),
            "health/jump": torch.zeros(*shape, COMPONENT_COUNT),
            "health/noise_steps": torch.zeros(shape, dtype=torch.int64),
            "health/repeats": torch.zeros(shape, dtype=torch.int64),
            "health/stuck": torch.zeros(shape, dtype=torch.bool),
            "health/anchor": torch.zeros(*shape, shape[1], SHARED_COUNT),
        }

    @np.errstate(all="ignore")  # The measurements of an invalid observation may overflow.
    def detect_faults(
        self,
        scaled: Mapping[str, Tensor],
        valid: Tensor,
        state: State,
        has_required_inputs: Callable[[Tensor], Tensor],
    ) -> Tensor | None:
        """Return each modality's status, or None if all are USED, and update `state` in place.

        Args:
            scaled: The output of `scale_frame` for each modality that has an observation.
            valid: The observations that passed the other checks. The rest get the status USED.
            state: A copy of the previous state.
            has_required_inputs: Maps a mask of modalities to whether they suffice, [batch].
        """
        limits = self._limits.get_namespace()
        previous, mask = to_array(state["health/measured"]), to_array(valid)
        values = self._measure_step(scaled, mask, previous, state)
        return _RuleEvaluator(limits, state, values, previous, mask).apply_rules(
            has_required_inputs
        )

    def _measure_step(
        self, scaled: Mapping[str, Tensor], valid: Array, previous: Array, state: State
    ) -> Array:
        """Store and return the latest valid measurements of each modality."""
        columns, xp = [], get_library(valid)
        for index, (name, space) in enumerate(self._spaces):
            if name not in scaled:
                columns.append(previous[:, index, None])
                continue
            point, last = space.select_features(scaled[name]), state[f"point/{name}"]
            buffers = self._space_arrays[index].get_namespace()
            column = measure_point(buffers, to_array(point), to_array(last))
            if not is_surely_all(mask := valid[:, index]):
                column = xp.where(mask[:, None, None], column, previous[:, index, None])
                point = where_present(to_tensor(mask), point, last)
            columns.append(column)
            state[f"point/{name}"] = point
        state["health/measured"] = to_tensor(values := xp.concatenate(columns, 1))
        return values


class _RuleEvaluator:
    """The measurements of one env step, and the rules that read them and update `state`.

    Attributes:
        hard_faults: The modalities to mask.
        soft_faults: Those to mask if the others suffice.
        is_reference: Those whose motion can show that another is stuck.
        labels: The status for each mask. The last that applies takes precedence.
    """

    def __init__(self, limits: Any, state: State, values: Array, last: Array, valid: Array) -> None:
        self.limits, self.valid, self.xp, self._state = limits, valid, get_library(valid), state
        self.measured = measured = Measurements.from_array(values)
        self._last = last
        self.levels = measured.compute_levels(limits.level_offset) / limits.level_limits
        self.relative_distances = measured.constant_distances / limits.constant_radii
        self.is_faint = (self.relative_distances < FAINT_MARGIN).any(2)
        self.repeated = (measured.change <= limits.repeat_tolerance) & valid
        self.motion = (values - last)[..., COMPONENTS] * limits.component_weights
        self.speed = compute_norm(self.motion) / limits.jump_limit
        # The outcome of `_apply_value_rules` for ordinary observations.
        self.hard_faults = self.soft_faults = valid & False
        self.was_plausible, self["plausible"] = self["plausible"], valid
        self.is_reference = valid & self.was_plausible
        self.labels: list[tuple[int, Array]] = []

    @property
    def previous(self) -> Measurements:
        """The measurements of each modality's previous valid observation."""
        return Measurements.from_array(self._last)

    @property
    def near(self) -> Array:
        """Whether each observation counts as each constant one, [batch, modalities, constants]."""
        return self.relative_distances < 1

    def __getitem__(self, key: str) -> Array:
        return to_array(self._state[f"health/{key}"])

    def __setitem__(self, key: str, value: Array) -> None:
        self._state[f"health/{key}"] = to_tensor(value)

    def apply_rules(self, has_required_inputs: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Return the statuses, skipping the rules that cannot apply."""
        xp, valid = self.xp, self.valid
        is_extreme = (self.levels > 1).any(2) | self.is_faint | (self.speed > JUMP_MARGIN)
        if needs_update := may_have_any((is_extreme & valid) | self["needs_update"]):
            self._apply_value_rules()
        if may_have_any(self.repeated | ((repeats := self["repeats"]) > 0)):
            self._apply_repeat_rule(repeats)
        rejected = self.hard_faults
        if not (needs_update or may_have_any(rejected)):
            return None
        if may_have_any(self.soft_faults):
            remaining = to_tensor(valid & ~(rejected | self.soft_faults))
            rejected = rejected | (
                self.soft_faults & to_array(has_required_inputs(remaining))[:, None]
            )
        level = self["level"]
        accepted = xp.maximum(self.levels, level * LEVEL_DECAY).clip(min=1)
        level = xp.where((valid & ~rejected)[..., None], accepted, level)
        is_noisy = (self["noise_steps"] > 0) | (self.speed > JUMP_MARGIN)
        self["needs_update"] = rejected | is_noisy | (level > 1).any(2)
        self["level"], self["rejected"] = level, rejected
        if not may_have_any(rejected):
            return None
        status = xp.where(rejected, INCONSISTENT, USED)
        for code, mask in [*self.labels, (SATURATED, self.near.any(2)), (BLANK, self.near[..., 0])]:
            status = xp.where(mask & rejected, code, status)
        return to_tensor(status)

    def _apply_value_rules(self) -> None:
        """Find the observations that are constant, abnormal, noisy or contradicted."""
        level = self["level"]
        excess = self.levels / (level * self.limits.level_margins)
        is_hard = (excess[..., :2] > HARD_MARGIN).any(2) | self._find_constant()
        # Unlike `speed`, this needs no previous observation.
        has_risen = (self.levels > JUMP_MARGIN * level).any(2)
        is_abnormal = (excess > 1).any(2) | (has_risen & self["rejected"])
        self["plausible"] = plausible = self.valid & ~(is_hard | is_abnormal)
        follows = plausible & self.was_plausible
        jumped = (self.speed > JUMP_MARGIN) & follows
        noisy = self._find_noisy(jumped, follows)
        steady = plausible & ~(noisy | jumped)
        steady = steady & (self.levels < MAX_REFERENCE_LEVEL).all(2)
        contradicted = self._find_contradicted(jumped | has_risen, steady)
        self.hard_faults = self.valid & is_hard
        self.soft_faults = self.valid & (is_abnormal | noisy | contradicted)
        self.is_reference = steady & follows & ~contradicted
        is_far, is_rough, is_unstructured = (excess[..., index] > 1 for index in range(3))
        self.labels = [(NOISE, noisy | is_rough), (OUT_OF_RANGE, is_far), (NOISE, is_unstructured)]

    def _find_constant(self) -> Array:
        """Find the observations that became an implausible constant at once."""
        was_close = self.previous.constant_distances < 2 * self.limits.constant_radii
        approached = was_close & self.was_plausible[..., None]
        return (self.near & self.limits.is_constant_implausible & ~approached).any(2)

    def _find_noisy(self, jumped: Array, follows: Array) -> Array:
        """Find the modalities that jump back and forth while no other one moves fast."""
        reverses = compute_dot(self.motion, self["jump"]) < 0
        reverses = reverses & (((self.speed > FAST_SPEED) & follows).sum(1) == 1)[:, None]
        steps = self["noise_steps"]
        is_held = steps > 1
        steps = self.xp.where(
            jumped & (reverses | is_held), NOISE_HOLD_STEPS, (steps - 1) * is_held
        )
        self["noise_steps"], self["jump"] = steps, self.motion * jumped[..., None]
        return steps > 0

    def _find_contradicted(self, jumped: Array, steady: Array) -> Array:
        """Find the modalities that disagree with a `steady` one, and are the likelier cause."""
        distances = compute_norm(_compute_differences(self.measured.shared))
        was_rejected = self["rejected"]
        is_reference = steady & ~was_rejected
        margins = self.xp.where(was_rejected, RECOVERY_MARGIN, DISAGREEMENT_MARGIN)[..., None]
        disagrees = (distances > margins * self.limits.disagreement_limits) & is_reference[:, None]
        # A reference that repeats may be stuck, so it cannot show that a faint value is wrong.
        is_faint = self.is_faint & (disagrees & ~self.repeated[:, None]).any(2)
        return is_faint | (disagrees.any(2) & (jumped | was_rejected))

    def _apply_repeat_rule(self, repeats: Array) -> None:
        """Find the modalities that repeat while a reference moves."""
        xp, limits, anchor, stuck = self.xp, self.limits, self["anchor"], self["stuck"]
        repeated = self.repeated
        if may_have_any(begins := repeated & (repeats == 0)):
            last = _compute_differences(self.previous.shared)
            anchor, stuck = xp.where(begins[..., None, None], last, anchor), stuck & ~begins
            # A sensor that fades to silence or to its maximum range may stay there.
            last_step = self.previous.change / limits.median_change
            is_small = last_step < xp.where(self.near[..., 0], BLANK_FADE_STEP, BOUND_FADE_STEP)
            has_faded = self.near.any(2) & is_small
            repeated = repeated & ~(begins & has_faded)
        differences = _compute_differences(self.measured.shared)
        self["repeats"] = repeats = xp.where(self.valid, (repeats + 1) * repeated, repeats)
        self["anchor"] = anchor = xp.where(self.is_reference[:, None, :, None], anchor, differences)
        drifts = compute_norm(differences - anchor) / limits.drift_limits
        self["stuck"] = stuck = stuck | (drifts > LATCH_MARGIN).any(2)
        stuck = stuck | (drifts > DRIFT_MARGIN).any(2)
        stuck = stuck & repeated & (repeats + 1 >= limits.repeat_limits)
        self.labels.append((STUCK, stuck & ~self.hard_faults))
        self.hard_faults = self.hard_faults | stuck


def _compute_differences(shared: Array) -> Array:
    """Map `shared` [batch, modalities, size] to its differences between each two modalities."""
    return shared[:, :, None] - shared[:, None]
