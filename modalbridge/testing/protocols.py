"""Contract rules for protocols, which run on a small recipe of stub plugins."""

import io
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from ..artifacts.scores import SCORES
from ..config.registry import ConfiguredPlugin, Plugin
from ..utils.seeds import SeedPurpose, get_episode_seeds
from . import stubs
from .assertions import require
from .rules import Case, Contract, Report, Skipped
from .stubs import SENSORS

SEED = 0
TABLES = {
    "seeds": [SEED],
    "world": {"type": "stub"},
    "modalities": {
        name: {"type": "stub", "hidden": [8], "decoder_hidden": [8]} for name in SENSORS
    },
    "data": {"pairs": 1000},
    "agent": {"type": "stub", "steps": 160, "worlds": 16},
}
ENCODER = {"encoder": {"type": "stub", "latent_dim": 4, "steps": 8, "batch_size": 16}}
MEMORY = {"memory": {"type": "stub", "steps": 4, "batch_size": 16, "length": 4}}
STUDENT = {"type": "bc", "steps": 4, "batch_size": 16}
DEFAULT_SIZES = {"episodes": 8, "pairs": 1000, "steps": 8, "frames": 500}


def get_default_settings(plugin: Plugin) -> dict[str, Any]:
    """Return test values for the modality and size settings that the config of `plugin` has."""
    fields = plugin.config.model_fields
    defaults: dict[str, Any] = {"train": ["a", "b"]} if "train" in fields else {}
    int_keys = {key for key, field in fields.items() if field.annotation is int}
    defaults |= {key: size for key, size in DEFAULT_SIZES.items() if key in int_keys}
    defaults |= {"student": {"steps": 4, "batch_size": 16}} if "student" in fields else {}
    test = fields.get("test")
    return defaults | {"test": [["c"]]} if test and test.is_required() else defaults


@dataclass
class ProtocolCase(Case):
    """A protocol in one recipe. `training_sensors` records the sensors read in agent training."""

    recipe: mb.Recipe
    directory: Path
    training_sensors: set[str]

    def run_recipe(self, cache: str) -> mb.Result:
        """Run the recipe with the stage cache in the subdirectory `cache`."""
        # Suppress the latent quality warning, which the short training causes.
        with redirect_stderr(io.StringIO()):
            path, cache_path = mkdtemp(dir=self.directory), self.directory / cache
            return mb.run(self.recipe, path, cache=cache_path, progress=False, report=False)

    @cached_property
    def result(self) -> mb.Result:
        """The result of the first run."""
        return self.run_recipe("cache")

    def is_reproduced(self, cache: str) -> bool:
        """Return whether a run with the cache subdirectory `cache` matches the first run."""
        first, second = self.result, self.run_recipe(cache)
        return (first.rows, first.curves) == (second.rows, second.curves)


CONTRACT = Contract[ProtocolCase]()


def run_contract(configured: ConfiguredPlugin[mb.ProtocolConfig]) -> Report:
    """Run the protocol rules on `configured`, with and without an encoder if it allows both."""
    training_sensors: set[str] = set()

    class SpyWorld(stubs.StubWorld):
        training = False

        def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
            self.training = int(seeds[0]) in get_episode_seeds(SEED, SeedPurpose.AGENT)
            super().reset(rows, seeds)

        def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
            if self.training:
                training_sensors.add(sensor)
            return super().read(sensor, rows)

    plugin, registry = configured.plugin, mb.Registry()
    registry.add("world", "stub", stubs.StubWorldConfig, SpyWorld)
    registry.add("modality", "stub", mb.ModalityConfig, stubs.StubModality)
    registry.add("encoder", "stub", mb.EncoderConfig, stubs.StubEncoder)
    registry.add("memory", "stub", stubs.StubMemoryConfig, stubs.StubMemory)
    registry.add("agent", "stub", stubs.StubAgentConfig, stubs.StubAgent)
    for other in mb.Registry.installed():
        if other.kind == "reader" or issubclass(other.config, mb.StudentConfig):
            registry.add(other.kind, other.name, other.config, other.target, other.package)
    registry.add("protocol", "checked", plugin.config, plugin.target, plugin.package)
    config = configured.config
    tables = TABLES | {"protocol": configured.to_table() | {"type": "checked"}}
    tables |= MEMORY if config.needs_memory or config.trains_jointly else {}
    with TemporaryDirectory() as root:
        if isinstance(config, mb.ImitationConfig):
            tables |= {"data": {"path": _write_logs(Path(root))}, "agent": STUDENT}
        return _run_cases(configured, tables, registry, training_sensors, Path(root))


