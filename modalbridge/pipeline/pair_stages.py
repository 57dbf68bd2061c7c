"""The stages that collect paired observations or read them from an offline dataset."""

import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..artifacts.latent_report import Range
from ..artifacts.results import LogSummary
from ..artifacts.stage_cache import Stored
from ..config.models import DataConfig, WorldConfig
from ..config.registry import ConfiguredPlugin
from ..config.specs import WorldSpec
from ..data.logs.discovery import Readers
from ..data.logs.files import hash_file_contents
from ..data.pairs import Pairs
from ..monitoring.monitor import Monitor
from ..recipes.builders import ModalityInputs, open_logs
from ..recipes.recipe import Recipe
from ..training.feature_ranges import find_range_warnings, measure_ranges
from ..training.log_reading import find_log_warnings, read_logs
from ..training.pair_collection import Driver, choose_collection_env_count, collect_pairs
from ..utils.errors import InputError
from .stage_inputs import Stage, store_value
from .stage_runner import StageRunner

RANGE_CHECK_PAIRS = 2_000
_SUMMARY_FILE = "summary.json"
_SUMMARY_JSON = TypeAdapter(LogSummary)
_WITHOUT_NETWORKS = {"without": lambda config: getattr(config, "network_keys", ())}


@dataclass(frozen=True)
class CollectionStage(Stage):
    """Collects pairs from `world`, with random actions unless there is a `driver`."""

    modalities: ModalityInputs = field(metadata=_WITHOUT_NETWORKS)
    data: DataConfig
    # Pairs are recorded at every env step, so `action_repeat` does not affect them.
    world: ConfiguredPlugin[WorldConfig] = field(metadata={"without": lambda _: ["action_repeat"]})
    driver: Stored[Driver] | None = None
    unseen: bool = False

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the pairs' arrays to `directory`."""
        task_count = len(self.world.list_components())
        env_count = max(choose_collection_env_count(self.data, self.world.config), task_count)
        driver = self.driver.value if self.driver else None
        options: dict[str, Any] = {"driver": driver, "unseen": self.unseen, "seed": self.seed}
        with closing(self.world.build(env_count)) as world:
            args = world, self.modalities.build(), self.data
            collect_pairs(*args, folder=directory, monitor=monitor, **options)


@dataclass(frozen=True)
class LogReadingStage(Stage):
    """Converts the dataset at `data.path`, which `file_hashes` identifies, to pairs."""

    modalities: ModalityInputs = field(metadata=_WITHOUT_NETWORKS)
    data: DataConfig = field(metadata={"without": lambda _: ["path"]})
    world: WorldSpec | None
    file_hashes: Any
    readers: Stored[Readers]

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the pairs' arrays and the dataset's summary to `directory`."""
        args = self.modalities.build(), self.data, self.world
        _, summary = read_logs(*args, readers=self.readers.value, folder=directory, monitor=monitor)
        (directory / _SUMMARY_FILE).write_bytes(_SUMMARY_JSON.dump_json(summary))


class StoredPairs(Stored[Pairs]):
    """Cached pairs, verified and opened lazily because a rerun may never read them."""

    def __init__(
        self, modalities: Collection[str], stage: Stored[Path], verify: Callable[[], None]
    ) -> None:
        object.__setattr__(self, "key", stage.key)  # The base class is frozen.
        self.modalities, self.directory, self._verify = sorted(modalities), stage.value, verify

    @cached_property
    def value(self) -> Pairs:
        """The pairs. The first access verifies the checksums of their arrays."""
        self._verify()
        return Pairs.open(self.directory)


def get_pair_modalities(pairs: Stored[Pairs]) -> list[str]:
    """Return the sorted modality names of `pairs`, without opening cached arrays."""
    return pairs.modalities if isinstance(pairs, StoredPairs) else sorted(pairs.value.features)


@dataclass(frozen=True)
class PairSource:
    """Runs the pair stages of `recipe` through `runner`, and records warnings about the data."""

    recipe: Recipe
    runner: StageRunner

    def collect_pairs(
        self, name: str, modalities: Collection[str], data: DataConfig, **options: Any
    ) -> Stored[Pairs]:
        """Run a `CollectionStage` of `modalities`, `data` and `options` as the stage `name`."""
        inputs = ModalityInputs.from_recipe(self.recipe, modalities)
        stage = CollectionStage(self.runner.result.seed, inputs, data, self.recipe.world, **options)
        return StoredPairs(modalities, *self.runner.run_array_stage(name, stage))

    def read_logs(self, modalities: Collection[str]) -> Stored[Pairs]:
        """Read pairs of `modalities` from `data.path`, into a cache entry that all seeds share."""
        recipe, world = self.recipe, self.recipe.world_spec
        inputs = ModalityInputs.from_recipe(recipe, modalities)
        logs = open_logs(recipe)
        # The contents of .npy files identify neither their grouping nor the unused arrays.
        layout = [list(recording.arrays) for recording in logs.recordings], logs.unused
        file_hashes = hash_file_contents(logs.files), layout
        readers: Stored[Readers] = store_value(recipe.readers, logs.readers)
        stage = LogReadingStage(0, inputs, recipe.data, world, file_hashes, readers)
        stored, verify = self.runner.run_array_stage("data", stage)
        if not stored.cached and hash_file_contents(open_logs(recipe).files) != file_hashes[0]:
            shutil.rmtree(stored.value)  # Its key describes other contents.
            raise InputError(f"{recipe.data.path} changed while it was read. Rerun the recipe.")
        pairs = StoredPairs(modalities, stored, verify)
        summary = _SUMMARY_JSON.validate_json((stored.value / _SUMMARY_FILE).read_bytes())
        self.runner.result.logs = summary
        self.runner.record_warnings("data", find_log_warnings(summary, world))
        if world and not recipe.encoder_from:
            self.check_feature_ranges(measure_ranges(pairs.value, modalities), "the logged data")
        return pairs

    def collect_sample(self, modalities: Collection[str]) -> Stored[Pairs]:
        """Collect `RANGE_CHECK_PAIRS` pairs of `modalities` from the world."""
        data = self.recipe.data.to_live_collection(RANGE_CHECK_PAIRS)
        return self.collect_pairs("trial", modalities, data)

    def check_feature_ranges(self, ranges: Mapping[str, list[Range]], source: str) -> None:
        """Warn if a small sample of env observations does not match the `ranges` of `source`."""
        pairs = self.collect_sample(ranges)
        self.runner.record_warnings("trial", find_range_warnings(ranges, pairs.value, source))
