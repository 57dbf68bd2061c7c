"""Conversion of logs to pairs, in chunks of a few megabytes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..artifacts.results import LogSummary
from ..config.action_converter import ActionConverter
from ..config.models import DataConfig
from ..config.slices import parse_index
from ..config.specs import DiscreteActions, WorldSpec
from ..data.actions import create_zero_actions
from ..data.logs.arrays import Index, LoggedArray, LoggedRecording
from ..data.logs.dataset import LogDataset, get_sample_axis
from ..data.logs.discovery import Readers
from ..data.logs.names import ACTIONS
from ..data.logs.timeline import Timeline
from ..data.observations import encode_text, validate_observation
from ..data.pairs import Pairs
from ..interfaces.modality import Modality
from ..monitoring.metrics import Callback
from ..monitoring.monitor import SILENT, Monitor
from ..nn.matmul import select_matmul_backend
from ..utils.errors import InputError
from .disk_space import compute_pair_bytes, prepare_pair_storage
from .sentinels import mask_sentinels

CHUNK_ELEMENTS = 2**23
MAX_RATE_RATIO = 1.25
ORIGINS_FILE = "origins.npy"
"""Beside memory-mapped pairs: the recording index and frame index of each."""


@torch.no_grad()
@select_matmul_backend(large=True)
def read_logs(
    modalities: Mapping[str, Modality],
    config: DataConfig,
    world: WorldSpec | None = None,
    *,
    readers: Readers | None = None,
    folder: str | Path | None = None,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> tuple[Pairs, LogSummary]:
    """Read the logs at `config.path` as pairs of `modalities`.

    Args:
        modalities: The modalities whose features are stored, by name.
        config: The path, clock and alignment settings.
        world: If given, observations must match its sensor specs, and actions are converted to
            the agent's action space.
        readers: A recipe's `readers`. By default, any installed reader that detects the format.
        folder: Directory for memory-mapped pairs. If None, they stay in memory.
        monitor: Receives progress, and saves checkpoints.
        callback: Receives each `MetricsEvent`, and stops the stage by returning False.

    Returns:
        The pairs, and a summary of the frames that were read, masked and dropped.

    Raises:
        InputError: If the logs are invalid, or no frame has every modality.
    """
    monitor = monitor.with_callback(callback, "data", None)
    if config.path is None:
        raise InputError("data.path is not set. Set it to a log file or directory.")
    sensors = {modality.sensor_name(name) for name, modality in modalities.items()}
    logs = LogDataset(config, sensors, world.sensors if world else None, readers)
    count = sum(len(logs.get_frame_array(recording)) for recording in logs.recordings)
    probe_size = math.prod(logs.specs[logs.probe].shape) if logs.probe else 0
    required_bytes = count * compute_pair_bytes(modalities, probe_size)
    path, monitor = prepare_pair_storage(folder, monitor, required_bytes, "data.path", "its pairs")
    zero_features = {name: modality.blank_feature() for name, modality in modalities.items()}
    action = create_zero_actions(world.actions) if world else _create_zero_logged_action(logs)
    buffer = Pairs.allocate(max(count, 1), zero_features, action, probe_size, path, monitor.resumes)
    mode: Any = "r+" if monitor.resumes else "w+"
    origins = None
    if path:
        origins = np.lib.format.open_memmap(path / ORIGINS_FILE, mode, np.int64, (len(buffer), 2))
    writer = _PairWriter(logs, modalities, buffer, world, path, origins)
    with monitor.show_progress("data", count) as update_progress:
        for _ in monitor.resumable(writer.has_next_chunk, working=[writer.cursor, writer.summary]):
            writer.write_next_chunk()
            update_progress(writer.summary.frames + writer.summary.dropped)
    summary = writer.summary
    pairs = buffer.truncate(summary.frames, path)
    summary.sentinels = mask_sentinels(
        pairs, modalities, summary.sentinels, monitor, masks_frames=True
    )
    summary.masked = {name: int((~pairs.present[name]).sum()) for name in sorted(modalities)}
    if not pairs.has_all(np.s_[:], modalities).any():
        counts = ", ".join(f"{name} in {mask.sum():,}" for name, mask in pairs.present.items())
        raise InputError(
            f"{config.path}: of {count:,} frames, none has every modality: it has {counts}. Check "
            "the masks, that the times share one clock and unit, and data.tolerance."
        )
    return pairs, writer.finalize_summary()


def find_log_warnings(summary: LogSummary, world: WorldSpec | None) -> Iterator[str]:
    """Yield warnings if `summary` has conflicts, lossy sensors, or a rate unlike `world`'s."""
    for name in summary.conflicts:
        yield (
            f"The logged array {name!r} marks episode boundaries that another array lacks. No "
            "frame stack spans them. If they are not resets, rename or remove the array."
        )
    for name in summary.lossy:
        yield (
            f"Sensor {name!r} is logged as lossy JPEG, so it differs from live observations. "
            "For exact frames, record the data set with jpeg_encoding=False."
        )
    logged, live = summary.frames_per_second, world.frames_per_second if world else None
    if logged and live and max(logged / live, live / logged) > MAX_RATE_RATIO:
        yield (
            f"The logs run at {logged:.4g} Hz and the world at {live:.4g} Hz, so their frame "
            "stacks span different durations. Check data.clock and data.time_unit."
        )


