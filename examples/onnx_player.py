"""Run an exported policy with only NumPy and onnxruntime. Copy this file to the target system.

As a script, it replays a recording and prints the action and status of each env step as JSON.
The recording is an .npz file in modalbridge's log format, with one entry per env step.
"""

import argparse
import json
import math
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this as it is imported.
import onnxruntime

DONE_KEYS = ("done", "dones", "terminated", "truncated", "terminals", "timeouts")


class OnnxPlayer:
    """ONNX counterpart of `modalbridge.Policy`: call `reset` per episode and `act` per env step."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Threading overhead dominates at batch size 1.
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.about = json.loads(self._session.get_modelmeta().custom_metadata_map["modalbridge"])
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._default_inputs = {node.name: _make_input(node) for node in self._session.get_inputs()}
        self.reset()

    def reset(self) -> None:
        """Clear the recurrent state and the modality statuses before an episode."""
        self.status: dict[str, str] = {}
        self._state: dict[str, NDArray[Any]] = {}

    def act(
        self,
        readings: Mapping[str, ArrayLike | None],
        timestamps: Mapping[str, float | None] | None = None,
        now: float | None = None,
    ) -> Any:
        """Return the env's action, or None if no sensor is usable and there is no safe action.

        Args:
            readings: Observations by sensor name, each with its sensor's shape, or None if absent.
            timestamps: Capture times by sensor name, in seconds. If the model has no frame rate,
                only `int` env step counts are accepted.
            now: The current time on the same clock. By default, the newest timestamp.

        Raises:
            ValueError: If a sensor name is unknown, an integer sensor gets finite floats, or
                seconds cannot be converted to env steps.
        """
        timestamps, known = timestamps or {}, [*self.about["sensors"]]
        for sensor in (*readings, *timestamps):
            if sensor not in known and sensor not in self.about["ignored_sensors"]:
                raise ValueError(f"Unknown sensor {sensor!r}. The model reads {known}.")
        feed = self._default_inputs | self._state | {"now": self._to_time_batch(now)}
        faults = {}
        for sensor, spec in self.about["sensors"].items():
            if (observation := readings.get(sensor)) is None:
                continue
            if isinstance(observation, str | bytes):
                text = observation.encode() if isinstance(observation, str) else observation
                observation = np.frombuffer(text.ljust(spec["shape"][0], b"\0"), np.uint8)
            batch, dtype = np.asarray(observation)[None], np.dtype(spec["dtype"])
            if fault := _find_cast_fault(sensor, batch, dtype):
                faults[sensor] = fault
                continue
            feed[f"reading/{sensor}"] = batch.astype(dtype, copy=False)
            feed[f"present/{sensor}"] = np.array([True])
            feed[f"timestamp/{sensor}"] = self._to_time_batch(timestamps.get(sensor))
        outputs = dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        self._state = {name: outputs[f"next_{name}"] for name in feed if name.startswith("state/")}
        statuses = self.about["statuses"]
        self.status = {
            name: faults.get(sensor, statuses[outputs[f"status/{name}"][0]])
            for name, sensor in self.about["modalities"].items()
        }
        if outputs["usable"][0] or self.about["fallback"]["safe_action"] is not None:
            return decode_action(outputs["action"][0], self.about)
        return None

    def _to_time_batch(self, time: float | None) -> NDArray[np.float64]:
        batch = np.array([time], np.float64)  # None becomes NaN.
        is_step_count = isinstance(time, int | np.integer) and abs(time) < 10**9
        if self.about["frames_per_second"] or is_step_count or not np.isfinite(batch[0]):
            return batch
        raise ValueError(
            f"Cannot convert the timestamp {time} from seconds, because the model has no frame "
            "rate. Set world.frames_per_second in the recipe, or pass `int` env step counts."
        )


def _find_cast_fault(sensor: str, batch: NDArray[Any], dtype: np.dtype[Any]) -> str | None:
    """Return the status of an observation `batch` that `dtype` cannot hold, or else None."""
    if dtype.kind == "f" or batch.dtype == dtype:
        return None
    if not np.isfinite(batch).all():
        return "not finite"
    if batch.dtype.kind in "bf":
        raise ValueError(f"Sensor {sensor!r} has {batch.dtype} values. Pass them as {dtype}.")
    return "out of range" if (batch.astype(dtype) != batch).any() else None


def decode_action(action: NDArray[Any], metadata: Mapping[str, Any]) -> Any:
    """Convert one row of the model's `action` output to an element of the env's action space."""
    space, is_index = metadata["action_space"], metadata["actions"]["kind"] == "discrete"
    if not is_index:
        return _build_action(space, iter(action.tolist()), is_index)
    index, offsets = int(action) - metadata["actions"]["start"], []
    for count in reversed(_list_value_counts(space)):  # The last element varies fastest.
        index, offset = divmod(index, count)
        offsets.append(offset)
    return _build_action(space, reversed(offsets), is_index)


def _list_value_counts(space: Mapping[str, Any]) -> list[int]:
    if "spaces" not in space:
        return [high - low + 1 for low, high in zip(space["low"], space["high"], strict=True)]
    parts = space["spaces"]
    ordered = parts if space["kind"] == "tuple" else [parts[key] for key in sorted(parts)]
    return [count for part in ordered for count in _list_value_counts(part)]


def _build_action(space: Mapping[str, Any], values: Iterator[Any], is_index: bool) -> Any:
    """Build an action of `space` from `values`: its elements' offsets, or a vector's dimensions."""
    if space["kind"] == "tuple":
        return tuple(_build_action(part, values, is_index) for part in space["spaces"])
    if space["kind"] == "dict":
        return {k: _build_action(x, values, is_index) for k, x in sorted(space["spaces"].items())}
    elements = []
    for low, high in zip(space["low"], space["high"], strict=True):
        if is_index:
            value = low + next(values)
        elif space["kind"] in ("discrete", "multi_discrete"):
            value = low + int(np.argmax(list(islice(values, high - low + 1))))
        else:
            value = next(values) if space["dtype"].startswith("float") else round(next(values))
        elements.append(min(max(value, low), high))
    if space["kind"] == "discrete":
        return elements[0]
    return np.array(elements, space["dtype"]).reshape(space["shape"])


def _make_input(tensor: onnxruntime.NodeArg) -> NDArray[Any]:
    """Return a default batch of size 1: an absent sensor, a NaN timestamp or a zero state."""
    dtype = tensor.type.removeprefix("tensor(").removesuffix(")")
    value = math.nan if tensor.name.startswith("timestamp/") else 0
    return np.full((1, *tensor.shape[1:]), value, "float32" if dtype == "float" else dtype)


def _load_columns(
    recording: Mapping[str, NDArray[Any]], sensors: list[str]
) -> dict[str, NDArray[Any]]:
    """Return the sensor and metadata arrays of `recording`, with times in seconds."""
    time_keys = ["time", *(f"{name}_time" for name in sensors)]
    mask_keys = [f"{name}_present" for name in sensors]
    metadata_keys = [*time_keys, "episode", "episode_starts", *DONE_KEYS, *mask_keys]
    columns = {name: recording[name].ravel() for name in metadata_keys if name in recording}
    for name in columns.keys() & time_keys:
        if columns[name].dtype.kind in "mM":
            columns[name] = columns[name].astype("m8[ns]") / np.timedelta64(1, "s")
        elif columns[name].dtype.kind != "f":
            raise ValueError(f"The unit of {name!r} is ambiguous. Save it as float seconds.")
    columns |= {name: recording[name] for name in sensors}
    lengths = {name: len(array) for name, array in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arrays differ in length: {lengths}. Save one entry per step.")
    return columns


def _find_episode_starts(columns: Mapping[str, NDArray[Any]], count: int) -> NDArray[np.bool_]:
    starts = np.arange(count) == 0
    if (episodes := columns.get("episode")) is not None:
        starts[1:] = episodes[1:] != episodes[:-1]
        if starts.sum() > len(np.unique(episodes)):
            raise ValueError("The episodes are interleaved. Sort the arrays by 'episode'.")
    else:
        for name in columns.keys() & {"episode_starts", *DONE_KEYS}:
            starts |= np.roll(columns[name] != 0, name in DONE_KEYS)
    if "time" in columns and (np.diff(columns["time"])[~starts[1:]] < 0).any():
        raise ValueError("'time' decreases within an episode. Sort by 'time', or add 'episode'.")
    return np.asarray(starts)


def replay(player: OnnxPlayer, recording: Mapping[str, NDArray[Any]]) -> Iterator[dict[str, Any]]:
    """Run `player` on `recording`, and yield the action and status of each env step."""
    if not (sensors := [name for name in player.about["sensors"] if name in recording]):
        raise ValueError(f"No sensor array found. Add one of {list(player.about['sensors'])}.")
    columns = _load_columns(recording, sensors)
    for index, start in enumerate(_find_episode_starts(columns, len(columns[sensors[0]]))):
        if start:
            player.reset()
        frame = {name: values[index] for name, values in columns.items()}
        now = frame.get("time", math.nan)
        action = player.act(
            {name: frame[name] for name in sensors if frame.get(f"{name}_present", True)},
            {name: frame.get(f"{name}_time", now) for name in sensors},
            now,
        )
        yield {"action": action, "status": player.status}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="An ONNX file from `modalbridge export`.")
    parser.add_argument("recordings", nargs="+", metavar="recording.npz")
    arguments = parser.parse_args()
    player = OnnxPlayer(arguments.model)
    for path in arguments.recordings:
        try:
            with np.load(path) as recording:
                for result in replay(player, recording):
                    print(json.dumps(result, default=np.ndarray.tolist))
        except ValueError as error:
            parser.error(f"{path}: {error}")
