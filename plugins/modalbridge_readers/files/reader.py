"""Combines the files of each episode into a recording with one clock."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import modalbridge as mb

from . import FilesConfig
from .csv_rows import MissingHeaderError
from .layout import Source, find_episodes
from .media import TimedStream, open_audio, open_images, open_video, snap_frame_times
from .table_streams import ACTIONS, TableFile, TableSchema

# The first of several files with one stem gets it as its sensor name.
_KIND_ORDER = ("video", "images", "audio", "table")


class FilesReader(mb.DatasetReader):
    """Lists one recording per episode. A sensor is a file, an image directory or some columns."""

    config: FilesConfig

    def list_recordings(self, sensors: Collection[str]) -> list[mb.Recording]:
        """Return the episodes in natural order. Tables are parsed, but media are not decoded."""
        mb.require_extra("files", "dateutil")
        layout = find_episodes(self.path, self.config.episodes)
        self.skipped = [file.relative_to(self.path).as_posix() for file in layout.skipped]
        self._sensors, self._tables = sensors, dict[Path, TableFile]()
        # An episode's file names may differ from the first episode's in letter case.
        self._names = {sensor.casefold(): sensor for sensor in sensors}
        episodes = {path: self._rename_sources(x) for path, x in layout.episodes.items()}
        is_only_source = all(len(sources) == 1 for sources in episodes.values())
        tables = defaultdict[str, list[TableFile]](list)
        for source in (source for sources in episodes.values() for source in sources):
            if source.kind != "table":
                continue
            try:
                self._tables[source.files[0]] = table = TableFile(source.files[0], self.config)
                tables[source.name].append(table)
            except MissingHeaderError:
                if self._is_required(source.name) or is_only_source:
                    raise
                self.skipped.append(f"{source.files[0].relative_to(self.path)} (no header row)")
        self._schemas = {
            name: TableSchema(name, files, sensors, is_only_source)
            for name, files in tables.items()
        }
        return [self._create_recording(path, sources) for path, sources in episodes.items()]

    def _is_required(self, table_name: str) -> bool:
        """Return whether the table holds actions, a sensor, or a sensor's frame times."""
        stem = table_name.casefold().removesuffix(".csv")
        names = [ACTIONS, "action", *self._sensors]
        return any(f"{name.casefold()}.".startswith(f"{stem}.") for name in names)

    def _rename_sources(self, sources: Sequence[Source]) -> list[Source]:
        """Spell each name as elsewhere, and add the suffix if a later kind of file has it too."""
        renamed: dict[str, Source] = {}
        for source in sorted(sources, key=lambda x: _KIND_ORDER.index(x.kind)):
            name = source.name
            name += source.files[0].suffix.casefold() if name.casefold() in renamed else ""
            name = self._names.setdefault(name.casefold(), name)
            renamed[name.casefold()] = replace(source, name=name)
        return list(renamed.values())

    def _create_recording(self, location: Path, sources: Sequence[Source]) -> mb.Recording:
        streams: dict[str, TimedStream] = {}
        metadata, unused = [ACTIONS], set[str]()
        tables = {x.name: self._tables[x.files[0]] for x in sources if x.files[0] in self._tables}
        for name, table in tables.items():
            schema = self._schemas[name]
            for key, selection in schema.streams.items():
                if key in streams and key == ACTIONS:
                    raise mb.InputError(
                        f"{table.path} and {streams[key][0].files[0]} both have actions. Rename "
                        "the columns of one."
                    )
                stream = table.create_stream(*selection)
                if key == ACTIONS:  # A modality masks NaN itself.
                    stream = replace(stream, present=table.find_complete_rows(selection[0]))
                streams.setdefault(key, (stream, table.times))
            metadata += schema.markers
        for source in (source for source in sources if source.kind != "table"):
            if self._sensors and source.name not in self._sensors:
                unused.add(source.name)
            else:
                streams[source.name] = self._open_media(source, tables)
        timed = self._assign_timestamps(streams, metadata)
        table_times = [timed[x].timestamps for name in tables for x in self._schemas[name].streams]
        for source in sources:
            if source.kind in ("video", "images") and source.name in timed:
                timed[source.name] = snap_frame_times(timed[source.name], table_times)
        for name in metadata[1:]:
            # An episode marker has one row per step, so its table's times define the steps.
            if (timestamps := timed[name].timestamps) is not None:
                timed.setdefault("time", mb.Stream.from_array(timestamps))
                timed[name] = replace(timed[name], timestamps=None)
        lazy = {x.name: partial(self._open_unused, x, tables) for x in sources if x.name in unused}
        files = [table.path for table in tables.values()]
        return mb.Recording(str(location), timed | lazy, files, [*metadata, "time"])

    def _open_media(self, source: Source, tables: Mapping[str, TableFile]) -> TimedStream:
        if source.kind == "audio":
            return open_audio(source.files[0])
        if source.kind == "video":
            stream, times = open_video(source.files[0])
        else:
            stream, times = open_images(source.files, self.config.image_rate)
        # A table of the same name, such as cam.csv beside cam.mp4, may list the frames' times.
        table = tables.get(f"{source.name}.csv")
        has_frame_times = table and table.times and table.row_count == stream.shape[0]
        return stream, table.times if table and has_frame_times else times

    def _open_unused(self, source: Source, tables: Mapping[str, TableFile]) -> mb.Stream:
        """Open a source that no modality reads, which `data.clock` may name."""
        name = source.name
        return self._assign_timestamps({name: self._open_media(source, tables)}, [])[name]

    def _assign_timestamps(
        self, streams: Mapping[str, TimedStream], metadata: Collection[str]
    ) -> dict[str, mb.Stream]:
        """Set each stream's timestamps, after checking that those in use share one clock."""
        clocks: dict[str, Path] = {}
        result = {}
        for name, (stream, times) in streams.items():
            values = None if times is None else times.values
            if values is not None and self.config.align_starts:
                is_audio = "sample_rate" in stream.spec_fields  # Its rows are timed at their end.
                values = values if is_audio else values - values.min()
            elif times and (not self._sensors or name in self._sensors or name in metadata):
                clocks.setdefault(times.clock, stream.files[0])
            result[name] = replace(stream, timestamps=values)
        if len(clocks) > 1:
            (clock, file), (other_clock, other_file), *_ = clocks.items()
            raise mb.InputError(
                f"{file} is in {clock}, but {other_file} is in {other_clock}, so they cannot be "
                "aligned. Save them on one clock. If they start at the same instant, set "
                "reader.align_starts = true."
            )
        return result
