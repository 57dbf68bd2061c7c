"""The modalbridge implementation of each comparison, built on the public stage functions.

Each training function records its updates and trained parameters in `updates`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities

from .update_counter import UpdateCounter


def prepare_agent(
    recipe: mb.Recipe, seed: int, files: Mapping[str, Path], updates: UpdateCounter
) -> Callable[[], nn.Module]:
    """Return a function that trains the agent of `recipe` on the encoder in `files["run"]`."""
    perception = mb.load_encoder(files["run"])
    return _build_training_function(recipe, seed, updates, perception)


def prepare_recurrent_agent(
    recipe: mb.Recipe, seed: int, files: Mapping[str, Path], updates: UpdateCounter
) -> Callable[[], nn.Module]:
    """Return a function that jointly trains the agent and the memory of `recipe`."""
    assert recipe.memory is not None
    pipeline = mb.RawSenses(build_modalities(recipe, recipe.policy_modalities))
    memory: mb.Memory = recipe.memory.build(pipeline.inputs, recipe.world.config.spec().actions)
    updates.record_parameters(memory.parameters())
    # Each joint update backpropagates through the memory once, outside the tape.
    weight = next(memory.parameters())
    weight.register_post_accumulate_grad_hook(lambda _: updates.record_updates(memory))
    return _build_training_function(recipe, seed, updates, pipeline, memory)


def _build_training_function(
    recipe: mb.Recipe,
    seed: int,
    updates: UpdateCounter,
    pipeline: mb.Perception | mb.RawSenses,
    memory: mb.Memory | None = None,
) -> Callable[[], nn.Module]:
    world, modalities = recipe.world.build(recipe.agent.config.worlds), recipe.protocol.config.train
    inputs = mb.Inputs(memory.size) if memory else pipeline.inputs
    agent: Any = recipe.agent.build(inputs, world.spec.actions)
    actor: nn.Module = agent.actor

    def run_training() -> nn.Module:
        with closing(world):
            mb.train_agent(
                agent, world, pipeline, modalities, memory=memory, jointly=bool(memory), seed=seed
            )
        updates.record_parameters(agent.learner.algorithm.parameters())
        if not memory:
            updates.record_updates(agent.learner, agent.learner.update_count)
        return actor

    return run_training


class _TrainingFinished(Exception):
    pass


class _UpdateMonitor(mb.Monitor):
    """Records each update, then stops before the whitening and latent check, which are untimed."""

    def __init__(self, updates: UpdateCounter) -> None:
        super().__init__(progress=False)
        self._updates = updates

    @contextmanager
    def show_progress(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        with super().show_progress(name, total) as update_progress:

            def record_update(step: int) -> None:
                self._updates.record_updates(name)
                update_progress(step)

            yield record_update
        raise _TrainingFinished


def prepare_encoder(
    recipe: mb.Recipe, seed: int, files: Mapping[str, Path], updates: UpdateCounter
) -> Callable[[], None]:
    """Return a function that trains the encoder of `recipe` on `files["pairs"]`."""
    assert recipe.encoder is not None
    model = recipe.encoder.build(build_modalities(recipe, recipe.policy_modalities))
    pairs = mb.Pairs.open(files["pairs"])
    updates.record_parameters(model.parameters())

    def run_training() -> None:
        with suppress(_TrainingFinished):
            mb.train_encoder(model, pairs, seed=seed, monitor=_UpdateMonitor(updates))

    return run_training
