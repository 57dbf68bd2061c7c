"""A recording's sensor schedule: all modalities work at first, then some go black or off."""

from collections.abc import Iterator

from .game import Game

MAX_SECONDS_ALL_ENABLED = 2


def select_remaining_modalities(game: Game) -> list[str]:
    """Return the modalities that stay enabled: those unused in training, else the non-images.

    Context stays enabled. If both sets are empty, or there is no shared latent, all do.
    """
    inspector, train = game.inspector, game.recipe.protocol.config.train
    required = inspector.policy.controller.perception.required_inputs
    for disabled in (train, inspector.image_modalities):
        if remaining := [name for name in required.any_of if name not in disabled]:
            return sorted([*required.all_of, *remaining])
    return inspector.enabled


def _cut_sensors(game: Game) -> None:
    """Black out the cameras that do not remain, if the policy detects it, and disable the rest."""
    inspector, remaining = game.inspector, select_remaining_modalities(game)
    cameras = [name for name in inspector.image_modalities if name not in remaining]
    inspector.set_blacked_out([name for name in cameras if inspector.detects_blackout(name)])
    inspector.set_enabled([*remaining, *inspector.blacked_out])


def iter_recording_frames(game: Game, count: int, disable_sensors: bool = True) -> Iterator[Game]:
    """Yield `game` `count` times, stepping it in place after each yield.

    With `disable_sensors`, modalities go black or off mid-episode, after a quarter of the frames
    or `MAX_SECONDS_ALL_ENABLED`, whichever is earlier.
    """
    switch_frame = min(count / 4, MAX_SECONDS_ALL_ENABLED * game.frames_per_second)
    for frame in range(count):
        if disable_sensors and frame >= switch_frame and game.env_step and not game.result:
            _cut_sensors(game)
            disable_sensors = False
        yield game
        game.step()
