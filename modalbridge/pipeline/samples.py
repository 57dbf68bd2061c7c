"""Writes cross-modal generation samples alongside the ground-truth observations."""

from collections.abc import Collection, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..inference.generation import Recording, extract_observed_frames, generate
from ..inference.policy import Policy
from ..interfaces.world import Rows
from ..rollout.actors import PolicyActor
from ..rollout.loop import Rollout
from ..utils.errors import InputError
from ..utils.files import write_atomically
from ..utils.seeds import evaluation_seeds
from .saved_run import SavedRun

Names = Collection[str]


class _RecordingActor(PolicyActor):
    """A policy actor that records all observed sensors, including those that it does not act on."""

    history: list[dict[str, Any]]

    def observe(self, env_indices: Rows, observations: Mapping[str, Tensor], first: bool) -> None:
        """Update the policy state, and append the first env's `observations` to `history`."""
        super().observe(env_indices, observations, first)
        self.history = [] if first else self.history
        self.history.append({sensor: x[0].numpy().copy() for sensor, x in observations.items()})


@torch.no_grad()
def record_episode(
    run: SavedRun, seed: int, policy: Policy, sources: Names, sensors: Names, env_steps: int
) -> Recording:
    """Record `sensors` for the first `env_steps` of the first evaluation episode of `seed`.

    `policy` acts on the modalities `sources`, in the environment of `run`.
    """
    actor = _RecordingActor(policy.controller, sources, 1)
    with closing(run.recipe.world.build(1)) as world:
        list(islice(Rollout(world, actor, sensors, evaluation_seeds(seed, 1)), env_steps))
    return {sensor: [step[sensor] for step in actor.history[:env_steps]] for sensor in sensors}


def generate_sample_files(
    run: SavedRun, seed: int, sources: Names, targets: Names, env_steps: int
) -> dict[str, bytes]:
    """Generate the modalities `targets` from `sources`, and encode them and their ground truth.

    The samples cover the first `env_steps` of the first evaluation episode of `seed` in `run`.

    Returns:
        The content of each file, by file name.
    """
    policy = run.load_policy(seed)
    sensors = set(policy.controller.perception.get_sensor_names([*sources, *targets]).values())
    recording = record_episode(run, seed, policy, sources, sensors, env_steps)

    files = {}
    for target in targets:
        generated = generate(policy, recording, target, given=sources)
        observed = extract_observed_frames(policy, recording, target)
        for label, sample in [(f"from-{'+'.join(sources)}", generated), ("true", observed)]:
            suffix, content = sample.to_file()
            files[f"{target}-{label}{suffix}"] = content
    return files


def write_samples(contents: Mapping[str, bytes], directory: Path, overwrite: bool) -> list[Path]:
    """Write `contents`, keyed by file name, to `directory`, and return the paths.

    Raises:
        InputError: A file exists with different content and `overwrite` is False, or a write fails.
    """
    files = {directory / name: content for name, content in contents.items()}
    try:
        for path, content in files.items():
            if path.exists() and not overwrite and path.read_bytes() != content:
                raise InputError(f"{path} exists and differs. Pass --overwrite or another --out.")
        for path, content in files.items():
            write_atomically(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {directory}: {error.strerror}. Change --out.") from None
    return list(files)
