"""Train a pendulum policy on images, and evaluate it zero-shot on sound.

All components are constructed directly, without a recipe, entry points or the stage cache.
"""

import argparse
from statistics import fmean

import torch

import modalbridge as mb
from modalbridge_agents.ddpg import DDPGConfig
from modalbridge_agents.ddpg.agent import DDPG
from modalbridge_encoders.avae import AVAEConfig
from modalbridge_encoders.avae.encoder import AVAE
from modalbridge_modalities.image import ImageConfig
from modalbridge_modalities.image.modality import Image
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector


def main(seed: int, size: float, output_directory: str) -> None:
    """Train, save and evaluate a policy. `size` scales all step and episode counts."""
    torch.manual_seed(seed)  # Seeds the weight initialization.
    monitor = mb.Monitor()

    world = mb.make_world("pendulum", 32)
    sensors = world.spec.sensors
    modalities = {
        "image": Image(ImageConfig(hidden=[256, 128], decoder_hidden=[128]), sensors["image"]),
        "sound": Vector(VectorConfig(hidden=[128, 128], decoder_hidden=[128]), sensors["sound"]),
    }

    data_config = mb.DataConfig(pairs=int(40_000 * size), episode_frames=20)
    pairs = mb.collect_pairs(world, modalities, data_config, seed=seed, monitor=monitor)

    encoder_config = AVAEConfig(latent_dim=10, steps=int(2_000 * size), batch_size=128, alpha=0.1)
    encoder = AVAE(encoder_config, modalities)
    perception = mb.train_encoder(encoder, pairs, seed=seed, monitor=monitor)

    agent_config = DDPGConfig(steps=int(80_000 * size), warm_up=int(2_000 * size))
    agent = DDPG(agent_config, perception.inputs, world.spec.actions)
    policy = mb.train_agent(agent, world, perception, ["image"], seed=seed, monitor=monitor)
    policy.save(output_directory)

    seeds = mb.evaluation_seeds(seed, int(100 * size))
    results = {name: mb.evaluate(policy, world, [name], seeds) for name in modalities}
    results["random"] = mb.evaluate_random(world, seeds)
    for name, episodes in results.items():
        reward = fmean(episode.total_reward / episode.frames for episode in episodes)
        print(f"{name:<7}{reward:6.2f} reward per frame")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=float, default=1, help="Step count scale, at least 0.01.")
    parser.add_argument("--out", default="runs/composed", help="Output directory of the policy.")
    arguments = parser.parse_args()
    if not arguments.size >= 0.01:
        parser.error(f"--size={arguments.size} leaves no evaluation episodes. Use at least 0.01.")
    main(arguments.seed, arguments.size, arguments.out)
