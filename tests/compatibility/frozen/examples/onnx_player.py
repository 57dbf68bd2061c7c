"""Drives an exported policy with NumPy and onnxruntime alone. Copy this file to your robot.

Run as a script, it replays a recording and prints each frame's action and status as JSON.
The recording is an .npz file in the format of modalbridge's logs, with one row for each frame.
"""

import argparse
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this as it is imported.
import onnxruntime

ENDS = ("done", "dones", "terminated", "truncated", "terminals", "timeouts")


class OnnxPlayer:
    """Like `modalbridge.Policy`: `reset` before each episode, and `act` once for each frame."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # One small row is not worth waking other threads for.
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.about = json.loads(self._session.get_modelmeta().custom_metadata_map["modalbridge"])
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._blank = {each.name: _blank(each) for each in self._session.get_inputs()}
        self.reset()

    def reset(self) -> None:
        self.status: dict[str, str] = {}
        self._state: dict[str, NDArray[Any]] = {}

    def act(
        self,
        readings: Mapping[str, ArrayLike | None],
        timestamps: Mapping[str, float] | None = None,
        now: float = math.nan,
    ) -> Any:
        """The action, or None if no sensor is usable and the policy has no safe action.

        Readings must have their sensor's shape. onnxruntime refuses floats for an integer sensor.
        """
        feed = self._blank | self._state | {"now": np.array([now], np.float64)}
        for sensor, spec in self.about["sensors"].items():
            if (reading := readings.get(sensor)) is None:
                continue
            if isinstance(reading, str | bytes):
                text = reading.encode() if isinstance(reading, str) else reading
                reading = np.frombuffer(text.ljust(spec["shape"][0], b"\0"), np.uint8)
            row, dtype = np.asarray(reading)[None], np.dtype(spec["dtype"])
            fits = dtype.kind == "f" or np.can_cast(row.dtype, dtype)
            stamp = (timestamps or {}).get(sensor, math.nan)
            feed[f"reading/{sensor}"] = row.astype(dtype, copy=False) if fits else row
            feed[f"present/{sensor}"] = np.array([True])
            feed[f"timestamp/{sensor}"] = np.array([stamp], np.float64)
        out = dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        self._state = {name: out[f"next_{name}"] for name in feed if name.startswith("state/")}
        statuses = self.about["statuses"]
        self.status = {m: statuses[out[f"status/{m}"][0]] for m in self.about["modalities"]}
        if out["usable"][0] or self.about["fallback"]["safe_action"] is not None:
            return out["action"][0]
        return None


def _blank(tensor: onnxruntime.NodeArg) -> NDArray[Any]:
    """One row: a sensor that is absent, a time that is unknown, or the start of an episode."""
    kind = tensor.type.removeprefix("tensor(").removesuffix(")")
    value = math.nan if tensor.name.startswith("timestamp/") else 0
    return np.full((1, *tensor.shape[1:]), value, "float32" if kind == "float" else kind)


def _columns(recording: Mapping[str, NDArray[Any]], sensors: list[str]) -> dict[str, NDArray[Any]]:
    """The arrays that a replay reads, with times in seconds."""
    times = ["time", *(f"{name}_time" for name in sensors)]
    marks = [*times, "episode", "episode_starts", *ENDS, *(f"{name}_present" for name in sensors)]
    columns = {name: recording[name].ravel() for name in marks if name in recording}
    for name in columns.keys() & times:
        if columns[name].dtype.kind in "mM":
            columns[name] = columns[name].astype("m8[ns]") / np.timedelta64(1, "s")
        elif columns[name].dtype.kind != "f":
            raise ValueError(f"The unit of {name!r} is unclear. Save it as seconds, in floats.")
    columns |= {name: recording[name] for name in sensors}
    if len(set((rows := {name: len(each) for name, each in columns.items()}).values())) > 1:
        raise ValueError(f"The arrays differ in length: {rows}. Give one row for each frame.")
    return columns


def _starts(columns: Mapping[str, NDArray[Any]], count: int) -> NDArray[np.bool_]:
    starts = np.arange(count) == 0
    if (episodes := columns.get("episode")) is not None:
        starts[1:] = episodes[1:] != episodes[:-1]
        if starts.sum() > len(np.unique(episodes)):
            raise ValueError("The episodes are interleaved. Sort the rows by 'episode'.")
    else:
        for name in columns.keys() & {"episode_starts", *ENDS}:
            starts |= np.roll(columns[name] != 0, name in ENDS)
    if "time" in columns and (np.diff(columns["time"])[~starts[1:]] < 0).any():
        raise ValueError("'time' goes back within an episode. Sort the rows, or add 'episode'.")
    return np.asarray(starts)


def replay(player: OnnxPlayer, recording: Mapping[str, NDArray[Any]]) -> Iterator[dict[str, Any]]:
    if not (sensors := [name for name in player.about["sensors"] if name in recording]):
        raise ValueError(f"It has no sensor. Add one of {list(player.about['sensors'])}.")
    columns = _columns(recording, sensors)
    for index, start in enumerate(_starts(columns, len(columns[sensors[0]]))):
        if start:
            player.reset()
        frame = {name: values[index] for name, values in columns.items()}
        now = frame.get("time", math.nan)
        action = player.act(
            {name: frame[name] for name in sensors if frame.get(f"{name}_present", True)},
            {name: frame.get(f"{name}_time", now) for name in sensors},
            now,
        )
        yield {"action": None if action is None else action.tolist(), "status": player.status}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A file from `modalbridge export`.")
    parser.add_argument("recordings", nargs="+", metavar="recording.npz")
    arguments = parser.parse_args()
    player = OnnxPlayer(arguments.model)
    for path in arguments.recordings:
        try:
            with np.load(path) as recording:
                for line in replay(player, recording):
                    print(json.dumps(line))
        except ValueError as error:
            parser.error(f"{path}: {error}")
