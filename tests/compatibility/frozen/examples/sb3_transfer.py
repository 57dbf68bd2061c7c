"""Stable-Baselines3 learns to swing a pendulum up from pictures, and then does it by sound.

It needs `pip install stable-baselines3`. The library sees only a latent, through the wrapper.
"""

import argparse
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import modalbridge as mb
from modalbridge_encoders.avae import AVAEConfig
from modalbridge_encoders.avae.encoder import AVAE
from modalbridge_modalities.image import ImageConfig
from modalbridge_modalities.image.modality import Image
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector


def new_encoder(pairs: int, steps: int, seed: int) -> mb.Perception:
    world = mb.make_world("pendulum", 32)
    sensors = world.spec.sensors
    modalities = {
        "image": Image(ImageConfig(hidden=[256, 128], decoder_hidden=[128]), sensors["image"]),
        "sound": Vector(VectorConfig(hidden=[128, 128], decoder_hidden=[128]), sensors["sound"]),
    }
    data = mb.collect_pairs(
        world, modalities, mb.DataConfig(pairs=pairs, episode_frames=20), seed=seed
    )
    method = AVAEConfig(latent_dim=10, steps=steps, batch_size=128, alpha=0.1)
    return mb.train_encoder(AVAE(method, modalities), data, seed=seed)


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(options.seed)
    encoder = options.encoder or new_encoder(options.pairs, options.encoder_steps, options.seed)

    def env_of(modality: str, noise: float = 0) -> gymnasium.Env[Any, Any]:
        return mb.LatentObservation(mb.make_env("pendulum"), encoder, [modality], noise=noise)

    model = SAC(
        "MlpPolicy",
        env_of("image", noise=1),
        learning_rate=2e-3,
        gamma=0.97,
        batch_size=128,
        train_freq=2,
        policy_kwargs={"net_arch": [64, 64]},
        seed=options.seed,
    )

    def report(label: str, modality: str) -> None:
        env = make_vec_env(lambda: env_of(modality), seed=10**6)
        rewards, frames = evaluate_policy(model, env, options.episodes, return_episode_rewards=True)
        print(f"{label:<10}{np.sum(rewards) / np.sum(frames):6.2f} reward per frame")

    report("untrained", "image")
    model.learn(options.steps)
    report("image", "image")
    report("sound", "sound")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", metavar="DIR", help="A Pendulum run, in place of a new one.")
    parser.add_argument("--pairs", type=int, default=20_000, help="For a new encoder.")
    parser.add_argument("--encoder-steps", type=int, default=1_500, help="For a new encoder.")
    parser.add_argument("--steps", type=int, default=9_000, help="Frames that SAC trains on.")
    parser.add_argument("--episodes", type=int, default=10, help="For each score.")
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
