"""The stages that collect a teacher's labels, and that validate and fine-tune a student."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter
from torch import nn

from ..artifacts.results import Episode
from ..artifacts.stage_cache import Stored
from ..config.faults import FallbackConfig
from ..config.finetuning import FinetuneConfig
from ..config.models import WorldConfig
from ..config.registry import ConfiguredPlugin
from ..data.demonstrations import Demonstrations
from ..data.pairs import Pairs
from ..inference.observation_pipeline import ObservationPipeline
from ..inference.policy import Policy
from ..monitoring.monitor import Monitor
from ..recipes.builders import ModalityInputs
from ..recipes.recipe import Recipe
from ..rollout.evaluation import evaluate
from ..teachers.base import Teacher
from ..training.finetuning import finetune_student
from ..training.labeling import LabelingSettings, collect_demonstrations, label_pairs
from ..training.pair_collection import choose_collection_env_count
from ..training.student import StudentNetwork
from ..utils.seeds import SeedPurpose, get_episode_seeds
from .stage_inputs import Stage
from .stage_runner import StageRunner
from .student_stages import StudentStage

# The second half of the agent's episode seeds: one part each for validation and fine-tuning, and
# the rest for the rounds of labeling.
_VALIDATION_SEEDS = slice(2**28, 2**28 + 2**24)
_FINETUNING_SEEDS = slice(2**28 + 2**24, 2**28 + 2**27)
_FIRST_LABELING_SEED, _SEEDS_PER_ROUND = 2**28 + 2**27, 2**20

_LABELS_FILE, _EPISODES_FILE = "labels.npz", "episodes.json"
_EPISODES_JSON = TypeAdapter(list[list[Episode]])


def _save_labels(data: Demonstrations, directory: Path) -> None:
    np.savez(directory / _LABELS_FILE, indices=data.indices, labels=data.labels)


def _load_labels(pairs: Pairs, stage: Stored[Path]) -> Stored[Demonstrations]:
    with np.load(stage.value / _LABELS_FILE) as arrays:
        return Stored(Demonstrations(pairs, arrays["indices"], arrays["labels"]), stage.key)


@dataclass(frozen=True)
class LabelingStage(Stage):
    """The inputs of `collect_demonstrations`. Each `round_index` has its own episodes."""

    world: ConfiguredPlugin[WorldConfig]
    env_count: int
    modalities: ModalityInputs
    teacher: Stored[Teacher]
    student: Stored[Policy] | None
    settings: LabelingSettings
    round_index: int

    @classmethod
    def from_recipe(
        cls,
        recipe: Recipe,
        seed: int,
        teacher: Stored[Teacher],
        student: Stored[Policy] | None,
        settings: LabelingSettings,
        round_index: int,
    ) -> Self:
        """Create the stage that records the modalities of `settings` in the world of `recipe`."""
        world, data = recipe.world, recipe.data.to_live_collection(settings.frames)
        env_count = max(choose_collection_env_count(data, world.config), len(recipe.tasks))
        names = sorted({name for subset in settings.subsets for name in subset})
        modalities = ModalityInputs.from_recipe(recipe, names)
        return cls(seed, world, env_count, modalities, teacher, student, settings, round_index)

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the pairs and their labels to `directory`."""
        start = _FIRST_LABELING_SEED + self.round_index * _SEEDS_PER_ROUND
        seeds = get_episode_seeds(self.seed, SeedPurpose.AGENT)[start:]
        actors = self.teacher.value, self.student.value if self.student else None
        with closing(self.world.build(self.env_count)) as world:
            args = world, self.modalities.build(), *actors, self.settings, seeds
            _save_labels(collect_demonstrations(*args, directory, monitor), directory)

    def run(self, runner: StageRunner) -> Stored[Demonstrations]:
        """Run this stage, and return its labeled frames."""
        stored = runner.run_stage(f"labels_{self.round_index + 1}", self)
        return _load_labels(Pairs.open(stored.value), stored)


@dataclass(frozen=True)
class PairLabelingStage(Stage):
    """The inputs of `label_pairs`."""

    teacher: Stored[Policy]
    modalities: list[str]
    pairs: Stored[Pairs]
    stride: int
    temperature: float

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the labels of `pairs` to `directory`."""
        args = self.teacher.value, self.modalities, self.pairs.value, self.stride, self.temperature
        _save_labels(label_pairs(*args), directory)

    def run(self, runner: StageRunner) -> Stored[Demonstrations]:
        """Run this stage, and return the labeled pairs."""
        return _load_labels(self.pairs.value, runner.run_stage("pair_labels", self))


@dataclass(frozen=True)
class ValidationStage(Stage):
    """Evaluates `policy` on each of `subsets`, in `episodes` that are not the test episodes."""

    world: ConfiguredPlugin[WorldConfig]
    policy: Stored[Policy]
    fallback: FallbackConfig  # That of `policy`, whose key omits it.
    subsets: list[list[str]]
    episodes: int

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the episodes of each subset to `directory`."""
        seeds = get_episode_seeds(self.seed, SeedPurpose.AGENT)[_VALIDATION_SEEDS][: self.episodes]
        policy = self.policy.value.with_fallback(health_model=False)
        env_count = min(self.episodes, self.world.config.usual_count)
        with closing(self.world.build(max(env_count, len(self.world.list_components())))) as world:
            episodes = [evaluate(policy, world, x, seeds, monitor=monitor) for x in self.subsets]
        (directory / _EPISODES_FILE).write_bytes(_EPISODES_JSON.dump_json(episodes))

    def run(self, runner: StageRunner, name: str) -> list[list[Episode]]:
        """Run this stage as `name`, and return the episodes of each subset."""
        directory = runner.run_stage(name, self).value
        return _EPISODES_JSON.validate_json((directory / _EPISODES_FILE).read_bytes())


@dataclass(frozen=True)
class FinetuningStage(StudentStage):
    """The inputs of `finetune_student`. The critic observes `critic_modalities`."""

    world: ConfiguredPlugin[WorldConfig]
    subsets: list[list[str]]
    teacher: Stored[Teacher]
    critic_pipeline: Stored[ObservationPipeline]
    critic_modalities: list[str]
    config: FinetuneConfig
    temperature: float

    def train(self, **options: Any) -> nn.Module:
        """Fine-tune a copy of `initial`."""
        seeds = get_episode_seeds(self.seed, SeedPurpose.AGENT)[_FINETUNING_SEEDS]
        options |= {"temperature": self.temperature, "seeds": seeds}
        critic_inputs = self.critic_pipeline.value, self.critic_modalities
        with closing(self.world.build(self.config.worlds)) as world:
            args = world, self.subsets, self.teacher.value, critic_inputs, self.config
            return StudentNetwork(finetune_student(self.initial.value, *args, **options))
