"""The learning curve of a multitask run, computed from training episode returns."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from ..monitoring.checkpoints import MetricsRecord
from ..recipes.recipe import Recipe
from ..recipes.tasks import aggregate_task_scores
from ..training.agent import LOG_POINTS

BIN_COUNT = 10


def compute_learning_curve(
    recipe: Recipe, records: Iterable[MetricsRecord]
) -> list[tuple[float, float | None]]:
    """Return (agent step, capped mean normalized score in percent) for each tenth of training.

    The score is None for a bin in which `records` has no return for some task. The list is empty
    if no task in `recipe` has reference scores.
    """
    references = {name: task.reference for name, task in recipe.tasks.items() if task.reference}
    if not references:
        return []
    steps = recipe.agent.config.steps
    scores: list[dict[str, list[float]]] = [defaultdict(list) for _ in range(BIN_COUNT)]
    for step, metrics in records:
        # A record's step is the end of its logging interval, so shift it back by one interval.
        index = int(min(max(step / steps - 1 / LOG_POINTS, 0) * BIN_COUNT, BIN_COUNT - 1))
        for name, reference in references.items():
            if (score := metrics.get(f"return/{name}")) is not None:
                scores[index][name].append(reference.normalize_score(score))
    points: list[tuple[float, float | None]] = []
    for index, task_scores in enumerate(scores, start=1):
        means = list(map(fmean, task_scores.values()))
        is_complete = len(means) == len(references)
        score = 100 * aggregate_task_scores(means)["capped_mean"] if is_complete else None
        points.append((steps * index // BIN_COUNT, score))
    return points
