"""Discovery and validation of a set of logs, without loading any sensor data."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import get_args

import numpy as np

from ...config.models import DataConfig
from ...config.specs import SensorSpec, find_shape_error
from ...utils.errors import InputError, suggest_name
from .arrays import MAX_ROWS, LoggedArray, LoggedRecording
from .discovery import Discovery, Readers, find_recordings
from .names import ACTIONS, ENDS, EPISODE, STARTS, STEP, TIME, ArrayNames
from .pairing import compute_median_age
from .timestamps import UNKNOWN, read_times

# Row counts within this ratio imply equal rates: sensors start and stop a few rows apart.
MAX_COUNT_RATIO = 1.05
_SENSOR_DTYPES = get_args(SensorSpec.model_fields["dtype"].annotation)


class LogDataset:
    """The validated recordings under `config.path`.

    `specs` has the spec of each of `sensors` and of the probe: from `declared` (a world's specs)
    if it is there, or else inferred from the logs. `clock` is the sensor whose timestamps define
    the frames, or None. `unused` lists the arrays and files that are not read. `readers` are those
    among the candidates that detected a data set. `found` replaces the search of `config.path`.
    """

    def __init__(
        self,
        config: DataConfig,
        sensors: Collection[str],
        declared: Mapping[str, SensorSpec] | None = None,
        readers: Readers | None = None,
        found: Discovery | None = None,
    ) -> None:
        self.config, self._candidates, self._found = config, readers, found
        try:
            self._load_metadata(sensors, declared or {}, config.probe or "state")
        except InputError:
            if config.probe:
                raise
            # The default probe `state` is optional, so retry without it. Other errors recur.
            self._load_metadata(sensors, declared or {}, None)

    def _load_metadata(
        self, sensors: Collection[str], declared: Mapping[str, SensorSpec], probe: str | None
    ) -> None:
        config = self.config
        names = ArrayNames({*sensors, *filter(None, [probe])}, config.clock, config.actions)
        path = Path(config.path or "")
        logs = self._found or find_recordings(path, names.sensors, self._candidates)
        self.readers = logs.readers
        self.recordings = [LoggedRecording.select_arrays(x, names) for x in logs.recordings]
        self.files = list(dict.fromkeys(file for x in self.recordings for file in x.files))
        probes = self._list_arrays(probe or "")
        if probes and not config.probe and all(array.is_text for array in probes):
            self._load_metadata(sensors, declared, None)
            return
        self.probe = probe if config.probe or probes else None
        unused = {name for x in self.recordings for name in x.names if name not in x.arrays}
        self.unused = sorted(unused) + logs.skipped
        self.specs = {
            name: self._resolve_spec(name, declared.get(name) if name in sensors else None)
            for name in sorted({*sensors, *filter(None, [self.probe])})
        }
        for name in [*config.window, *config.tolerance_of]:
            if name not in self.specs:
                raise InputError(
                    f"data.window or data.tolerance_of names {name!r}, which no modality or "
                    f"probe reads. {suggest_name(name, self.specs)}"
                )
        _check_declarations(filter(None, (self.get_metadata(x, ACTIONS) for x in self.recordings)))
        self._choose_clock([config.clock] if config.clock else self._find_clock_candidates(sensors))

    @property
    def has_actions(self) -> bool:
        """Whether every recording has an actions array and `data.actions` is enabled."""
        return all(self.get_metadata(x, ACTIONS) is not None for x in self.recordings)

    def list_metadata(self, recording: LoggedRecording, role: str) -> list[LoggedArray]:
        """Return the arrays of `recording` that have `role`. Only flags can have several."""
        return [recording.arrays[name] for name in recording.roles.get(role, [])]

    def get_metadata(self, recording: LoggedRecording, role: str) -> LoggedArray | None:
        """Return the timestamp, ID, mask or action array that has `role`, or None."""
        return next(iter(self.list_metadata(recording, role)), None)

    def get_timestamps(self, recording: LoggedRecording, name: str | None) -> LoggedArray | None:
        """Return the array `{name}_time`, or else the shared `time` array, or else None."""
        array = self.get_metadata(recording, f"{name}_time")
        return self.get_metadata(recording, TIME) if array is None else array

    def get_frame_array(self, recording: LoggedRecording) -> LoggedArray:
        """Return an array of `recording` that has one row per frame: the clock, or a sensor."""
        if (clock := self.get_timestamps(recording, self.clock)) is not None:
            return clock
        if self.clock:
            raise InputError(
                f"{recording.file} has no array '{self.clock}_time', which defines the frames. "
                "Add it, or set data.clock to another sensor."
            )
        for name in self.specs:
            if name in recording.arrays:
                return recording.arrays[name]
        raise InputError(
            f"{recording.file} has none of the arrays {list(self.specs)}. Remove it from data.path."
        )

    def get_observation_shape(self, array: LoggedArray) -> tuple[int, ...]:
        """Return the shape of one observation of `array`, after applying `data.window`."""
        shape = list(array.shape[1:])
        if window := self.config.window.get(array.name):
            shape[get_sample_axis(array)] = window
            if problem := find_shape_error(tuple(shape)):
                raise array.make_error(f"yields an observation that {problem}. Reduce data.window.")
        return tuple(shape)

    def count_window_chunks(self, array: LoggedArray) -> int:
        """Return the number of rows of `array` in one observation: 1 without `data.window`."""
        window = self.config.window.get(array.name)
        return math.ceil(window / array.shape[1 + get_sample_axis(array)]) if window else 1

    def _list_arrays(self, name: str) -> list[LoggedArray]:
        return [x.arrays[name] for x in self.recordings if name in x.arrays]

    def _find_clock_candidates(self, sensors: Collection[str]) -> list[str]:
        """Return the lowest-rate `sensors`, or [] if there is a shared `time` array.

        Prefer sensors that have timestamps in every recording, and are neither text nor windowed.
        """

        def get_penalties(name: str) -> tuple[bool, ...]:
            incomplete = not all(f"{name}_time" in x.roles for x in self.recordings)
            return incomplete, self.specs[name].text, name in self.config.window

        ranks = sorted(
            (get_penalties(x), sum(map(len, self._list_arrays(x))), x)
            for x in sensors
            if any(f"{x}_time" in recording.roles for recording in self.recordings)
        )
        if not ranks or any(self.get_metadata(x, TIME) is not None for x in self.recordings):
            return []
        best, min_count, _ = ranks[0]
        return [x for rank, n, x in ranks if rank == best and n <= MAX_COUNT_RATIO * min_count]

    def _choose_clock(self, candidates: list[str]) -> None:
        """Set the valid clock in `candidates` that minimizes the sum of median sample ages."""
        valid = []
        for name in candidates if len(candidates) > 1 else []:
            with suppress(InputError):
                self._set_clock(name)
                valid.append(name)
        if len(valid) > 1:
            longest = max(self.recordings, key=lambda x: len(self.get_frame_array(x)))
            times = {}
            for name in valid:
                [array] = self.list_metadata(longest, f"{name}_time")
                values = read_times(array, self.config.time_unit, None)
                times[name] = np.sort(values[values != UNKNOWN])
            valid.sort(key=lambda x: sum(compute_median_age(t, times[x]) for t in times.values()))
        self._set_clock(next(iter(valid or candidates), None))

    def _set_clock(self, name: str | None) -> None:
        self.clock = name
        for recording in self.recordings:
            self._check_recording(recording)

    def _resolve_spec(self, name: str, declared: SensorSpec | None) -> SensorSpec:
        if not (arrays := self._list_arrays(name)):
            names = {key for recording in self.recordings for key in recording.names}
            hint = f"{suggest_name(name, names)} A modality's `sensor` key selects its array."
            raise InputError(f"{self.config.path} has no array {name!r}. {hint}")
        spec = declared or self._infer_spec(arrays[0])
        source = "the world" if declared else arrays[0].file
        for array in arrays:
            self._check_observations(array, spec, source)
        _check_declarations(arrays)
        return spec

    def _infer_spec(self, array: LoggedArray) -> SensorSpec:
        if array.is_text:
            return SensorSpec(shape=(self.config.text_bytes,), dtype="uint8", text=True)
        dtype = SensorSpec.to_supported_dtype(array.dtype.name)
        if array.dtype.kind == "f":
            dtype = "float32" if array.dtype.itemsize <= 4 else "float64"
        if dtype not in _SENSOR_DTYPES:
            raise array.make_error(f"is {array}. Save it as real numbers or as text.")
        fields = {"shape": self.get_observation_shape(array), "dtype": dtype}
        # uint16 is widened to a signed dtype, so record its bounds explicitly.
        bounds = {"low": 0, "high": 2**16 - 1} if array.dtype.name == "uint16" else {}
        return SensorSpec.model_validate({**fields, **bounds, **array.stream.spec_fields})

    def _check_observations(self, array: LoggedArray, spec: SensorSpec, source: str) -> None:
        def squeeze_shape(shape: tuple[int, ...]) -> list[int]:
            return [size for size in shape if size != 1]

        problem = f"is {array}, but {source} has observations of {spec}."
        if array.is_text:
            if not spec.text or squeeze_shape(array.shape[1:]):
                raise array.make_error(f"{problem} Save it in that format.")
        elif array.dtype.kind not in ("biuf" if spec.dtype.startswith("float") else "biu"):
            raise array.make_error(f"{problem} Save it as {spec.dtype}, on the same scale.")
        elif squeeze_shape(self.get_observation_shape(array)) != squeeze_shape(spec.shape):
            hint = " To join audio chunks, set data.window." if spec.sample_rate else ""
            raise array.make_error(f"{problem} Save one observation per row.{hint}")

    def _check_recording(self, recording: LoggedRecording) -> None:
        frames = self.get_frame_array(recording)
        for name, logged in recording.arrays.items():
            if name not in self.specs:
                logged.check_size()
            elif (chunks := len(frames) * self.count_window_chunks(logged)) > MAX_ROWS:
                raise logged.make_error(
                    f"requires reading {chunks:,} chunks; the limit is {MAX_ROWS:,}. "
                    "Reduce its data.window, or split it into several files."
                )

        def check_column(role: str, reference: LoggedArray, kinds: str, label: str) -> None:
            for array in self.list_metadata(recording, role):
                if array.shape[1:] not in ((), (1,)) or array.dtype.kind not in kinds:
                    raise array.make_error(f"is {array}. Save one {label} per row.")
                if not (role == ENDS and len(array) == len(reference) - 1):
                    _check_length(array, reference, f"Save one {label} per row.")

        for role in (STARTS, ENDS):
            check_column(role, frames, "biuf", "boolean")
        check_column(EPISODE, frames, "iufUS", "episode ID")
        check_column(STEP, frames, "iuf", "step index")
        clock_role = f"{self.clock}_time" if f"{self.clock}_time" in recording.roles else TIME
        check_column(clock_role, frames, "iufmM", "timestamp")
        for name in [*self.specs, ACTIONS]:
            is_sensor = name in self.specs
            array = recording.arrays.get(name) if is_sensor else self.get_metadata(recording, name)
            if array is None:
                continue
            check_column(f"{name}_present", array, "biuf", "boolean")
            check_column(f"{name}_time", array, "iufmM", "timestamp")
            if self.get_metadata(recording, f"{name}_time") is not None:
                continue
            reference = self.get_metadata(recording, TIME) or frames
            if not (name == ACTIONS and len(array) == len(reference) - 1):
                hint = f"Make the lengths equal, or add '{name}_time' to align by timestamp."
                _check_length(array, reference, hint)
            check_column(TIME, reference, "iufmM", "timestamp")


def get_sample_axis(array: LoggedArray) -> int:
    """Return the sample axis of one audio chunk (a row of `array`): its longest axis."""
    if not (chunk := array.shape[1:]):
        raise array.make_error(f"is {array}, but data.window requires one audio chunk per row.")
    return chunk.index(max(chunk))


def _check_declarations(arrays: Iterable[LoggedArray]) -> None:
    """Require one sensor's `arrays` to agree on their element names and sample rate."""
    for first, second in pairwise(arrays):
        for field in ("labels", "spec_fields"):
            expected, actual = getattr(first.stream, field), getattr(second.stream, field)
            if expected and actual and expected != actual:
                raise second.make_error(
                    f"has {actual}, but {first.file} has {expected}. Remove one from data.path."
                )


def _check_length(array: LoggedArray, other: LoggedArray, hint: str) -> None:
    if len(array) != len(other):
        problem = f"has {len(array):,} rows, but {other.name!r} has {len(other):,}."
        raise array.make_error(f"{problem} {hint}")
