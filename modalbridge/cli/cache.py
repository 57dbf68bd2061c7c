"""The `cache` command."""

import math
from typing import Annotated

from typer import Option, echo

from ..utils.errors import InputError, suggest_name
from .shared import print_rows

DAY = 24 * 3600


def manage_cache(
    stage: Annotated[
        list[str] | None, Option(metavar="NAME", help="Select only these stages, such as data.")
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Remove stages by --older-than, --max-size or --all.")
    ] = False,
    older_than: Annotated[
        float | None, Option(metavar="DAYS", min=0, help="Prune stages unused for DAYS days.")
    ] = None,
    max_size: Annotated[
        float | None,
        Option(metavar="GB", min=0, help="Prune least recently used stages down to GB."),
    ] = None,
    prune_all: Annotated[bool, Option("--all", help="Prune all stages.")] = False,
) -> None:
    """List cached stages with their sizes, or prune them. Saved runs do not depend on them."""
    from rich.filesize import decimal

    from ..artifacts import cache_pruning as pruning
    from ..artifacts.stage_cache import StageCache, get_job_name

    if prune != (prune_all or older_than is not None or max_size is not None):
        raise InputError("To remove stages, pass --prune with --older-than, --max-size or --all.")
    entries = pruning.list_entries(cache := StageCache())
    stage_names = {entry.stage for entry in entries}
    for name in stage or []:
        if name not in stage_names:
            raise InputError(f"No cached stage {name!r}. {suggest_name(name, stage_names)}")
    entries = [entry for entry in entries if entry.stage in (stage or stage_names)]
    if prune:
        max_idle = -math.inf if prune_all else math.inf if older_than is None else older_than * DAY
        max_bytes = math.inf if max_size is None else max_size * 1e9
        removed = pruning.prune_entries(entries, max_idle, max_bytes)
        echo(f"Removed {len(removed)} stage(s), {decimal(sum(x.size for x in removed))}.")
        entries = list(set(entries) - set(removed))
    elif entries:
        rows = []
        for entry in entries:
            state = "finished" if entry.finished else "unfinished"
            idle_days = f"{entry.idle_seconds / DAY:z.1f}"
            rows.append((entry.directory.name, state, decimal(entry.size), idle_days))
        print_rows(("stage", "state", "size", "days unused"), rows)
    echo(f"{len(entries)} stage(s), {decimal(sum(x.size for x in entries))}, in {cache.root}")
    for jobs in [] if stage else pruning.list_slurm_entries(cache):
        path, size, days = jobs.directory, decimal(jobs.size), jobs.idle_seconds / DAY
        echo(
            f"{path.name} ({size}, {days:z.1f} days unused) holds the Slurm jobs of a run that is "
            "in progress or was killed. Rerun its command to resume, or run "
            f"`scancel --name={get_job_name(path)}` and delete the directory."
        )
