"""The `play` command."""

from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option, echo

import modalbridge as mb

from .shared import PluginFiles, Seed, build_registry, parse_names, parse_overrides


def play_policy(
    directory: Annotated[
        str | None,
        Argument(metavar="DIR", help="A run's output directory. Default: the bundled demo."),
    ] = None,
    record: Annotated[
        str | None, Option(metavar="FILE", help="Record a .gif, or an .mp4 with audio, headless.")
    ] = None,
    seconds: Annotated[float | None, Option(help="Recording length. Default: 12.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Overwrite FILE.")] = False,
    sensors: Annotated[
        str | None, Option(metavar="A,B", help="Active modalities. Default: all at the start.")
    ] = None,
    seed: Seed = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override one key of the recipe's world."),
    ] = None,
    plugin: PluginFiles = None,
) -> None:
    """Run a policy in the interactive viewer, with sensor toggles and keyboard control."""
    if record is None and (seconds is not None or overwrite):
        raise mb.InputError(
            "--seconds and --overwrite apply only to a recording. Add --record FILE."
        )
    options: dict[str, Any] = {
        "sensors": None if sensors is None else parse_names(sensors),
        "seed": seed,
        "overrides": parse_overrides(overrides),
        "registry": build_registry(plugin),
    }
    if record is None:
        with suppress(KeyboardInterrupt):
            mb.play_run(directory, **options)
    else:
        options |= {} if seconds is None else {"seconds": seconds}
        echo(mb.record_run(directory, record, overwrite=overwrite, **options))
