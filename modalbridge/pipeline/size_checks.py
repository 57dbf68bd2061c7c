"""Checks, before training, that networks, batches, pairs and replay buffers fit in RAM or disk."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..artifacts.stage_cache import UNFINISHED, StageCache
from ..config.models import DataConfig
from ..data.replay import Replay
from ..inference.observation_pipeline import RawSenses
from ..inference.policy_files import build_memory_and_agent
from ..interfaces.inputs import Inputs
from ..interfaces.modality import Modality
from ..nn.affine import get_projected_size
from ..nn.devices import CPU
from ..nn.layers import use_torch_seed
from ..nn.parameter_count import MAX_WEIGHTS, count_weights
from ..recipes.builders import ModalityInputs, build_modalities
from ..recipes.recipe import Recipe
from ..training.disk_space import check_disk_space, compute_pair_bytes
from ..training.frame_storage import FrameStorage
from ..training.pair_collection import get_probe_size
from ..utils.errors import RecipeError, SettingError
from ..utils.memory_limits import list_memory_limits
from .pair_stages import CollectionStage

MEMORY_FRACTION = 0.8
# A float32 weight, its gradient and Adam's two moment estimates.
_WEIGHT_BYTES = 16

Modalities = Mapping[str, Modality]


@dataclass(frozen=True)
class _MemoryBudget:
    """The `size` in bytes that each of `jobs` may allocate, and the `source` of that limit."""

    size: float
    source: str
    jobs: int


def check_sizes(
    recipes: Collection[Recipe], cache: StageCache, jobs: int = 1, slurm_gb: float | None = None
) -> None:
    """Raise `RecipeError` if any of `recipes` exceeds the RAM or the disk space of `cache`.

    `jobs` is the number of concurrent seeds that share the RAM. `slurm_gb` is a Slurm job's
    allocation, in GiB.
    """
    limits = list_memory_limits(jobs) | ({"slurm.memory_gb": slurm_gb * 2**30} if slurm_gb else {})
    source = min(limits, key=limits.__getitem__)
    budget = _MemoryBudget(MEMORY_FRACTION * limits[source], source, jobs)
    new_pairs: dict[Path, int] = {}
    for recipe in recipes:
        _check_weights(recipe, budget)  # First, so that oversized networks are never allocated.
        modalities = build_modalities(recipe, recipe.used_modalities)
        _check_batches(recipe, modalities, budget)
        # Pairs from logs, or for a reused encoder, are checked when their stage starts.
        if not (recipe.data.path or recipe.encoder_from or recipe.agent_from):
            size = _compute_data_bytes(recipe, modalities, recipe.data)
            new_pairs |= dict.fromkeys(_list_uncached_pairs(recipe, cache), size)
            total = sum(new_pairs.values())
            _check_disk(recipe, cache, total, "data.pairs", "the pairs of all seeds")
        if recipe.chosen_agent and recipe.chosen_world:
            _check_replay(recipe, modalities, budget)


def _check_memory(
    recipe: Recipe, budget: _MemoryBudget, subject: str, count: int, item_bytes: int, hint: str
) -> None:
    """Raise if `count` items exceed `budget`. `hint` is formatted with the count that fits."""
    if (size := count * item_bytes) > budget.size:
        per_job = f" for each of {budget.jobs} jobs" if budget.jobs > 1 else ""
        hint = hint.format(int(budget.size // item_bytes)) + (
            ", or lower --jobs" if per_job else ""
        )
        raise RecipeError(
            f"{recipe.name}: {subject} need about {size / 1e9:,.1f} GB, but the memory budget is "
            f"{budget.size / 1e9:,.1f} GB{per_job}, set by {budget.source}. {hint}."
        )


def _get_inputs(recipe: Recipe, modalities: Modalities) -> Inputs:
    """Return the input spec of the memory or agent: the latent, or the raw features."""
    if not recipe.encoder:
        return RawSenses(modalities).inputs
    sizes = [modalities[name].compute_scaled_shape().numel() for name in recipe.context]
    return Inputs(recipe.encoder.config.latent_dim + sum(map(get_projected_size, sizes)))


def _check_weights(recipe: Recipe, budget: _MemoryBudget) -> None:
    def build_networks() -> None:
        modalities = build_modalities(recipe, recipe.used_modalities)
        if recipe.encoder:
            recipe.encoder.build(modalities)
        if world := recipe.world_spec:
            args = _get_inputs(recipe, modalities), world.actions
            if recipe.chosen_agent:
                for agent in filter(None, [recipe.chosen_student, recipe.agent]):
                    build_memory_and_agent(recipe.memory, agent, *args)
            elif recipe.memory:
                recipe.memory.build(*args)

    count = count_weights(build_networks)
    hint = "Lower `hidden`, `stack` or `size` in a modality, or the downstream layer widths"
    if count > MAX_WEIGHTS:
        problem = f"the networks have {count:,} weights, above the limit of {MAX_WEIGHTS:,}"
        raise RecipeError(f"{recipe.name}: {problem}. {hint}.")
    _check_memory(recipe, budget, f"{count:,} network weights", count, _WEIGHT_BYTES, hint)


def _check_batches(recipe: Recipe, modalities: Modalities, budget: _MemoryBudget) -> None:
    """Check a lower bound on the memory of each batch: its inputs, as float32."""
    input_bytes = sum(4 * m.config.stack * m.blank_feature().numel() for m in modalities.values())
    specs = recipe.get_sensor_specs(recipe.used_modalities)
    sensor_bytes = sum(4 * math.prod(spec.shape) for spec in specs.values())
    batches = {}
    if recipe.encoder and not (recipe.encoder_from or recipe.agent_from):
        batches["encoder.batch_size"] = recipe.encoder.config.batch_size, input_bytes
    if recipe.memory and not recipe.encoder:
        batches["memory.batch_size"] = recipe.memory.config.batch_size, input_bytes
    if recipe.data.worlds and not recipe.data.path:
        batches["data.worlds"] = recipe.data.worlds, sensor_bytes
    if recipe.chosen_agent:
        batches["agent.worlds"] = recipe.agent.config.worlds, input_bytes + sensor_bytes
    for key, (count, item_bytes) in batches.items():
        hint = "Set it to at most {:,}, or lower `stack`"
        _check_memory(recipe, budget, f"{key}: {count:,} samples", count, item_bytes, hint)


def _list_uncached_pairs(recipe: Recipe, cache: StageCache) -> list[Path]:
    """List the data stage directories to be created. Partial ones are already preallocated."""
    modalities = ModalityInputs.from_recipe(recipe, recipe.used_modalities)
    # Hashing plugin source is slow, so do it once for all seeds.
    inputs = CollectionStage(0, modalities, recipe.data, recipe.world).describe_inputs()
    paths = (cache.get_directory("data", inputs | {"seed": seed}) for seed in recipe.seeds)
    return [path for path in paths if not (path.exists() or Path(f"{path}{UNFINISHED}").exists())]


def check_pair_storage(recipe: Recipe, cache: StageCache, key: str, pairs: int) -> None:
    """Raise a `RecipeError` for `key` if `pairs` pairs of all modalities do not fit in `cache`."""
    modalities = build_modalities(recipe, recipe.modalities)
    size = _compute_data_bytes(recipe, modalities, recipe.data.to_live_collection(pairs))
    _check_disk(recipe, cache, size, key, "the pairs")


def _check_disk(recipe: Recipe, cache: StageCache, size: int, key: str, subject: str) -> None:
    try:
        check_disk_space(cache.root, size, key, subject)
    except SettingError as error:
        raise RecipeError(f"{recipe.name}: {error}") from None


def _compute_data_bytes(recipe: Recipe, modalities: Modalities, data: DataConfig) -> int:
    probe_size = get_probe_size(data, recipe.world.config.spec())
    return data.pairs * compute_pair_bytes(modalities, probe_size)


def _check_replay(recipe: Recipe, modalities: Modalities, budget: _MemoryBudget) -> None:
    """Check the buffers of a memory's states, and of observations unless the memory is frozen."""
    world, inputs = recipe.world.config, _get_inputs(recipe, modalities)
    actions = world.spec().actions
    with use_torch_seed(0):
        memory = recipe.memory and recipe.memory.build(inputs, actions)
    stores_observations = not memory or recipe.protocol.config.trains_jointly

    def measure_bytes(size: int) -> int:
        storages = [memory.size] if memory else []
        if stores_observations and recipe.encoder:
            storages.append(inputs.size)
        elif stores_observations:
            storages.append(FrameStorage(size, 1, RawSenses(modalities), world.action_repeat, CPU))
        return sum(Replay(size, 1, storage, actions).nbytes for storage in storages)

    capacity, item_bytes = recipe.agent.config.replay_capacity, measure_bytes(2) - measure_bytes(1)
    key = "replay_size" if "replay_size" in recipe.agent.to_table() else "worlds"
    subject, hint = f"agent.{key}: {capacity:,} transitions", "Store at most {:,} transitions"
    _check_memory(recipe, budget, subject, capacity, item_bytes, hint)
