"""Log the images and actions of the bundled Hyperhot policy, which plays by sound.

Usage: python examples/record_hyperhot.py OUTPUT_DIRECTORY EPISODE_COUNT
"""

import sys
from importlib.resources import files
from pathlib import Path

import numpy as np

import modalbridge as mb

EPISODES_PER_FILE = 250


def record_episodes(policy: mb.Policy, world: mb.World, first_seed: int, file: Path) -> None:
    """Play one episode in each env of `world`, and save them to the .npz `file`."""
    batch, running = policy.create_batch(world.count), np.arange(world.count)
    world.reset(running, first_seed + running)
    sound, steps = world.read("sound", running).copy(), []
    while len(running):
        sound[running] = world.read("sound", running)
        actions = np.array(batch.act({"sound": sound}))[running]
        steps.append((running, world.read("image", running).copy(), actions))
        outcome = world.step(running, actions)
        running = running[~(outcome.terminated | outcome.truncated)]
    episode, image, actions = map(np.concatenate, zip(*steps, strict=True))
    order = np.argsort(episode, kind="stable")
    np.savez_compressed(file, episode=episode[order], image=image[order], actions=actions[order])


def record_logs(output_directory: Path, episode_count: int) -> None:
    """Write `episode_count` episodes to `output_directory`."""
    policy = mb.Policy.load(str(files("modalbridge") / "demo/seed-0/policy"))
    output_directory.mkdir(parents=True, exist_ok=True)
    for first_seed in range(0, episode_count, EPISODES_PER_FILE):
        world = mb.make_world("hyperhot", min(EPISODES_PER_FILE, episode_count - first_seed))
        record_episodes(policy, world, first_seed, output_directory / f"{first_seed:07}.npz")


if __name__ == "__main__":
    record_logs(Path(sys.argv[1]), int(sys.argv[2]))
