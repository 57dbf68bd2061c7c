"""Specs of an env's own action space, which mirror Gymnasium's spaces without importing them."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator


class Spec(BaseModel):
    """An immutable spec that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ArraySpace(Spec):
    """A Gymnasium `Discrete`, `MultiDiscrete`, `MultiBinary` or `Box` action space.

    `low` and `high` are the inclusive bounds of each element, in row-major order.
    """

    kind: Literal["discrete", "multi_discrete", "multi_binary", "box"]
    shape: tuple[PositiveInt, ...]
    dtype: str = Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))$")
    low: tuple[int | float, ...]
    high: tuple[int | float, ...]

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        bounds = zip(self.low, self.high, strict=True)
        if len(self.low) != math.prod(self.shape) or any(low > high for low, high in bounds):
            raise ValueError("each element of `shape` must have bounds with `low` <= `high`")
        return self

    @property
    def is_float(self) -> bool:
        """Whether the elements are continuous."""
        return self.dtype.startswith("float")

    @property
    def is_categorical(self) -> bool:
        """Whether the values of an element are unordered categories."""
        return self.kind in ("discrete", "multi_discrete")

    @property
    def value_counts(self) -> list[int]:
        """The number of values of each element, for an integer `dtype`."""
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]


class TupleSpace(Spec):
    """A Gymnasium `Tuple` action space."""

    kind: Literal["tuple"] = "tuple"
    spaces: tuple[ActionSpace, ...] = Field(min_length=1)


class DictSpace(Spec):
    """A Gymnasium `Dict` action space."""

    kind: Literal["dict"] = "dict"
    spaces: dict[str, ActionSpace] = Field(min_length=1)


type ActionSpace = Annotated[ArraySpace | TupleSpace | DictSpace, Field(discriminator="kind")]
"""An env's own action space."""

TupleSpace.model_rebuild()
DictSpace.model_rebuild()


def iter_leaves(space: ActionSpace) -> Iterator[ArraySpace]:
    """Yield the arrays of `space`, depth first and with the keys of a dict in sorted order."""
    if isinstance(space, ArraySpace):
        yield space
    elif isinstance(space, TupleSpace):
        for subspace in space.spaces:
            yield from iter_leaves(subspace)
    else:
        for key in sorted(space.spaces):
            yield from iter_leaves(space.spaces[key])


def count_dimensions(leaf: ArraySpace) -> int:
    """Return the number of dimensions that encode `leaf` in a continuous world action."""
    return sum(leaf.value_counts) if leaf.is_categorical else len(leaf.low)
