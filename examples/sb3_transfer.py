"""Train Stable-Baselines3's SAC on pendulum images, and evaluate it zero-shot on sound.

Requires `pip install stable-baselines3`. SAC observes only the latent from `LatentObservation`.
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


def pretrain_encoder(pairs: int, steps: int, seed: int) -> mb.Perception:
    """Train an AVAE for `steps` gradient steps on `pairs` env steps of random actions."""
    world = mb.make_world("pendulum", 32)
    sensors = world.spec.sensors
    modalities = {
        "image": Image(ImageConfig(hidden=[256, 128], decoder_hidden=[128]), sensors["image"]),
        "sound": Vector(VectorConfig(hidden=[128, 128], decoder_hidden=[128]), sensors["sound"]),
    }
    data_config = mb.DataConfig(pairs=pairs, episode_frames=20)
    data = mb.collect_pairs(world, modalities, data_config, seed=seed)
    config = AVAEConfig(latent_dim=10, steps=steps, batch_size=128, alpha=0.1)
    return mb.train_encoder(AVAE(config, modalities), data, seed=seed)


def main(options: argparse.Namespace) -> None:
    """Train SAC on the image latent, and print its reward per env step for each modality."""
    torch.manual_seed(options.seed)
    encoder = options.encoder or pretrain_encoder(
        options.pairs, options.encoder_steps, options.seed
    )

    def make_latent_env(modality: str, noise: float = 0) -> gymnasium.Env[Any, Any]:
        return mb.LatentObservation(mb.make_env("pendulum"), encoder, [modality], noise=noise)

    model = SAC(
        "MlpPolicy",
        make_latent_env("image", noise=1),
        learning_rate=2e-3,
        gamma=0.97,
        batch_size=128,
        train_freq=2,
        policy_kwargs={"net_arch": [64, 64]},
        seed=options.seed,
    )

    def print_score(label: str, modality: str) -> None:
        env = make_vec_env(lambda: make_latent_env(modality), seed=10**6)
        rewards, lengths = evaluate_policy(
            model, env, options.episodes, return_episode_rewards=True
        )
        print(f"{label:<10}{np.sum(rewards) / np.sum(lengths):6.2f} reward per frame")

    print_score("untrained", "image")
    model.learn(options.steps)
    print_score("image", "image")
    print_score("sound", "sound")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", metavar="DIR", help="Load the encoder of this Pendulum run.")
    parser.add_argument("--pairs", type=int, default=20_000, help="Env steps of encoder data.")
    parser.add_argument("--encoder-steps", type=int, default=1_500, help="Encoder gradient steps.")
    parser.add_argument("--steps", type=int, default=9_000, help="Env steps of SAC training.")
    parser.add_argument("--episodes", type=int, default=10, help="Episodes per evaluation.")
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
