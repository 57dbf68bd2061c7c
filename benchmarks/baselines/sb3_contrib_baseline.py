"""The sb3-contrib RecurrentPPO baseline, on MiniGrid's native envs and symbolic observations."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium
from minigrid.wrappers import ImgObsWrapper
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import Tensor

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities

LSTM_SIZE = 112
"""The multiple of 16 whose parameter count is closest to that of a GRU of size 128."""


class _Trunk(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.Space[Any], modality: mb.Modality) -> None:
        trunk, width = modality.trunk()
        super().__init__(space, width)
        self.modality, self.trunk = modality, trunk

    def forward(self, codes: Tensor) -> Any:
        frames = codes.reshape(-1, 1, *self.modality.sensor.shape)
        return self.trunk(self.modality.scale(frames))


def prepare_ppo(recipe: mb.Recipe, seed: int, files: Mapping[str, Path]) -> Callable[[], object]:
    """Return a function that trains RecurrentPPO with the settings of `recipe`."""
    config: Any = recipe.agent.config
    level = recipe.to_dict()["world"]["level"]
    (modality,) = build_modalities(recipe, recipe.policy_modalities).values()

    def make_env() -> gymnasium.Env[Any, Any]:
        view = ImgObsWrapper(gymnasium.make(level).unwrapped)  # type: ignore[no-untyped-call]
        # Flatten the view so that Stable-Baselines3 does not transpose it as an image.
        return gymnasium.wrappers.FlattenObservation(view)

    model = RecurrentPPO(
        "MlpLstmPolicy",
        DummyVecEnv([make_env] * config.worlds),
        learning_rate=config.learning_rate,
        n_steps=config.horizon,
        batch_size=config.batch_size,
        n_epochs=config.epochs,
        gamma=config.discount,
        gae_lambda=config.gae_lambda,
        clip_range=config.clip,
        ent_coef=config.entropy,
        vf_coef=config.value_weight,
        max_grad_norm=config.max_gradient,
        policy_kwargs={
            "features_extractor_class": _Trunk,
            "features_extractor_kwargs": {"modality": modality},
            "lstm_hidden_size": LSTM_SIZE,
            "shared_lstm": True,
            "enable_critic_lstm": False,
            "net_arch": config.hidden,
            "activation_fn": mb.ACTIVATIONS[config.activation],
            "optimizer_kwargs": {"fused": True},
        },
        seed=seed,
        device="cpu",
    )
    model.set_logger(Logger(None, []))
    return lambda: model.learn(config.steps, log_interval=None)  # type: ignore[arg-type]
