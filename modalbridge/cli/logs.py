"""The command that inspects logs."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

import modalbridge as mb

from ..utils.text import escape_unprintable, pluralize
from .shared import parse_overrides, print_rows

if TYPE_CHECKING:
    from ..inspection.streams import StreamSummary

MAX_LISTED_NAMES = 12


def inspect_logs(
    path: Annotated[str, Argument(metavar="PATH", help="A data set, or a directory of them.")],
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="A key of [data] or [reader]: data.time_unit=ms."
        ),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="The recipe's path. Default: a new NAME.toml.")
    ] = None,
    no_recipe: Annotated[bool, Option("--no-recipe", help="Write no file.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """List the sensors, rates, episodes and gaps of the logs at PATH, and write a starting recipe.

    Exits with status 2 if a sensor cannot be read, or if --out gets no recipe.
    """
    tables: dict[str, dict[str, Any]] = {"data": {}, "reader": {}}
    for key, value in parse_overrides(overrides).items():
        table, _, name = key.partition(".")
        if table not in tables or not name:
            raise mb.InputError(f"--set {key}: inspect takes only data.KEY and reader.KEY.")
        name, _, sensor = name.partition(".")
        tables[table][name] = tables[table].get(name, {}) | {sensor: value} if sensor else value
    try:
        result = mb.inspect_logs(path, data=tables["data"], reader=tables["reader"])
    except mb.InputError as error:
        raise mb.InputError(escape_unprintable(str(error))) from None
    if not as_json:
        _print_inspection(result)
    file = None
    if not no_recipe and (result.recipe or out):
        file = str(result.write_recipe(out))
    if as_json:
        echo(json.dumps(asdict(result) | {"recipe_file": file}, indent=1))
    elif file:
        echo(f"Wrote a starting recipe. Train it with: modalbridge run {shlex.quote(file)}")
    elif result.recipe_problem:
        echo(f"No recipe was written. {escape_unprintable(result.recipe_problem)}")
    if result.errors:
        raise mb.InputError(
            "\n".join(map(escape_unprintable, dict.fromkeys(result.errors.values())))
        )


def _print_inspection(result: mb.LogInspection) -> None:
    from ..reporting.terminal import print_paragraph

    def print_text(text: str) -> None:
        print_paragraph(escape_unprintable(text))

    contents = pluralize(result.recording_count, "recording")
    if lengths := result.episode_lengths:
        contents = f"{pluralize(len(lengths), 'episode')}, {pluralize(sum(lengths), 'step')}"
        contents += f" ({min(lengths):,} to {max(lengths):,} each)" if len(lengths) > 1 else ""
    print_text(f"{result.path} ({', '.join(result.readers)}): {contents}")
    echo()
    streams = [*result.sensors.values(), *filter(None, [result.actions])]
    headings = ["Sensor", "Observation", "Count", "Masked", "Rate (Hz)", "Gaps"]
    print_rows(headings, [_format_row(stream) for stream in streams])
    notes = [f"The actions are {result.actions.name!r}."] if result.actions else []
    for stream in streams:
        if details := _list_details(stream, result.recording_count):
            notes.append(f"{stream.name}: {'; '.join(details)}")
    notes += [f"Not used: {_format_names(result.skipped)}"] if result.skipped else []
    for note in ["", *notes, ""] if notes else [""]:
        print_text(note)


def _format_row(stream: StreamSummary) -> list[str]:
    return [
        escape_unprintable(stream.name),
        stream.dtype + (f" {list(stream.shape)}" if stream.shape else ""),
        f"{stream.row_count:,}",
        f"{stream.masked_count:,}",
        f"{stream.rate:.4g}" if stream.rate else "-",
        f"{stream.gap_count:,}" if stream.rate else "-",
    ]


def _list_details(stream: StreamSummary, recording_count: int) -> list[str]:
    details = [f"audio at {stream.sample_rate:,g} Hz"] if stream.sample_rate else []
    if stream.recording_count < recording_count:
        details.append(f"in {stream.recording_count:,} of {recording_count:,} recordings")
    if stream.longest_gap:
        details.append(f"longest gap {stream.longest_gap:.3g} s")
    return details + ([_format_names(stream.labels)] if stream.labels else [])


def _format_names(names: Sequence[str]) -> str:
    omitted = len(names) - MAX_LISTED_NAMES
    return (
        ", ".join(names) if omitted <= 1 else f"{', '.join(names[:-omitted])} and {omitted:,} more"
    )
