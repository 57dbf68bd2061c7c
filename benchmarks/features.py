"""The CLI command and the equivalent Python call of each feature, at a small and a large size."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities

from . import fixtures, processes
from .options import ROOT, Options

TimedCall = Callable[[], object]
FAULTS = "dead", "frozen", "nan", "intermittent", "noisy", "late"


@dataclass(frozen=True)
class FeatureJob:
    """The CLI arguments and the Python call that exercise one feature."""

    description: str
    command: Sequence[object]
    prepare: Callable[[], TimedCall]
    """Does the untimed setup and returns the Python call to time."""
    cache_directory: Path | None = None
    """The stage cache of the command. None means an empty cache."""


@dataclass(frozen=True)
class FeatureCase:
    """The size and the temporary directory of one feature measurement."""

    options: Options
    large: bool
    temp_directory: Path

    def scale_count(self, small: int, large: int, minimum: int = 1) -> int:
        """Return the `small` or `large` count times `--size`, and at least `minimum`."""
        return self.options.scale_count(large if self.large else small, minimum)

    @property
    def output_directory(self) -> Path:
        """The directory to pass as `--out`."""
        return self.temp_directory / "out"

    @property
    def run_directory(self) -> Path:
        """The `--run` directory, or the fixture run for this size."""
        get_run = fixtures.get_hyperhot_run if self.large else fixtures.get_pendulum_run
        return self.options.run or get_run(self.options)

    def write_pretrain_recipe(self, name: str, **tables: Any) -> tuple[mb.Recipe, list[object]]:
        """Write a `pretrain` recipe that extends `name`; return it and its CLI arguments."""
        file = self.temp_directory / "pretrain.toml"
        file.write_text(tomli_w.dumps({"extends": name, "protocol": {"type": "pretrain"}} | tables))
        return mb.Recipe.load(file), ["run", file, "--out", self.output_directory]


def build_start_up_job(case: FeatureCase) -> FeatureJob:
    """Build the start-up job, whose Python call launches a new interpreter."""
    description, command, code = "`--help`; import", "--help", "import modalbridge as mb"
    if case.large:
        demo = ROOT / "modalbridge/demo/seed-0/policy"
        description, command = "`plugins`; import and load a policy", "plugins"
        code += f"; mb.Policy.load({str(demo)!r})"
    return FeatureJob(description, [command], lambda: partial(processes.run_python, "-c", code))


def build_validate_job(case: FeatureCase) -> FeatureJob:
    """Build a job that validates a recipe (small) or a study (large)."""
    if case.large:
        study = "studies/hyperhot_ablation"
        return FeatureJob("a study", ["validate", study], lambda: lambda: mb.Study.load(study))
    return FeatureJob("a recipe", ["validate", "quick"], lambda: lambda: mb.Recipe.load("quick"))


def build_rerun_job(case: FeatureCase) -> FeatureJob:
    """Build a job that repeats a cached run. Training is short, as it does not affect the time."""
    seeds, cache_directory = case.scale_count(1, 4), case.options.cache / "stages"
    episodes = case.scale_count(100, 300)
    overrides: dict[str, Any] = fixtures.build_scaled_overrides("quick", fixtures.TINY_SIZE)
    overrides |= {"seeds": list(range(seeds)), "protocol.episodes": episodes}
    command = [
        "run",
        "quick",
        *fixtures.format_overrides(overrides),
        "--out",
        case.output_directory,
    ]
    if not case.output_directory.exists():
        processes.run_cli(*command, cache_directory=cache_directory, report=False)

    def prepare() -> TimedCall:
        recipe = mb.Recipe.load("quick", overrides)
        return partial(
            mb.run,
            recipe,
            case.output_directory,
            cache=cache_directory,
            progress=False,
            report=False,
        )

    return FeatureJob(f"{seeds} seeds", command, prepare, cache_directory)


def _collect_pairs(recipe: mb.Recipe, modalities: dict[str, Any], directory: Path) -> mb.Pairs:
    with closing(recipe.world.build(recipe.world.config.usual_count)) as world:
        return mb.collect_pairs(world, modalities, recipe.data, folder=directory)


def build_collect_job(case: FeatureCase) -> FeatureJob:
    """Build a job that collects pairs from rendered CartPole."""
    pairs = case.scale_count(500, 6000, minimum=200)
    data = {"pairs": pairs, "retries": 0}
    recipe, command = case.write_pretrain_recipe("cartpole_pixels", data=data, encoder={"steps": 1})

    def prepare() -> TimedCall:
        modalities = build_modalities(recipe, recipe.policy_modalities)
        return partial(_collect_pairs, recipe, modalities, case.temp_directory / "pairs")

    return FeatureJob(f"{pairs:,} rendered frames of CartPole", command, prepare)


def build_logs_job(case: FeatureCase) -> FeatureJob:
    """Build a job that reads pairs from logged Pendulum episodes."""
    frames = case.scale_count(3000, 100_000, minimum=600)
    data = {"path": str(fixtures.get_logs(case.options, frames))}
    recipe, command = case.write_pretrain_recipe(
        "pendulum_avae_ddpg", data=data, encoder={"steps": 1}
    )

    def prepare() -> TimedCall:
        modalities = build_modalities(recipe, recipe.policy_modalities)
        directory = case.temp_directory / "pairs"
        return partial(mb.read_logs, modalities, recipe.data, recipe.world_spec, folder=directory)

    return FeatureJob(f"{frames:,} frames", command, prepare)


def build_encoder_job(method: str, case: FeatureCase) -> FeatureJob:
    """Build a job that trains the encoder plugin `method` for 40 steps times `--size`."""
    name = "pendulum_three_sensors" if case.large else "pendulum_avae_ddpg"
    steps, batch_size = case.scale_count(40, 40), 1024 if case.large else 128
    recipe, command = case.write_pretrain_recipe(
        name,
        data={"pairs": case.scale_count(2000, 20_000, minimum=1000)},
        encoder={"type": method, "latent_dim": 10, "steps": steps, "batch_size": batch_size},
    )

    def prepare() -> TimedCall:
        assert recipe.encoder is not None
        modalities = build_modalities(recipe, recipe.policy_modalities)
        pairs = _collect_pairs(recipe, modalities, case.temp_directory / "pairs")
        return partial(mb.train_encoder, recipe.encoder.build(modalities), pairs)

    return FeatureJob(
        f"{len(recipe.modalities)} modalities, {steps} steps of {batch_size}", command, prepare
    )


def _build_evaluation_job(
    case: FeatureCase, episodes: int, test: list[str], faults: Sequence[str]
) -> FeatureJob:
    run = case.run_directory
    command = ["evaluate", run, "--test", ",".join(test), "--episodes", episodes]
    kwargs: dict[str, Any] = {
        "tests": [test],
        "faults": [{"kind": kind, "sensor": "sound"} for kind in faults],
        "overrides": {"protocol.episodes": episodes},
    }
    return FeatureJob(
        f"{episodes:,} episodes of {_get_world_name(run)}"
        + f", with {' '.join(faults)}" * bool(faults),
        command + [f"--fault={kind}:sound" for kind in faults],
        lambda: partial(mb.evaluate_run, run, **kwargs, progress=False),
    )


def build_evaluate_job(case: FeatureCase) -> FeatureJob:
    """Build a job that evaluates a saved run on the sound sensor."""
    return _build_evaluation_job(case, case.scale_count(50, 3000), ["sound"], [])


def build_faults_job(case: FeatureCase) -> FeatureJob:
    """Build a job that evaluates a saved run with faults injected into the sound sensor."""
    kinds = FAULTS if case.large else FAULTS[:1]
    return _build_evaluation_job(case, case.scale_count(10, 50), ["image", "sound"], kinds)


def build_report_job(case: FeatureCase) -> FeatureJob:
    """Build a job that writes the report of one run (small) or three runs (large)."""
    runs = [case.run_directory]
    if case.large:
        runs += [fixtures.get_pendulum_run(case.options), fixtures.get_many_seeds_run(case.options)]
    seeds = sum(len(list(run.glob("seed-*"))) for run in runs)
    return FeatureJob(
        f"{len(runs)} runs, {seeds} seeds",
        ["report", *runs, "--out", case.output_directory],
        lambda: partial(mb.write_report, runs, case.output_directory),
    )


def build_export_job(case: FeatureCase) -> FeatureJob:
    """Build a job that exports a saved policy to ONNX."""
    policy, file = (
        min(case.run_directory.glob("seed-*/policy")),
        case.temp_directory / "policy.onnx",
    )
    return FeatureJob(
        f"a policy for {_get_world_name(case.run_directory)}",
        ["export", policy, "--out", file, "--overwrite"],
        lambda: partial(mb.export_onnx, mb.Policy.load(policy), file, overwrite=True),
    )


def _get_world_name(run: Path) -> str:
    return mb.Recipe.load(run / "recipe.toml").world_name


def _list_encoder_features() -> dict[str, Callable[[FeatureCase], FeatureJob]]:
    methods = [plugin.name for plugin in mb.Registry.installed().list_plugins("encoder")]
    return {f"train-{method}": partial(build_encoder_job, method) for method in methods}


FEATURES: dict[str, Callable[[FeatureCase], FeatureJob]] = {
    "start-up": build_start_up_job,
    "validate": build_validate_job,
    "rerun": build_rerun_job,
    "collect": build_collect_job,
    "logs": build_logs_job,
    **_list_encoder_features(),
    "evaluate": build_evaluate_job,
    "faults": build_faults_job,
    "report": build_report_job,
    "export": build_export_job,
}
