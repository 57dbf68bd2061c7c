"""Commands that take a recipe or a study."""

import json
from typing import Annotated, Any

from typer import Argument, Option, echo

import modalbridge as mb

from .saved_runs import print_report
from .shared import Overrides, Seeds, parse_overrides, print_report_path, print_result, print_rows

RecipeName = Annotated[
    str, Argument(metavar="RECIPE", help="A recipe or a study: a TOML file, or a bundled name.")
]


def run_recipe_or_study(
    recipe: RecipeName,
    overrides: Overrides = None,
    seeds: Seeds = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Output directory. Default: runs/RECIPE.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a finished run in DIR that differs.")
    ] = False,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Recompute every stage, and update the cache.")
    ] = False,
    jobs: Annotated[
        int | None,
        Option(
            min=1,
            help="Seeds to run in parallel. Default: 1 for a recipe, 1 per core for a study, "
            "and slurm.jobs on Slurm.",
        ),
    ] = None,
    executor: Annotated[
        str, Option(metavar="local|slurm", help="Backend that runs the seeds.")
    ] = "local",
) -> None:
    """Run RECIPE: collect data, train, evaluate, and print the results."""
    from ..recipes.study import load_recipe_or_study

    experiment = load_recipe_or_study(recipe, parse_overrides(overrides, seeds))
    options: dict[str, Any] = {"overwrite": overwrite, "jobs": jobs, "executor": executor}
    options["no_cache"] = no_cache
    try:
        if isinstance(experiment, mb.Study):
            return _run_study(experiment, out, options)
        result = mb.run(experiment, out, **options)
    except KeyboardInterrupt:
        raise mb.ModalbridgeError(
            "Stopped. Rerun the command to resume from a checkpoint."
        ) from None
    print_result(experiment.name, result)
    artifacts = "policies" if experiment.chosen_agent else "encoders"
    echo(f"Results and {artifacts} are in {result.folder}")
    print_report_path(result.folder)


def _run_study(study: mb.Study, out: str | None, options: dict[str, Any]) -> None:
    from ..execution.runner import require_no_failures

    result = mb.run_study(study, out, **options)
    if any(run.has_finished_seeds for run in result.runs.values()):
        print_report([result], None, html=False)  # `run_study` already wrote the HTML report.
    require_no_failures(result.failures())


def validate_recipe(recipe: RecipeName, overrides: Overrides = None, seeds: Seeds = None) -> None:
    """Validate RECIPE without running it."""
    from ..recipes.study import load_recipe_or_study

    load_recipe_or_study(recipe, parse_overrides(overrides, seeds))
    echo(f"{recipe} is valid.")


def list_recipes() -> None:
    """List the bundled recipes."""
    from ..recipes.files import list_bundled_recipes, read_draft

    drafts = {name: read_draft(path) for name, path in list_bundled_recipes().items()}
    rows = [(name, draft.values.get("description", "")) for name, draft in drafts.items()]
    print_rows(("name", "description"), rows)


def print_schema() -> None:
    """Print the JSON Schema of a recipe, for editors."""
    from ..recipes.schema import build_recipe_schema

    echo(json.dumps(build_recipe_schema(mb.Registry.installed()), indent=1))
