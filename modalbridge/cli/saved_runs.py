"""Commands that operate on a saved run."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

import modalbridge as mb

from ..utils.errors import InputError, ModalbridgeError, suggest_name
from . import shared
from .shared import Overrides, PluginFiles, Seed, Seeds, build_registry, parse_names

if TYPE_CHECKING:
    from ..artifacts.study_results import StudyResult

RunArgument = Annotated[str, Argument(metavar="DIR", help="A run's output directory.")]


def report_runs(
    directories: Annotated[list[str], Argument(metavar="DIR...", help="Run or study directories.")],
    out: Annotated[
        str | None, Option(metavar="DIR", help="Output directory. Default: the first DIR.")
    ] = None,
) -> None:
    """Compare the runs in DIR...: write an HTML report, and Markdown, CSV and LaTeX tables."""
    print_report(directories, out)


def print_report(runs: Sequence[str | StudyResult], out: str | None, html: bool = True) -> None:
    """Write the report files for `runs` to `out`, and print their tables and location."""
    directory, tables = mb.write_report(runs, out, html=html)
    shared.print_text_tables(table for table in tables if not table.is_overview)
    shared.print_verdicts(runs)
    shared.print_text_tables(table for table in tables if table.is_overview)
    echo(f"Markdown, CSV and LaTeX tables are in {directory}")
    shared.print_report_path(directory)


def evaluate_saved_run(
    directory: RunArgument,
    test: Annotated[
        list[str] | None, Option(metavar="A,B", help="Modality subset to evaluate on. Repeatable.")
    ] = None,
    fault: Annotated[
        list[str] | None,
        Option(
            metavar="KIND[:SENSOR][,KEY=VALUE]...",
            help="dead, intermittent, frozen, noisy, late or nan, as in late:image,severity=4.",
        ),
    ] = None,
    audit: Annotated[bool, Option("--audit", help="Also run the sensor audit.")] = False,
    overrides: Overrides = None,
    seeds: Seeds = None,
    episodes: Annotated[int | None, Option(help="Episode count. Default: the run's.")] = None,
    min_score: Annotated[
        float | None, Option(help="Exit with status 1 if any test scores below this.")
    ] = None,
    score: Annotated[
        str | None,
        Option(help="Metric for --min-score. Default: win_rate, or else return."),
    ] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="New directory for the results.")] = None,
    plugin: PluginFiles = None,
) -> None:
    """Reevaluate the run in DIR on other modalities, with faults, or with world overrides."""
    from ..artifacts.scores import SCORES
    from ..artifacts.study_results import load_run
    from ..recipes.files import parse_fault

    if score is not None and score not in SCORES:
        raise InputError(f"There is no score {score!r}. {suggest_name(score, SCORES)}")
    metric = SCORES[score] if score else load_run(directory).main_score
    if min_score is not None:
        _check_min_score(metric.key, min_score)
    changes = shared.parse_overrides(overrides, seeds)
    changes |= {} if episodes is None else {"protocol.episodes": episodes}
    tests, faults = list(map(parse_names, test or [])), list(map(parse_fault, fault or []))

    from ..execution.reevaluation import evaluate_run, find_scores_below_minimum

    registry = build_registry(plugin)
    result = evaluate_run(
        directory,
        tests=tests,
        faults=faults,
        audit=audit,
        overrides=changes,
        out=out,
        registry=registry,
    )
    shared.print_result(Path(directory).resolve().name, result)
    if out is not None:
        shared.print_report_path(result.folder)
    if min_score is not None and (failed := find_scores_below_minimum(result, metric, min_score)):
        heading = f"These tests failed --min-score {min_score:g} for {metric.key}:"
        raise ModalbridgeError("\n  ".join([heading, *failed]))


def _check_min_score(score: str, minimum: float) -> None:
    if not math.isfinite(minimum) or (score == "win_rate" and not 0 <= minimum <= 1):
        expected = "a win rate from 0 to 1" if score == "win_rate" else "a finite number"
        raise InputError(f"--min-score {minimum:g} is out of range. Pass {expected}.")


def generate_samples(
    directory: RunArgument,
    source_names: Annotated[
        str, Option("--from", metavar="A,B", help="Source modalities, also the policy's input.")
    ],
    target_names: Annotated[
        str | None, Option("--to", metavar="A,B", help="Target modalities. Default: all.")
    ] = None,
    seed: Seed = None,
    frames: Annotated[int, Option(min=1, max=10_000, help="Maximum env steps.")] = 60,
    out: Annotated[str | None, Option(metavar="DIR", help="Default: DIR/seed-N/from-A+B.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Overwrite files.")] = False,
    plugin: PluginFiles = None,
) -> None:
    """Generate the --to modalities from the --from modalities, as PNG, WAV or CSV files.

    The ground truth is written next to each.
    """
    from ..pipeline.samples import generate_sample_files, write_samples
    from ..pipeline.saved_run import SavedRun

    run = SavedRun.open(directory, registry=build_registry(plugin))
    seed, sources = run.seeds[0] if seed is None else seed, parse_names(source_names)
    targets = list(run.recipe.modalities) if target_names is None else parse_names(target_names)
    default_directory = run.result.folder / f"seed-{seed}" / f"from-{'+'.join(sources)}"
    output_directory = Path(out).expanduser() if out else default_directory
    files = generate_sample_files(run, seed, sources, targets, frames)
    for path in write_samples(files, output_directory, overwrite):
        echo(path)


def export_model(
    directory: Annotated[str, Argument(metavar="DIR", help="A run, seed or policy directory.")],
    seed: Annotated[int | None, Option(help="Default: the run's lowest seed.")] = None,
    encoder: Annotated[
        bool, Option("--encoder", help="Export only the encoder. Implied if DIR has no policy.")
    ] = False,
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="Default: policy.onnx or encoder.onnx, beside the weights."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Overwrite FILE.")] = False,
    plugin: PluginFiles = None,
) -> None:
    """Export the policy or encoder in DIR as one ONNX model, which takes raw observations."""
    from ..artifacts.weight_headers import ENCODER_FILE
    from ..export.weight_files import ENCODER_EXPORT, POLICY_EXPORT, select_weight_file

    weights = select_weight_file(Path(directory).expanduser(), seed)
    is_encoder = encoder or weights.name == Path(ENCODER_FILE).name
    load = mb.load_encoder if is_encoder else mb.Policy.load
    path = out or weights.with_name(ENCODER_EXPORT if is_encoder else POLICY_EXPORT)
    model = load(weights.parent, registry=build_registry(plugin))
    echo(mb.export_onnx(model, path, overwrite=overwrite))
