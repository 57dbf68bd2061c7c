"""Observation and action specs of a world, which recipes validate and policies store."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from ..utils.errors import InputError, SettingError
from .action_spaces import ActionSpace, ArraySpace, Spec, count_dimensions, iter_leaves

MAX_OBSERVATION_SIZE = 50_000_000
MAX_OBSERVATION_NDIM = 8
MAX_ACTIONS = 1_000_000
# Half a semitone. Policies saved in format 1 have Atari's 31,400 Hz as 30,720.
SAMPLE_RATE_RTOL = 0.03
MAX_COMBINATIONS = 4096


def find_shape_error(shape: tuple[int, ...]) -> str | None:
    """Return why `shape` is not a valid observation shape, or None if it is valid."""
    if len(shape) > MAX_OBSERVATION_NDIM:
        return f"has {len(shape)} axes, and the maximum is {MAX_OBSERVATION_NDIM}"
    if min(shape, default=1) < 1:
        return "has no elements"
    if (size := math.prod(shape)) > MAX_OBSERVATION_SIZE:
        return f"has {size:,} elements, and the maximum is {MAX_OBSERVATION_SIZE:,}"
    return None


class SensorSpec(Spec):
    """The shape, dtype and bounds of one sensor's observations, without a batch axis.

    `low` and `high` are None where unbounded. A waveform has a `sample_rate`, and may declare a
    `bandwidth` above which it carries no information, both in hertz. With `text`, an observation
    is UTF-8 as uint8 [bytes], padded with zeros.
    """

    shape: tuple[int, ...]
    dtype: Literal[
        "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
    ]
    low: float | None = None
    high: float | None = None
    sample_rate: float | None = None
    bandwidth: float | None = None
    text: bool = False

    @staticmethod
    def to_supported_dtype(name: str) -> str:
        """Map the NumPy dtype `name` to a spec dtype. Torch lacks uint16 to uint64 arithmetic."""
        return {"uint16": "int32", "uint32": "int64", "uint64": "int64"}.get(name, name)

    def has_same_sample_rate(self, other: SensorSpec) -> bool:
        """Return whether the sample rate of `other` is within 3% of this one, or both are None."""
        return math.isclose(self.sample_rate or 0, other.sample_rate or 0, rel_tol=SAMPLE_RATE_RTOL)

    def matches(self, other: SensorSpec | None) -> bool:
        """Return whether `other` equals this spec, within the tolerance for sample rates."""
        if other is None or not self.has_same_sample_rate(other):
            return False
        return self == other.model_copy(update={"sample_rate": self.sample_rate})

    def can_read(self, other: SensorSpec) -> bool:
        """Return whether a network built for this spec accepts observations of `other`."""
        both_float = self.dtype.startswith("float") and other.dtype.startswith("float")
        same_shape = (self.shape, self.text) == (other.shape, other.text)
        same_rate = not (self.sample_rate and other.sample_rate) or self.has_same_sample_rate(other)
        return same_shape and (both_float or self.dtype == other.dtype) and same_rate

    def describe(self) -> str:
        """Return the dtype and shape, and any sample rate."""
        return f"{self} at {self.sample_rate:g} Hz" if self.sample_rate else str(self)

    def __str__(self) -> str:
        if self.text:
            return f"text of up to {self.shape[-1]} bytes"
        return f"{self.dtype} {list(self.shape)}"


class DiscreteActions(Spec):
    """A discrete action space from `start` to `start + count - 1`. Agents index it from 0."""

    kind: Literal["discrete"] = "discrete"
    count: int = Field(ge=1)
    start: int = 0


class ContinuousActions(Spec):
    """A continuous action space with bounds `low` and `high`. Agents act in [-1, 1]."""

    kind: Literal["continuous"] = "continuous"
    low: tuple[float, ...]
    high: tuple[float, ...]

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if any(low > high for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError("`low` must not exceed `high` in any dimension")
        return self


ActionSpec = DiscreteActions | ContinuousActions


def check_action_count(actions: ActionSpec) -> None:
    """Raise `SettingError` unless `actions` has 1 to `MAX_ACTIONS` values or dimensions."""
    count = actions.count if isinstance(actions, DiscreteActions) else len(actions.low)
    if not 1 <= count <= MAX_ACTIONS:
        raise SettingError("", f"the world has {count:,} actions. Use 1 to {MAX_ACTIONS:,}.")


def to_action_space(actions: ActionSpec) -> ArraySpace:
    """Return the `Discrete` or float32 `Box` space whose elements are the world `actions`."""
    if isinstance(actions, DiscreteActions):
        low, high = (actions.start,), (actions.start + actions.count - 1,)
        return ArraySpace(kind="discrete", shape=(), dtype="int64", low=low, high=high)
    shape = (len(actions.low),)
    return ArraySpace(kind="box", shape=shape, dtype="float32", low=actions.low, high=actions.high)


def flatten_action_space(space: ActionSpace) -> ActionSpec:
    """Return the spec of the world actions that encode the env actions of `space`.

    Integers with at most 4,096 combinations become one index. Any other space becomes a vector,
    with one score per category of a `Discrete` or `MultiDiscrete` element, where the highest is
    selected, and one dimension per other element, which is rounded if it is an integer.

    Raises:
        InputError: If the integer elements would take more than 4,096 dimensions.
    """
    leaves = list(iter_leaves(space))
    if not any(leaf.is_float for leaf in leaves):
        counts = [count for leaf in leaves for count in leaf.value_counts]
        if space.kind == "discrete" or _has_few_combinations(counts):
            # A lone integer is its own world action, except in MultiDiscrete, which counts from 0.
            is_scalar = len(counts) == 1 and space.kind != "multi_discrete"
            start = int(leaves[0].low[0]) if is_scalar else 0
            return DiscreteActions(count=math.prod(counts), start=start)
    dimension_count = sum(count_dimensions(leaf) for leaf in leaves if not leaf.is_float)
    if dimension_count > MAX_COMBINATIONS:
        raise InputError(
            f"The discrete parts of the action space take {dimension_count:,} dimensions. Use at "
            f"most {MAX_COMBINATIONS:,} combinations or dimensions."
        )
    low: list[float] = []
    high: list[float] = []
    for leaf in leaves:
        if leaf.is_categorical:
            low += [0] * count_dimensions(leaf)
            high += [1] * count_dimensions(leaf)
        else:
            margin = 0 if leaf.is_float else 0.5  # Every integer gets an equally wide interval.
            low += [bound - margin for bound in leaf.low]
            high += [bound + margin for bound in leaf.high]
    return ContinuousActions(low=tuple(low), high=tuple(high))


def _has_few_combinations(counts: list[int]) -> bool:
    product = 1
    # Stops early, because the exact product of a huge space takes minutes.
    return all((product := product * count) <= MAX_COMBINATIONS for count in counts)


class WorldSpec(Spec):
    """A world's sensor specs by name, its action spec, and its env steps per second.

    A world that wraps an env sets `env_actions` to that env's action space, and `actions` to
    `flatten_action_space(env_actions)`. Its policies then return actions in the env's space.
    """

    sensors: dict[str, SensorSpec]
    actions: ActionSpec = Field(discriminator="kind")
    frames_per_second: float | None = None
    env_actions: ActionSpace | None = None

    @model_validator(mode="after")
    def _validate_env_actions(self) -> Self:
        if self.env_actions and flatten_action_space(self.env_actions) != self.actions:
            raise ValueError("`actions` must equal `flatten_action_space(env_actions)`")
        return self

    @property
    def action_space(self) -> ActionSpace:
        """The space of a policy's actions: `env_actions`, or else the equivalent of `actions`."""
        return self.env_actions or to_action_space(self.actions)
