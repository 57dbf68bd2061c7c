"""Detection of stale and impossible timestamps. Times are float64, and NaN means unknown."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from .observation_pipeline import State
from .statuses import BAD_TIMESTAMP, STALE

_MAX_AGE = 2**40


def create_timestamp_state(batch_size: int, modalities: Collection[str]) -> State:
    """Return the state of `batch_size` envs before any timestamp of `modalities`."""
    state = {"clock": torch.full((batch_size,), torch.nan, dtype=torch.float64)}
    for name in modalities:
        state[f"stamp/{name}"] = state["clock"].clone()
        state[f"ahead/{name}"] = torch.zeros(batch_size, dtype=torch.bool)
        for key in ("age", "unstamped"):
            state[f"{key}/{name}"] = torch.zeros(batch_size, dtype=torch.int64)
    return state


def check_timestamps(
    timestamps: Mapping[str, Tensor],
    now: Tensor | None,
    limits: Mapping[str, int],
    frames_per_second: float,
    state: State,
) -> dict[str, dict[int, Tensor]]:
    """Return each modality's fault masks [batch] by status, and update `state` in place.

    An age is the lag behind `now` or the number of calls with an equal timestamp, if larger.

    Args:
        timestamps: Capture times [batch], by modality.
        now: The current time [batch]. Where unknown, it is inferred from `timestamps`.
        limits: The lag or lead in env steps at which a timestamp is a fault, by modality.
        frames_per_second: Env steps per unit of time.
        state: A copy of the previous state.
    """
    names, times = list(timestamps), torch.stack(list(timestamps.values()))
    last = torch.stack([state[f"stamp/{name}"] for name in names])
    counts = torch.stack([state[f"unstamped/{name}"] for name in names])
    limit = counts.new_tensor([[limits[name]] for name in names])
    known = times.isfinite()
    counts = ((counts + 1) * (times == last)).where(known, counts)
    # A timestamp that jumps ahead of another advancing one must not make that one look stale.
    advance = (times - last).where(times > last, torch.inf).amin(dim=0)
    was_ahead = torch.stack([state[f"ahead/{name}"] for name in names])
    leads = times - state["clock"] - advance.where(~was_ahead, 1 / frames_per_second)
    is_ahead = (known & ((leads * frames_per_second).round() >= limit)) | (~known & was_ahead)
    newest = times.where(known & ~is_ahead & (counts < limit), -torch.inf).amax(dim=0)
    newest = newest.where(newest > -torch.inf, torch.nan)
    now = newest if now is None else newest.where(now.isnan(), now)
    lags = ((now - times) * frames_per_second).round().where(known & ~now.isnan(), 0)
    ages = torch.maximum(lags.clamp(0, _MAX_AGE).long(), counts * known)
    in_future = (lags <= -limit) | times.isinf()
    is_stale, is_bad = ages >= limit, in_future | (times < last)
    stamps = times.where(known & ~in_future, last)
    state["clock"] = now.where(now.isfinite(), state["clock"])
    for index, name in enumerate(names):
        state[f"stamp/{name}"], state[f"unstamped/{name}"] = stamps[index], counts[index]
        state[f"age/{name}"], state[f"ahead/{name}"] = ages[index], is_ahead[index]
    return {name: {STALE: is_stale[i], BAD_TIMESTAMP: is_bad[i]} for i, name in enumerate(names)}
