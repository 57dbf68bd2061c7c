"""The `plugins`, `new` and `check` commands."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

import modalbridge as mb

from .shared import parse_overrides, print_rows


def list_plugins() -> None:
    """List the installed plugins."""
    registry = mb.Registry.installed()
    rows = [(plugin.kind, plugin.name, plugin.package, plugin.summary) for plugin in registry]
    print_rows(("kind", "name", "package", "summary"), rows)
    for failure in registry.failures:
        echo(failure, err=True)


def create_plugin(
    kind: Annotated[
        str,
        Argument(
            metavar="KIND", help="world, modality, encoder, memory, agent, protocol or reader."
        ),
    ],
    name: Annotated[str, Argument(metavar="NAME", help="Plugin and package name.")],
    out: Annotated[
        str | None, Option(metavar="DIR", help="Output directory. Default: NAME.")
    ] = None,
) -> None:
    """Create a package with a minimal working plugin of KIND, called NAME."""
    from ..scaffold import to_module_name, write_package

    directory = write_package(kind, name, out, mb.Registry.installed())
    echo(
        f"Wrote {directory}. Next:\n  cd {shlex.quote(str(directory))}\n  pip install -e .\n"
        f"  modalbridge check {to_module_name(name)} --kind {kind.casefold()}\n"
        "  modalbridge run recipe.toml"
    )


def check_plugin(
    name: Annotated[str, Argument(metavar="NAME", help="An installed plugin, or FILE.py:Class.")],
    kind: Annotated[
        str | None, Option("--kind", metavar="KIND", help="Plugin kind, if NAME is ambiguous.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A config value, such as latent_dim=8."),
    ] = None,
    sensor: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE",
            help="A modality's sensor spec: shape=[64], and any of dtype (default float32), low, "
            "high and sample_rate. Default: built-in sample specs.",
        ),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="A data set to test a reader with.")
    ] = None,
) -> None:
    """Test the plugin NAME against its interface contract, and report each violated rule."""
    from ..testing import examine

    spec = _parse_sensor_spec(sensor) if sensor else None
    report = examine(name, parse_overrides(settings), kind=kind, sensor=spec, data=data)
    echo(report)
    if report.broken:
        raise Exit(1)


def _parse_sensor_spec(fields: list[str]) -> mb.SensorSpec:
    from ..config.tables import parse_table

    for field in fields:
        if "=" not in field.strip("="):
            raise mb.InputError(f"--sensor {field}: write key=value, as in --sensor shape=[64].")
    try:
        return parse_table(mb.SensorSpec, {"dtype": "float32"} | parse_overrides(fields))
    except mb.SettingError as error:
        raise mb.InputError(f"--sensor {error}") from None
