"""Loading of a saved run for the window and for recordings."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..config.registry import Registry
from ..pipeline.saved_run import DEMO_DIRECTORY, SavedRun
from ..utils.errors import InputError
from .game import Game
from .policy_inspector import PolicyInspector


@contextmanager
def load_game(
    directory: str | Path | None = None,
    seed: int | None = None,
    sensors: Collection[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> Iterator[Game]:
    """Yield a `Game` for the run in `directory`. See `play_run` for the arguments."""
    for key in overrides or {}:
        if not key.startswith(("world.", "tasks.")) or key.endswith(".action_repeat"):
            raise InputError(
                f"Cannot override {key} for a trained policy. Only world.* and tasks.* keys other "
                "than action_repeat can be overridden."
            )
    run = SavedRun.open(DEMO_DIRECTORY if directory is None else directory, overrides, registry)
    with open_game(run, seed) as game:
        if sensors is not None:
            pipeline = game.inspector.policy.controller.perception
            game.inspector.set_enabled(pipeline.get_sensor_names(sensors))
        yield game


@contextmanager
def open_game(run: SavedRun, seed: int | None = None) -> Iterator[Game]:
    """Yield a `Game` for the policy of `seed`, by default the first seed of `run`.

    All envs stay open until exit, because closing a Gymnasium env can shut down pygame.
    """
    recipe, seed = run.recipe, run.seeds[0] if seed is None else seed
    policy = run.load_policy(seed)
    if recipe.world.config.spec().actions != policy.spec.actions:
        raise InputError("The env's action space differs from the policy's. Remove that override.")
    with ExitStack() as stack, torch.no_grad():
        worlds = {
            name: stack.enter_context(closing(task.world.build(1)))
            for name, task in recipe.tasks.items()
        }
        yield Game(recipe, worlds, PolicyInspector(policy), seed)
