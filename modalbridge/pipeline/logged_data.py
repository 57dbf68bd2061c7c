"""Splits a logged dataset by episode, and labels its training part with the logged actions."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..artifacts.stage_cache import Stored
from ..config.models import ImitationConfig
from ..config.specs import ContinuousActions, WorldSpec, flatten_action_space
from ..data.demonstrations import Demonstrations
from ..data.pairs import CHUNK_SIZE, Indices, Pairs
from ..monitoring.monitor import Monitor
from ..recipes.builders import open_logs
from ..recipes.recipe import Recipe
from ..training.log_reading import ORIGINS_FILE
from ..training.logged_actions import (
    LoggedSteps,
    LogIndex,
    Mask,
    build_labels,
    encode_logged_actions,
    infer_action_space,
)
from ..utils.errors import InputError, RecipeError, SettingError
from .pair_stages import StoredPairs
from .stage_inputs import Stage, store_value
from .stage_runner import StageRunner


@dataclass(frozen=True)
class HeldOutData:
    """The held-out part of a dataset, which only evaluation reads.

    Attributes:
        pairs: All pairs of the dataset, to which `steps`, `origins` and `indices` refer.
        steps: Their episodes and world actions.
        indices: The held-out pairs.
        constant_action: The mean training action, or the most frequent discrete one.
        states: At `indices`, each logged vector that has the size of an action.
    """

    pairs: Pairs
    steps: LoggedSteps
    origins: Indices
    indices: Indices
    constant_action: NDArray[Any]
    states: dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class LoggedData:
    """A logged dataset, split by episode. Nothing in the training part depends on the other.

    Attributes:
        pairs: The observations of the training episodes.
        demonstrations: The same, with their actions.
        spec: The sensors and actions of the world, or else of the training episodes.
    """

    pairs: Stored[Pairs]
    demonstrations: Stored[Demonstrations]
    spec: WorldSpec
    held_out: Stored[HeldOutData]


@dataclass(frozen=True)
class SelectionStage(Stage):
    """Copies the pairs at `indices`, without their actions."""

    pairs: Stored[Pairs]
    indices: Stored[Indices]

    def build(self, directory: Path, monitor: Monitor) -> None:
        """Write the selected pairs to `directory`."""
        source, indices = self.pairs.value, self.indices.value
        blanks = {
            name: torch.from_numpy(np.zeros_like(x[0])) for name, x in source.features.items()
        }
        state_size = 0 if source.state is None else source.state.shape[1]
        target = Pairs.allocate(len(indices), blanks, torch.zeros(()), state_size, directory)
        arrays = [
            [*x.features.values(), *x.present.values(), x.starts, *[x.state] * bool(state_size)]
            for x in (source, target)
        ]
        for start in range(0, len(indices), CHUNK_SIZE):
            part = slice(start, start + CHUNK_SIZE)
            for source_array, target_array in zip(*arrays, strict=True):
                target_array[part] = source_array[indices[part]]


def split_episodes(episodes: Indices, config: ImitationConfig) -> tuple[Mask, Mask]:
    """Return masks of the `episodes` to train on and to evaluate on."""

    def select_periodic(numbers: Indices, ranks: Indices) -> Indices:
        selected = numbers[(ranks + 1) % config.held_out_every == 0]
        return selected if len(selected) else numbers[-1:]

    numbers = np.unique(episodes)
    if unknown := sorted(set(config.held_out_episodes) - set(numbers.tolist())):
        problem = f"episodes {unknown} have no frames. The last one with frames is {numbers[-1]}."
        raise SettingError("protocol.held_out_episodes", problem)
    held_out = np.array(config.held_out_episodes or select_periodic(numbers, numbers))
    training = np.setdiff1d(numbers, held_out)
    if config.validation:
        held_out = select_periodic(training, np.arange(len(training)))
        training = np.setdiff1d(training, held_out)
    if not len(training):
        raise SettingError(
            "data.path",
            f"its {len(numbers)} episode(s) leave none to train on, because whole episodes are "
            "held out. Record more, or mark their boundaries with an `episode` array.",
        )
    return np.isin(episodes, training), np.isin(episodes, held_out)


def load_logged_data(
    recipe: Recipe, runner: StageRunner, pairs: Stored[Pairs], source_spec: WorldSpec | None
) -> LoggedData:
    """Implement `Trial.split_logs`. `source_spec` is that of a policy that is being continued."""
    try:
        with TemporaryDirectory() as directory:
            assert isinstance(pairs, StoredPairs)
            count = len(pairs.value)
            origins = np.load(pairs.directory / ORIGINS_FILE)[:count]
            index = LogIndex(open_logs(recipe), origins, Path(directory))
            return _split_logs(recipe, runner, pairs, index, source_spec)
    except InputError as error:
        raise RecipeError(f"{recipe.name}: {error}") from error


def _split_logs(
    recipe: Recipe,
    runner: StageRunner,
    pairs: StoredPairs,
    index: LogIndex,
    source_spec: WorldSpec | None,
) -> LoggedData:
    config, repeat, chunk = (
        recipe.protocol.config,
        recipe.action_repeat,
        recipe.student.config.chunk,
    )
    assert isinstance(config, ImitationConfig)
    steps = index.read_steps(spec := recipe.world_spec)
    is_training, is_held_out = split_episodes(steps.episodes, config)
    is_labeled = steps.has_action & (steps.steps % repeat == 0)
    is_complete = is_labeled & pairs.value.has_all(np.s_[:], recipe.policy_modalities)
    for name, mask in {"training": is_training, "held-out": is_held_out}.items():
        if not (mask & is_complete).any():
            raise InputError(
                f"no frame of the {name} episodes has an action and all of "
                f"{recipe.policy_modalities}. Change protocol.held_out_episodes."
            )
    training, labeled = np.flatnonzero(is_training), np.flatnonzero(is_training & is_labeled)
    if spec is None:
        space = (
            source_spec.action_space
            if source_spec
            else infer_action_space(steps.actions[labeled], config.discrete)
        )
        sensors, logs = recipe.get_sensor_specs(recipe.modalities), runner.result.logs
        rate = logs and logs.frames_per_second
        spec = WorldSpec(
            sensors=sensors,
            actions=flatten_action_space(space),
            env_actions=space,
            frames_per_second=rate and float(f"{rate:.4g}"),
        )
        steps = replace(steps, actions=encode_logged_actions(steps.actions, spec))
        recipe.fallback.check(recipe.policy_modalities, spec)

    split = config.held_out_every, config.held_out_episodes, config.validation
    stage = SelectionStage(0, pairs, store_value(training, pairs, split))
    selected = StoredPairs(pairs.modalities, *runner.run_array_stage("training_data", stage))
    labels = build_labels(steps, labeled, spec.actions, chunk, repeat)
    if labels.dtype.kind != "f" and (labels < 0).any():
        raise InputError(f"the logs have actions outside those of agent.from, {spec.actions!r}.")
    demonstrations = _build_demonstrations(
        selected.value, np.searchsorted(training, labeled), labels
    )

    held_out, actions, states = np.flatnonzero(is_held_out), steps.actions[labeled], {}
    if isinstance(spec.actions, ContinuousActions):
        slices = {
            x: (recipe.get_sensor_name(x), recipe.modalities[x].config.slice)
            for x in recipe.modalities
        }
        if (probe := index.logs.probe) and (probe, None) not in slices.values():
            slices.setdefault(probe, (probe, None))
        constant, states = (
            actions.mean(axis=0),
            index.read_vectors(slices, actions.shape[1], held_out),
        )
    else:
        values, counts = np.unique(actions, return_counts=True)
        constant = values[counts.argmax()]
    inputs = pairs, split, spec, repeat, chunk
    evaluation = HeldOutData(pairs.value, steps, index.origins, held_out, constant, states)
    return LoggedData(
        selected, store_value(demonstrations, inputs), spec, store_value(evaluation, inputs)
    )


def _build_demonstrations(pairs: Pairs, indices: Indices, labels: NDArray[Any]) -> Demonstrations:
    """Label `pairs` at `indices` with the chunks `labels`.

    A memory that saw the logged previous action would learn to copy it, and fail in closed loop
    (Wen et al., NeurIPS 2020). It gets a random one, so it learns to ignore that input.
    """
    previous_actions = labels[np.random.default_rng(0).integers(len(labels), size=len(pairs)), 0]
    previous_actions[pairs.starts] = 0
    shuffled = Pairs(pairs.features, pairs.present, previous_actions, pairs.starts)
    return Demonstrations(shuffled, indices, labels if labels.shape[1] > 1 else labels[:, 0])