class SensorReader:
    """Reads one logged array as observations, in its sensor's shape and the logged dtype."""

    def __init__(
        self, logs: LogDataset, array: LoggedArray, timeline: Timeline, temp_dir: Path | None
    ) -> None:
        self.array, self._spec = array, logs.specs[array.name]
        self._log_indices = timeline.find_sensor_rows(array)
        self._read = array.open_reader(temp_dir)
        self._window = logs.config.window.get(array.name)

    def read_observations(self, frames: slice | Index) -> tuple[Index, NDArray[Any]]:
        """Return the offsets within `frames` that have an observation, and those observations."""
        present = np.flatnonzero(self._log_indices[frames, 0] >= 0)
        log_indices = self._log_indices[frames][present]
        if not len(present):
            return present, np.zeros((0, *self._spec.shape), self._spec.dtype)
        values = self._read(log_indices.ravel())
        if self.array.is_text:
            values = self._encode_texts(values.ravel())
        elif self._window:
            axis = 1 + get_sample_axis(self.array)
            chunks = values.reshape(*log_indices.shape, *values.shape[1:]).swapaxes(0, 1)
            values = np.concatenate(list(chunks), axis).take(range(-self._window, 0), axis)
        return present, values.reshape(-1, *self._spec.shape)

    def _encode_texts(self, texts: NDArray[Any]) -> NDArray[np.uint8]:
        distinct, inverse = np.unique(texts, return_inverse=True)
        try:
            decoded = [x.decode() if isinstance(x, bytes) else x for x in distinct.tolist()]
            return np.stack([encode_text(self.array.name, self._spec, x) for x in decoded])[inverse]
        except (InputError, UnicodeDecodeError) as error:
            problem = f"is not valid UTF-8 text for its sensor. {error}"
            raise self.array.make_error(problem) from None

    def read_features(self, modality: Modality, frames: slice) -> tuple[Index, NDArray[Any], int]:
        """Return the finite offsets within `frames`, their features, and the sentinel count."""
        present, values = self.read_observations(frames)
        values = values[:, *parse_index(modality.config.slice)]
        if not len(present):
            return present, np.zeros(0), 0
        spec = modality.sensor.model_copy(update={"shape": (len(present), *modality.sensor.shape)})
        try:
            if values.dtype != spec.dtype:
                values = validate_observation(self.array.name, spec, values)
            batch = torch.from_numpy(np.require(values, requirements=["C", "W"]))
            batch = modality.convert_logged(batch)
            sentinel_count = modality.count_sentinels(batch)
            if not (finite := modality.is_recordable(batch)).all():
                present, batch = present[finite.numpy()], batch[finite]
            if not len(present):
                return present, np.zeros(0), sentinel_count
            modality.check(batch)
        except InputError as error:
            raise self.array.make_error(f"does not match its sensor spec. {error}") from None
        return present, modality.features(batch).numpy(), sentinel_count


