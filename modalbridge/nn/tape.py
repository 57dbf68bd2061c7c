"""Tracing of a function's torch kernels, for replay without Python overhead.

The private torch APIs that it needs are in `_tape_guard` and `_tape_recorder`, which load lazily.
"""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from functools import cache
from inspect import ismethod
from itertools import count
from typing import Any

import torch
from torch import Tensor

BREAK_EVEN_CALLS = 40
"""Approximate number of replays that amortizes the cost of one recording."""

MAX_SIGNATURES = 64


def taped[**P, R](
    function: Callable[P, R],
    calls: int | None = None,
    *,
    watch: Sequence[object] = (),
    ignore: Collection[str] = (),
    returns_items: bool = False,
) -> Callable[P, R]:
    """Wrap `function` so that it is traced once per call signature and replayed after that.

    Returns `function` itself unless `can_tape(function, *watch)`. A signature is the shape, dtype
    and device of each tensor argument and the value of every other argument. A replay runs the same
    kernels, including backward passes and sampling, produces equal results and releases the GIL.

    `function` may depend only on its arguments, on `watch` and on tensors that are updated in
    place, and may modify only the latter. Do not backpropagate through its results. It runs eagerly
    if it reads a data-dependent value or shape, uses a `torch.optim` optimizer or scheduler, or is
    called under autocast, which it should enter itself.

    Args:
        calls: Expected number of calls. If it exceeds `BREAK_EVEN_CALLS`, tracing starts at the
            first call; otherwise it starts after `BREAK_EVEN_CALLS` calls.
        watch: Objects that `function` reads, by default a method's own object. A change to an
            attribute, hook or `requires_grad` flag in them discards the traces, and the next
            `BREAK_EVEN_CALLS` calls run eagerly.
        ignore: Names of attributes in `watch` that do not affect `function`.
        returns_items: Whether `function` only returns each float that it reads with
            `Tensor.item()`, and computes nothing from it. Such reads then permit tracing.
    """
    watch = watch or ([function.__self__] if ismethod(function) else [])
    if not can_tape(*(roots := (function, *watch))):
        return function
    from . import _tape_guard, _tape_recorder  # noqa: PLC0415

    countdown = count(0 if calls and calls > BREAK_EVEN_CALLS else BREAK_EVEN_CALLS, -1)
    tapes: dict[object, Callable[[Sequence[Tensor]], R] | None] = {}
    guard = _tape_guard.Guard((), ignore)

    def wrapper(*args: Any, **kwargs: Any) -> R:
        nonlocal countdown, guard
        if tapes and guard.has_changed():
            tapes.clear()
            countdown = count(BREAK_EVEN_CALLS, -1)
        signature, tensors = _tape_recorder.get_signature((args, kwargs))
        if replay := tapes.get(signature):
            return replay([x.contiguous() for x in tensors])
        is_new = signature and signature not in tapes and len(tapes) < MAX_SIGNATURES
        if is_new and next(countdown) <= 0:
            tapes[signature], guard = None, _tape_guard.Guard(roots, ignore)
            if can_tape(*roots):
                result, tapes[signature] = _tape_recorder.record_call(
                    function, args, kwargs, returns_items
                )
                guard = _tape_guard.Guard(roots, ignore)  # The call may have set attributes.
                return result
        args, kwargs = _tape_recorder.map_tensors(Tensor.contiguous, (args, kwargs))
        return function(*args, **kwargs)

    return wrapper


def can_tape(*objects: object) -> bool:
    """Return whether `objects` (networks, agents, configs or functions) are safe to trace.

    They and their attributes must have no hooks, and use only classes and functions from torch,
    modalbridge or a package that sets `TAPE_SAFE`. A trace would silently freeze a Python counter
    or a NumPy random sample, and skip hooks. Always False if MODALBRIDGE_TAPE is 0.
    """
    is_safe = os.environ.get("MODALBRIDGE_TAPE") != "0" and _load_safety_check()
    return bool(is_safe and is_safe(objects))


@cache
def _load_safety_check() -> Callable[[Sequence[object]], bool] | None:
    """Return `_tape_guard.is_safe`, or log a warning if this torch cannot replay a small trace."""
    try:
        from . import _tape_guard, _tape_recorder  # noqa: PLC0415

        _tape_guard.is_safe(probe := [torch.nn.PReLU(device="cpu")])
        _tape_guard.Guard(probe, ()).has_changed()
        _tape_recorder.check_replay()
    except Exception as error:
        logging.getLogger(__name__).warning(
            f"Tracing is unavailable with torch {torch.__version__} ({error!r}). Training runs "
            "eagerly, which is slower but does not change the results."
        )
        return None
    return _tape_guard.is_safe
