"""The `modalbridge` CLI. Commands use lazy imports and the lazy `mb` API, so `--help` is fast."""

import os
import sys

import typer

from ..utils.disk_errors import describe_disk_error
from ..utils.errors import InputError, ModalbridgeError
from ..utils.process_setup import configure_process
from . import cache, logs, play, plugins, recipes, saved_runs

app = typer.Typer(
    help="Train a policy on some sensors, and run it on others.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command("play")(play.play_policy)
app.command("run")(recipes.run_recipe_or_study)
app.command("validate")(recipes.validate_recipe)
app.command("inspect")(logs.inspect_logs)
app.command("recipes")(recipes.list_recipes)
app.command("schema")(recipes.print_schema)
app.command("evaluate")(saved_runs.evaluate_saved_run)
app.command("report")(saved_runs.report_runs)
app.command("generate")(saved_runs.generate_samples)
app.command("export")(saved_runs.export_model)
app.command("cache")(cache.manage_cache)
app.command("plugins")(plugins.list_plugins)
app.command("new")(plugins.create_plugin)
app.command("check")(plugins.check_plugin)


def main() -> None:
    """Run the CLI. Exit with status 2 for an `InputError`, and 1 for other expected failures."""
    # With the default spin count, torch's idle OpenMP threads slow a run down on a busy CPU.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    configure_process()
    try:
        app(prog_name="modalbridge")
    except (ModalbridgeError, OSError) as error:
        message = error if isinstance(error, ModalbridgeError) else describe_disk_error(error)
        if message is None:
            raise
        typer.echo(f"Error: {message}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