@dataclass
class _Cursor:
    """The next frame to read. `first_pair` and the mask `included` refer to its recording."""

    recording: int = 0
    frame: int = 0
    first_pair: int = 0
    included: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    periods: list[float] = field(default_factory=list)


type _Readers = dict[str, SensorReader]


@dataclass
class _PairWriter:
    """Fills `pairs` in order, skipping frames that have no modality."""

    logs: LogDataset
    modalities: Mapping[str, Modality]
    pairs: Pairs
    world: WorldSpec | None
    temp_dir: Path | None
    origins: Index | None

    def __post_init__(self) -> None:
        logs, self.cursor = self.logs, _Cursor()
        self._readers: tuple[Timeline, _Readers] | None = None
        self.summary = LogSummary(clock=logs.clock, unused=logs.unused)
        max_size = max(math.prod(spec.shape) for spec in logs.specs.values())
        self._chunk_size = max(CHUNK_ELEMENTS // max_size, 1)

    def has_next_chunk(self) -> bool:
        """Return whether any recording has unread frames."""
        return self.cursor.recording < len(self.logs.recordings)

    def write_next_chunk(self) -> None:
        """Read the next chunk of frames, and append it to the pairs."""
        logs, cursor = self.logs, self.cursor
        recording = logs.recordings[cursor.recording]
        if self._readers is None:
            timeline = Timeline(logs, recording, self.temp_dir)
            arrays = [recording.arrays[name] for name in logs.specs if name in recording.arrays]
            sensors = {x.name: SensorReader(logs, x, timeline, self.temp_dir) for x in arrays}
            self._readers = timeline, sensors
        timeline, sensors = self._readers
        if not cursor.frame:
            cursor.first_pair, cursor.included = self.summary.frames, np.zeros(len(timeline), bool)
        frames = slice(cursor.frame, cursor.frame + self._chunk_size)
        if len(timeline):
            self._add_chunk(sensors, frames, cursor.included[frames])
        self.pairs.release_pages()
        cursor.frame = frames.stop
        if cursor.frame >= len(timeline):
            self._finish_recording(recording, timeline, sensors)
            self._readers, cursor.recording, cursor.frame = None, cursor.recording + 1, 0

    def _finish_recording(
        self, recording: LoggedRecording, timeline: Timeline, sensors: _Readers
    ) -> None:
        logs, pairs, summary = self.logs, self.pairs, self.summary
        first, included = self.cursor.first_pair, self.cursor.included
        starts = (timeline.starts | timeline.gaps | ~np.roll(included, 1))[included]
        pairs.starts[first : summary.frames] = starts
        if self.origins is not None:
            self.origins[first : summary.frames, 0] = self.cursor.recording
            self.origins[first : summary.frames, 1] = np.flatnonzero(included)
        if (actions := logs.get_metadata(recording, ACTIONS)) is not None:
            log_indices = np.where(starts, -1, timeline.find_action_rows(actions)[included])
            if len(valid := np.flatnonzero(log_indices >= 0)):
                shape = pairs.previous_actions.shape[1:]
                values = read_agent_actions(
                    actions, log_indices[valid], self.world, shape, self.temp_dir
                )
                pairs.previous_actions[first + valid] = values
        summary.episodes += int(timeline.starts.sum())
        summary.gaps += int(timeline.gaps.sum())
        summary.dropped += timeline.untimed_count
        lossy = {name for name, sensor in sensors.items() if sensor.array.stream.lossy}
        summary.lossy = sorted({*summary.lossy, *lossy})
        summary.conflicts = sorted({*summary.conflicts, *timeline.conflicts})
        self.cursor.periods += [timeline.period] if timeline.period else []

    def finalize_summary(self) -> LogSummary:
        """Return the summary, with the frame rate set from the median frame period."""
        if self.cursor.periods:
            self.summary.frames_per_second = 1 / float(np.median(self.cursor.periods))
        return self.summary

    def _add_chunk(self, sensors: _Readers, frames: slice, included: NDArray[np.bool_]) -> None:
        pairs, summary, features_by_name = self.pairs, self.summary, {}
        for name, modality in self.modalities.items():
            if sensor := sensors.get(modality.sensor_name(name)):
                features_by_name[name] = sensor.read_features(modality, frames)
                included[features_by_name[name][0]] = True
        pair_indices, count = summary.frames + np.cumsum(included) - 1, int(included.sum())
        for name, (present, features, sentinel_count) in features_by_name.items():
            summary.sentinels[name] = summary.sentinels.get(name, 0) + sentinel_count
            if len(present):
                pairs.features[name][pair_indices[present]] = features
                pairs.present[name][pair_indices[present]] = True
        if pairs.state is not None:
            state = np.full((len(included), pairs.state.shape[1]), np.nan, np.float32)
            if probe := sensors.get(self.logs.probe or ""):
                present, observations = probe.read_observations(frames)
                state[present] = observations.reshape(len(present), state.shape[1])
            pairs.state[pair_indices[included]] = state[included]
        summary.frames += count
        summary.dropped += len(included) - count


def read_agent_actions(
    array: LoggedArray,
    log_indices: Index,
    world: WorldSpec | None,
    shape: tuple[int, ...],
    temp_dir: Path | None,
) -> NDArray[Any]:
    """Return rows of `array` as agent actions of `shape`, or unscaled if `world` is None."""
    spec, hint = world.actions if world else None, "Fix the log, or set data.actions = false."
    converter = ActionConverter(world.env_actions) if world and world.env_actions else None
    size = converter.element_count if converter else math.prod(shape)
    logged_size = math.prod(array.shape[1:])
    if array.dtype.kind not in "biuf" or logged_size not in (size, math.prod(shape)):
        raise array.make_error(f"is {array}, but the action size is {size}. {hint}")
    actions = array.read_all(temp_dir)[log_indices].astype(np.float64)
    if not np.isfinite(actions).all():
        raise array.make_error(f"contains NaN or infinity. {hint}")
    # Rows that have the shape of a world action already are world actions.
    if converter and logged_size == size and array.shape[1:] != shape:
        try:
            actions = converter.encode_elements(actions.reshape(-1, size))
        except InputError as error:
            raise array.make_error(f"has an invalid action: {error}. {hint}") from None
    actions = actions.reshape(-1, *shape)
    if isinstance(spec, DiscreteActions):
        if not np.isin(actions - spec.start, range(spec.count)).all():
            last = spec.start + spec.count - 1
            raise array.make_error(f"has actions outside [{spec.start}, {last}]. {hint}")
        return actions - spec.start
    if spec is None:
        return actions
    low, width = np.array(spec.low), np.subtract(spec.high, spec.low)
    return np.asarray(2 * (actions - low) / np.where(width > 0, width, 1) - 1).clip(-1, 1)


def _create_zero_logged_action(logs: LogDataset) -> torch.Tensor:
    """Return a zero action shaped like the logged ones, which stay unscaled without a world."""
    for recording in logs.recordings:
        if (actions := logs.get_metadata(recording, ACTIONS)) is not None:
            dtype = torch.float32 if actions.dtype.kind == "f" else torch.int64
            return torch.zeros(actions.shape[1:], dtype=dtype)
    return torch.zeros((), dtype=torch.int64)
