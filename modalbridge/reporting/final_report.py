"""The page written at the end of a run or study. Results are already saved, so errors only warn."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..artifacts.stage_cache import StageCache
from ..artifacts.study_results import StudyResult
from ..pipeline.saved_run import SavedRun
from ..recipes.recipe import Recipe
from .contents import ReportContents
from .files import write_files
from .media_generation import write_media
from .notebook import Result
from .page import render_page
from .report_marker import PAGE_FILE, has_report_page

logger = logging.getLogger(__name__)


def is_report_enabled(report: bool | None) -> bool:
    """Return `report`, or if it is None, whether MODALBRIDGE_REPORT is not "0"."""
    return os.environ.get("MODALBRIDGE_REPORT") != "0" if report is None else report


def write_run_report(result: Result, recipe: Recipe, cache: StageCache) -> None:
    """Write the media file and HTML page of `result`, reusing media from `cache`."""
    if result.has_finished_seeds:
        with _warn_on_error(f"the report media for {result.folder}"):
            for error in write_media(SavedRun(result, recipe), cache):
                logger.warning("%s The report omits it.", error)
        write_page(result)


def write_study_report(
    study: StudyResult, recipes: Mapping[str, Recipe], cache: StageCache
) -> None:
    """Write each run's report, then the page of `study`. `recipes` is keyed by run name."""
    for name, result in study.runs.items():
        write_run_report(result, recipes[name], cache)
    write_page(study)


def write_page(source: Result | StudyResult) -> None:
    """Write report.html to the directory of `source`, unless a user file has that name."""
    path = source.folder / PAGE_FILE
    if path.exists() and not has_report_page(source.folder):
        command = f"modalbridge report {source.folder} --out DIRECTORY"
        logger.warning("%s is not a report, so it was not overwritten. Run `%s`.", path, command)
        return
    with _warn_on_error(str(path)):
        if not (contents := ReportContents(source)).is_empty:
            write_files(source.folder, {PAGE_FILE: render_page(contents, contents.build_tables())})


@contextmanager
def _warn_on_error(artifact: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = "Failed to generate %s: %s: %s. The saved results are unaffected."
        logger.warning(message, artifact, type(error).__name__, error)
