"""Construction of a student policy, and the stage that trains it on action labels."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..artifacts.stage_cache import Stored
from ..config.models import EncoderConfig
from ..config.specs import WorldSpec
from ..data.demonstrations import Demonstrations
from ..data.pairs import Pairs
from ..inference.perception import Perception
from ..inference.policy import Policy
from ..inference.policy_files import build_memory_and_agent
from ..nn.layers import use_torch_seed
from ..recipes.builders import ModalityInputs
from ..recipes.recipe import Recipe
from ..training.encoder import fit_scaling
from ..training.feature_ranges import measure_ranges
from ..training.health import fit_health_model
from ..training.projections import fit_projections
from ..training.student import StudentNetwork, copy_policy, train_student
from ..utils.errors import PluginError
from ..utils.seeds import SeedPurpose, derive_seed
from .pair_stages import get_pair_modalities
from .stage_inputs import store_value
from .stage_runner import StageRunner
from .training_stages import TrainingStage, load_stage_weights

HEALTH_MODEL_FRAMES = 20_000


def initialize_encoder(recipe: Recipe, seed: int, pairs: Stored[Pairs]) -> Stored[Perception]:
    """Implement `Trial.initialize_encoder`."""
    if recipe.encoder is None:
        raise PluginError("initialize_encoder requires the protocol config to set uses_encoder.")
    inputs = ModalityInputs.from_recipe(recipe, names := get_pair_modalities(pairs))
    config = _drop_modality_keys(recipe.encoder.config, set(recipe.modalities) - set(names))
    plugin = replace(recipe.encoder, config=config)
    fit_scaling(modalities := inputs.build(), pairs.value, seed=seed)
    context = {name: modalities.pop(name) for name in recipe.context}
    with use_torch_seed(derive_seed(seed, SeedPurpose.ENCODER)):
        perception = Perception(plugin.build(modalities), context)
    fit_projections(perception, pairs.value, context)
    perception.sensor_specs, perception.ranges = inputs.sensors, measure_ranges(pairs.value, names)
    fit_health_model(perception, pairs.value, seed=seed)
    return store_value(perception, pairs, inputs, plugin, seed, recipe.context)


def _drop_modality_keys(config: EncoderConfig, names: Collection[str]) -> EncoderConfig:
    """Return `config` without the entries for `names` in per-modality tables such as `weights`."""
    tables = {key: value for key, value in config if isinstance(value, dict)}
    update = {key: {k: v for k, v in x.items() if k not in names} for key, x in tables.items()}
    return config.model_copy(update=update)


def build_student(
    recipe: Recipe,
    seed: int,
    perception: Stored[Perception],
    modalities: Collection[str] | None,
    spec: WorldSpec | None = None,
) -> Stored[Policy]:
    """Implement `Trial.build_student`. `spec` defaults to the world's."""
    spec, repeat = spec or recipe.world.config.resolve_spec(), recipe.action_repeat
    plugins = recipe.memory, recipe.student
    with use_torch_seed(derive_seed(seed, SeedPurpose.AGENT)):
        memory, agent = build_memory_and_agent(*plugins, perception.value.inputs, spec.actions)
    pipeline = deepcopy(perception.value)
    pipeline.ignored = [x for x in pipeline.modalities if modalities and x not in modalities]
    policy = Policy(pipeline, agent, spec, repeat, recipe.fallback, memory)
    return store_value(policy, perception, pipeline.ignored, plugins, spec, repeat, seed)


def replace_encoder_lr_scale(recipe: Recipe, scale: float) -> Recipe:
    """Return `recipe` with `scale` as the `encoder_lr_scale` of its `[agent]`."""
    config = recipe.agent.config.model_copy(update={"encoder_lr_scale": scale})
    return replace(recipe, chosen_agent=replace(recipe.agent, config=config))


def refit_health_model(
    student: Stored[Policy], demonstrations: Sequence[Stored[Demonstrations]], seed: int
) -> Stored[Policy]:
    """Implement `Trial.fit_health_model`."""
    source = student.value.controller
    count = HEALTH_MODEL_FRAMES // len(demonstrations)
    pairs = Pairs.concatenate([data.value.pairs.truncate(count) for data in demonstrations])
    fit_health_model(perception := deepcopy(source.perception), pairs, seed=seed)
    settings = student.value.spec, source.action_repeat, source.fallback, source.memory
    policy = Policy(perception, student.value.agent, *settings)
    return store_value(policy, student, demonstrations)


@dataclass(frozen=True)
class StudentStage(TrainingStage):
    """A stage that trains a copy of the `initial` student."""

    initial: Stored[Policy]

    def run(self, runner: StageRunner, name: str) -> Stored[Policy]:
        """Run this stage as `name`, and return the trained student."""
        stored, policy = runner.run_stage(name, self), copy_policy(self.initial.value)
        load_stage_weights(StudentNetwork(policy), stored).value.invalidate_alignment()
        return Stored(policy, stored.key)


@dataclass(frozen=True)
class ImitationStage(StudentStage):
    """The inputs of `train_student`."""

    demonstrations: list[Stored[Demonstrations]]
    subsets: list[list[str]]

    def train(self, **options: Any) -> nn.Module:
        """Train a copy of `initial` on `demonstrations`."""
        data = [stored.value for stored in self.demonstrations]
        return StudentNetwork(train_student(self.initial.value, data, self.subsets, **options))