def _write_logs(directory: Path) -> str:
    rng, count = np.random.default_rng(SEED), 400
    arrays: dict[str, Any] = {k: rng.normal(size=(count, *x.shape)) for k, x in SENSORS.items()}
    arrays |= {"actions": rng.integers(stubs.ACTIONS.count, size=count)}
    np.savez(directory / "logs.npz", episode=np.arange(count) // stubs.EPISODE_STEPS, **arrays)
    return str(directory / "logs.npz")


def _run_cases(
    configured: ConfiguredPlugin[mb.ProtocolConfig],
    tables: dict[str, Any],
    registry: mb.Registry,
    training_sensors: set[str],
    root: Path,
) -> Report:
    config = configured.config
    parse_recipe = partial(mb.Recipe.from_dict, name="contract test recipe", registry=registry)
    label = f"modalities a, b and c, training on {'+'.join(config.train) or 'none'}"
    recipes = {label: parse_recipe(tables | ENCODER)}
    if config.uses_encoder is None:
        with suppress(mb.RecipeError):  # `test` may list a modality that requires an encoder.
            recipes["the same modalities and no encoder"] = parse_recipe(tables)
    cases = [
        ProtocolCase(label, configured, recipe, Path(mkdtemp(dir=root)), training_sensors)
        for label, recipe in recipes.items()
    ]
    return CONTRACT.run_rules(cases)


@CONTRACT.add_blocking_rule(
    "runs",
    "Take modality names from the config or `trial.recipe`, and use only the trial's stages. "
    "Set `uses_encoder` on the config to declare whether an encoder is trained.",
)
def _check_stages_run(case: ProtocolCase) -> None:
    require(case.result.stages, "run() called no stage of the trial")


@CONTRACT.add_blocking_rule(
    "makes-rows",
    "Call trial.evaluate with one mb.Condition per result, or trial.add_curve without an agent.",
)
def _check_results_exist(case: ProtocolCase) -> None:
    if case.recipe.chosen_agent:
        require(case.result.rows, "the results have no rows")
    elif case.recipe.memory:  # Without a memory, the encoder is the only output.
        require(case.result.rows or case.result.curves, "the results have no rows and no curves")


@CONTRACT.add_rule(
    "rows-are-told-apart", "Use distinct `method` names: reports pool duplicates as seeds."
)
def _check_unique_conditions(case: ProtocolCase) -> None:
    labels = [{k: v for k, v in row.items() if k not in SCORES} for row in case.result.rows]
    for label in labels:
        message = f"two results have method={label['method']!r} and test={label['test']}"
        require(labels.count(label) == 1, message)


@CONTRACT.add_rule(
    "rows-own-up-to-training",
    "Pass trial.train_agent only the `train` modalities, or the scores misreport transfer.",
)
def _check_training_modalities(case: ProtocolCase) -> None:
    listed = {name for row in case.result.rows for name in row["train"]}
    unlisted = sorted(case.training_sensors - listed)
    require(not unlisted, f"a policy was trained on {unlisted}, which no result lists in `train`")


@CONTRACT.add_rule("saves-a-policy", "Call trial.save with the policy, or trial.save_encoder.")
def _check_saved_model(case: ProtocolCase) -> None:
    directory = case.result.folder / f"seed-{SEED}" / "policy"
    if not case.recipe.chosen_agent:
        if not case.recipe.encoder:
            raise Skipped("the recipe has no agent and no encoder")
        require(directory.with_name("encoder").is_dir(), "no encoder was saved")
        mb.load_encoder(directory.parent, registry=case.recipe.registry)
        return
    require(directory.is_dir(), "no policy was saved")
    mb.Policy.load(directory, registry=case.recipe.registry)


@CONTRACT.add_blocking_rule("seed-decides-the-rows", "Derive all seeds from `trial.seed`.")
def _check_reproducibility(case: ProtocolCase) -> None:
    require(case.is_reproduced("new cache"), "two runs with the same seed differ")


@CONTRACT.add_rule(
    "survives-reuse",
    "A cache hit skips `build`. Write all its outputs to the stage directory, and load them.",
)
def _check_cache_reuse(case: ProtocolCase) -> None:
    require(case.is_reproduced("cache"), "a run from cached stages differs")
