"""The texts in a result row's `caveats`, which say why a score means less than it seems to."""

from collections.abc import Sequence
from itertools import product

from ..config.slices import has_overlap
from ..recipes.recipe import Recipe
from ..utils.text import join_names


def describe_identical_episodes(world_name: str) -> str:
    """Return the caveat for a world in which a policy had the same episode for every seed."""
    return (
        f"The policy observed the same episode for every seed of {world_name}, so its scores come "
        "from one episode. To measure generalization, randomize reset() with its seed."
    )


def describe_distillation(recipe: Recipe) -> str | None:
    """Return the caveat for the scores of a teacher's student, or None if `recipe` has none."""
    if not recipe.chosen_student:
        return None
    return (
        f"Not zero-shot: {recipe.method} is a student that trained on "
        f"{join_names(recipe.policy_modalities)} with a teacher's action labels."
    )


def describe_shared_sensor(recipe: Recipe, train: Sequence[str], test: Sequence[str]) -> str | None:
    """Return a caveat if a modality only in `test` reads sensor elements that `train` reads too.

    Disjoint slices of one sensor are different data, so they have no caveat.
    """
    for trained, tested in product(train, (name for name in test if name not in train)):
        sensor = recipe.get_sensor_name(tested)
        slices = (recipe.modalities[name].config.slice for name in (trained, tested))
        is_same_sensor = sensor == recipe.get_sensor_name(trained)
        if is_same_sensor and has_overlap(recipe.sensors[sensor], *slices):
            return (
                f"{trained} and {tested} read the same elements of the sensor {sensor!r}, so "
                f"testing on {tested} is not transfer."
            )
    return None
