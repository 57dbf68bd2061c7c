"""A bag's topics and fields as streams, whose messages are deserialized on demand."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rosbags.serde import SerdeError

import modalbridge as mb

from . import METADATA_FILE, RosConfig
from .bags import Bag
from .clock import Times, compute_message_times
from .conversions import convert_value, get_type_name, list_labels, select_field
from .joint_states import JOINT_FIELDS, merge_joint_states
from .message_types import ConversionError

ACTIONS = "actions"


class StreamFactory:
    """Creates the recordings of one data set, with the streams in `sensors` or else all.

    Attributes:
        skipped: The topics that cannot be converted, if all streams are listed.
    """

    def __init__(self, config: RosConfig, sensors: Collection[str]) -> None:
        self._config, self._sensors = config, sensors
        self.skipped: set[str] = set()

    def create_recording(self, bag: Bag) -> mb.Recording:
        """Return `bag` as one episode."""
        times = {name: topic.times for name, topic in bag.topics.items()}
        times = compute_message_times(bag.topics) if self._config.header_stamps else times
        selections = {x: [x] for x in [*bag.topics, *self._sensors] if _find_topic(bag, x)}
        if actions := self._select_actions(bag):
            selections[ACTIONS] = actions
            # As a sensor, their topic would reveal the actions. Joint positions would not.
            topic = _find_topic(bag, actions[0])
            has_joints = any(x.name.endswith("/JointState") for x in bag.topics[topic].types)
            is_separate = has_joints and actions[0].endswith((".velocity", ".effort"))
            if topic not in self._sensors and not is_separate:
                del selections[topic]
        streams: dict[str, mb.Stream | Callable[[], mb.Stream]] = {}
        for name, selectors in selections.items():
            topic = _find_topic(bag, selectors[0])
            source = _Source(bag, topic, [x.removeprefix(topic) for x in selectors], times[topic])
            if self._sensors or name == ACTIONS:
                streams[name] = source.load_stream
                continue
            try:
                streams[name] = source.create_stream()
            except ConversionError:
                self.skipped.add(f"topic {name} ({min(x.name for x in bag.topics[topic].types)})")
        files = [file.path for file in bag.files]
        files += [bag.path / METADATA_FILE] if bag.path.is_dir() else []
        return mb.Recording(str(bag.path), streams, files, metadata=[ACTIONS])

    def _select_actions(self, bag: Bag) -> list[str]:
        if (actions := self._config.actions) is None:
            topics = [topic for topic in bag.topics if topic.rpartition("/")[2] == "cmd_vel"]
            return topics if len(topics) == 1 else []
        selectors = [actions] if isinstance(actions, str) else actions
        for selector in selectors:
            if not _find_topic(bag, selector):
                hint = mb.suggest_name(selector.partition(".")[0], bag.topics)
                raise mb.InputError(
                    f"{bag.path} has no topic for reader.actions={selector!r}. {hint}"
                )
        if len({_find_topic(bag, selector) for selector in selectors}) > 1:
            raise mb.InputError(f"reader.actions={actions} must be fields of one topic.")
        return selectors


def _find_topic(bag: Bag, selector: str) -> str:
    """Return the topic of `selector`, which is TOPIC or TOPIC.FIELD, or "" if `bag` lacks it."""
    return max((x for x in bag.topics if f"{selector}.".startswith(f"{x}.")), key=len, default="")


class _Source:
    """The concatenated `fields`, such as "" or ".linear.x", of the messages of `topic`."""

    def __init__(self, bag: Bag, topic: str, fields: Sequence[str], times: Times) -> None:
        self._bag, self._topic, self._fields, self._times = bag, topic, fields, times

    def load_stream(self) -> mb.Stream:
        """Return the stream, or raise `InputError`."""
        with self._wrap_conversion_errors():
            return self.create_stream()

    def create_stream(self) -> mb.Stream:
        """Return the stream, whose shape is the first message's, or raise `ConversionError`."""
        if len(types := sorted({x.name for x in self._bag.topics[self._topic].types})) > 1:
            raise ConversionError(f"has several types: {types}. Record them on separate topics.")
        first = next(self._iter_messages())
        if get_type_name(first) == "JointState" and set(self._fields) <= JOINT_FIELDS.keys():
            return self._create_joint_stream()
        values = [select_field(first, field) for field in self._fields]
        row = self._convert_message(first, values)
        labels = [
            label
            for field, value in zip(self._fields, values, strict=True)
            for label in list_labels(value) or [field[1:]]
        ]
        return mb.Stream(
            (len(self._times), *row.shape),
            row.dtype,
            partial(self._open_reader, row.shape),
            timestamps=self._times.astype("datetime64[ns]"),
            labels=labels if row.shape == (len(labels),) and all(labels) else (),
        )

    def _create_joint_stream(self) -> mb.Stream:
        if len(self._fields) > 1:
            raise ConversionError("is a JointState, so select only one of its fields.")

        def load_rows() -> tuple[list[str], Times, NDArray[np.float64]]:
            field = JOINT_FIELDS[self._fields[0]]
            return merge_joint_states(self._iter_messages(), self._times, field)

        # The rows are loaded again on `open`, so that only one bag's are in memory.
        names, indices, rows = load_rows()
        return mb.Stream(
            rows.shape,
            rows.dtype,
            lambda _: load_rows()[2].__getitem__,
            timestamps=self._times[indices].astype("datetime64[ns]"),
            labels=names,
        )

    def _open_reader(self, shape: tuple[int, ...], _scratch_dir: Path | None) -> mb.RowReader:
        first = next(self._iter_messages())
        first_values = [select_field(first, field) for field in self._fields]
        messages, position = self._bag.iter_messages(self._topic), 0

        def read_row(index: int) -> NDArray[Any]:
            nonlocal messages, position
            if index < position:
                messages, position = self._bag.iter_messages(self._topic), 0
            message_type, data = next(islice(messages, index - position, None))
            position = index + 1
            row = self._convert_message(message_type.deserialize(data), first_values)
            if row.shape != shape:
                raise ConversionError(
                    f"has the shape {list(row.shape)} in message {index}, but {list(shape)} in "
                    "the first. Select a field of fixed size."
                )
            return row

        def read_rows(indices: NDArray[np.int64]) -> NDArray[Any]:
            with self._wrap_read_errors(), self._wrap_conversion_errors():
                return np.stack([read_row(index) for index in indices.tolist()])

        return read_rows

    def _convert_message(self, message: Any, first_values: Sequence[Any]) -> NDArray[Any]:
        pairs = zip(self._fields, first_values, strict=True)
        parts = [convert_value(select_field(message, field), first) for field, first in pairs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None)

    def _iter_messages(self) -> Iterator[Any]:
        for message_type, data in self._bag.iter_messages(self._topic):
            with self._wrap_read_errors():
                message = message_type.deserialize(data)
            yield message

    def _wrap_read_errors(self) -> Any:
        return mb.wrap_read_errors(self._bag.path, self._topic, (SerdeError,))

    @contextmanager
    def _wrap_conversion_errors(self) -> Iterator[None]:
        try:
            yield
        except ConversionError as error:
            selectors = ", ".join(self._topic + field for field in self._fields)
            raise mb.InputError(f"{self._bag.path}: {selectors} {error}") from None
