"""Defines the job for one seed of a recipe, and runs it in the main process or in a worker."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch

from ..artifacts.dependencies import DependencyTracker
from ..artifacts.results import Result, SeedResult
from ..artifacts.stage_cache import StageCache, compute_digest
from ..config.references import ANY_DIRECTORY
from ..monitoring.metrics import Callback, MetricsLog
from ..nn.threads import use_thread_count
from ..pipeline.audit import run_audit
from ..pipeline.fingerprint import compute_core_fingerprint
from ..pipeline.stage_inputs import hash_external_inputs, hash_plugin_code
from ..pipeline.stage_runner import StageRunner
from ..pipeline.system_info import get_system_info
from ..pipeline.trial import Trial
from ..recipes.recipe import Recipe
from ..utils.disk_errors import describe_disk_error
from ..utils.errors import ModalbridgeError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """One seed of a recipe. `identity` is its run's `Result.identity`. Both paths are absolute."""

    name: str
    recipe: Recipe
    seed: int
    output_directory: Path
    identity: str
    cache_root: Path
    refresh_id: str = ""

    def __str__(self) -> str:
        return f"{self.name}, seed {self.seed}"


JobOutcome = SeedResult | str
"""The seed's result, or an error message if it failed."""

JobOutcomes = Iterator[tuple[Job, JobOutcome]]


def create_result(recipe: Recipe, threads: int | None = None, training: bool = True) -> Result:
    """Create an empty `Result` for `recipe`, with its hashes and system information.

    Every plugin is imported, so a broken one fails before training starts. If `training`, the code
    hash also covers the offline dataset and the pretrained encoders that the recipe reads.
    """
    # These layers write the run's files. Cached report media is keyed by the result's identity.
    code_hashes = [compute_core_fingerprint("execution", "reporting", "viewer")]
    code_hashes += map(hash_plugin_code, recipe.list_configured_plugins())
    code_hashes += hash_external_inputs(recipe) if training else []
    # The code hash identifies the recipe's files by content, wherever they are.
    hashes = compute_digest(recipe.to_dict(ANY_DIRECTORY)), compute_digest(code_hashes)
    return Result(Path(), *hashes, list(recipe.seeds), get_system_info(recipe, threads))


def run_seed(job: Job, progress: bool, callback: Callback | None = None) -> SeedResult:
    """Run the protocol of `job` in this process, with `progress` and `callback` as for `run`."""
    result, metrics = SeedResult(job.seed), MetricsLog(job.output_directory / f"seed-{job.seed}")
    cache = StageCache(job.cache_root, job.refresh_id)
    tracker = DependencyTracker(job.recipe.list_configured_plugins())
    with closing(metrics), use_thread_count(job.recipe.threads), cache.lease_entries():
        runner = StageRunner(result, cache, tracker, metrics, progress, callback)
        trial = Trial(job.recipe, runner)
        job.recipe.protocol.build().run(trial)
        run_audit(job.recipe, runner, trial.evaluated)
        result.environment = get_system_info(job.recipe)
    return result


def run_seed_in_worker(job: Job, progress: bool) -> JobOutcome:
    """Call `run_seed` in a worker process, returning any exception as an error message."""
    torch.set_num_threads(job.recipe.worker_threads)
    try:
        if create_result(job.recipe).identity != job.identity:
            return "source code changed after the main process started. Restart the run."
        return run_seed(job, progress)
    except ModalbridgeError as error:
        return str(error)
    except Exception as error:
        if message := describe_disk_error(error):
            return message
        logger.error("%s failed.\n%s", job, traceback.format_exc())
        return f"{type(error).__name__}: {error}"
