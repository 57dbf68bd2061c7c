"""A Stable-Baselines3 model as a teacher. Only `load_teacher` imports this module."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from ..config.action_spaces import ArraySpace
from ..config.specs import WorldSpec
from ..config.teacher import TeacherConfig
from ..interfaces.world import Rows
from ..nn.layers import use_torch_seed
from ..utils.errors import InputError
from .base import Labels, LazyActor, Teacher, TeacherActor
from .inputs import build_input, check_input_dtype, match_inputs
from .outputs import OutputConverter

# Schedules are pickled functions, which often fail to load in another Python version.
_UNUSED_ENTRIES = dict.fromkeys(
    ["learning_rate", "lr_schedule", "clip_range", "exploration_schedule"]
)
_LONE_INPUT = "observation"


class Sb3Teacher(Teacher):
    """The deterministic policy of the model in `config`, with its `VecNormalize` statistics."""

    def __init__(self, config: TeacherConfig, spec: WorldSpec) -> None:
        if config.path:
            self.policy, needs_statistics = _load_policy(Path(config.path))
            self.normalizer = None
        else:
            self.policy, needs_statistics = config.instance.policy, False
            self.normalizer = config.instance.get_vec_normalize_env()
        if config.vec_normalize is not None:
            self.normalizer = (
                _load_normalizer(config.vec_normalize) if config.vec_normalize else None
            )
        elif needs_statistics:
            raise InputError(
                f"{config.path} was trained with VecNormalize. Set the teacher's `vec_normalize` "
                "to the file of VecNormalize.save, or to false if it normalized only rewards."
            )
        if type(self.policy).__name__.startswith("Maskable"):
            raise InputError("MaskablePPO needs action masks. Call it from a teacher `function`.")
        self.spaces = _list_spaces(self.policy.observation_space)
        # VecNormalize sees images before Stable-Baselines3 transposes them.
        outer = _list_spaces((self.normalizer or self.policy).observation_space)
        self.shapes = {name: tuple(space.shape) for name, space in outer.items()}
        sizes = [{k: np.prod(x.shape) for k, x in each.items()} for each in (outer, self.spaces)]
        if sizes[0] != sizes[1]:
            raise InputError(
                f"The VecNormalize statistics are for {self.shapes}, but the model observes "
                f"{self.policy.observation_space}. Pass the file that was saved with it."
            )
        self.inputs = match_inputs(self.shapes, spec.sensors, config.sensors)
        for name, sensors in self.inputs.items():
            check_input_dtype(name, outer[name].dtype, [spec.sensors[x] for x in sensors])
        super().__init__(spec, (x for sensors in self.inputs.values() for x in sensors))
        self.converter = OutputConverter(spec, config.normalized)
        if not _has_same_actions(self.policy.action_space, self.converter.space):
            raise InputError(
                f"The teacher's action space is {self.policy.action_space}, but the world's is "
                f"{self.converter.space!r}. Use the env that it was trained in, or set the "
                "teacher's `normalized` if a wrapper rescaled its actions from [-1, 1]."
            )

    def create_actor(self, env_count: int) -> TeacherActor:
        """Return an actor with any LSTM state of `env_count` envs."""
        return _Sb3Actor(self, env_count)

    def build_observation(self, observations: dict[str, np.ndarray]) -> Any:
        """Return the model's batched input for `observations`, which are by sensor."""
        is_dict = isinstance(self.policy.observation_space, spaces.Dict)
        inputs: Any = {
            name: build_input([observations[x] for x in sensors], self.shapes[name])
            for name, sensors in self.inputs.items()
        }
        if self.normalizer and is_dict:
            inputs = self.normalizer.normalize_obs(inputs)
        elif self.normalizer:
            inputs = {_LONE_INPUT: self.normalizer.normalize_obs(inputs[_LONE_INPUT])}
        inputs = {name: build_input([x], self.spaces[name].shape) for name, x in inputs.items()}
        return inputs if is_dict else inputs[_LONE_INPUT]


class _Sb3Actor(LazyActor):
    state_attributes = (*LazyActor.state_attributes, "_lstm_state")

    def __init__(self, teacher: Sb3Teacher, env_count: int) -> None:
        super().__init__(teacher, env_count)
        self._teacher, self._lstm_state = teacher, None
        if shape := getattr(teacher.policy, "lstm_hidden_state_shape", None):
            self._lstm_state = np.zeros((2, shape[0], env_count, shape[2]), np.float32)

    def compute_labels(
        self, env_indices: Rows, observations: dict[str, np.ndarray], is_first: np.ndarray
    ) -> Labels:
        policy, converter = self._teacher.policy, self._teacher.converter
        observation = self._teacher.build_observation(observations)
        state = None if self._lstm_state is None else tuple(self._lstm_state[:, :, env_indices])
        try:
            if converter.value_counts and hasattr(policy, "get_distribution"):
                logits, state = self._compute_logits(observation, state, is_first)
                labels = converter.convert_logits(logits)
            else:
                actions, state = policy.predict(observation, state, is_first, deterministic=True)
                labels = self._convert_actions(actions, observation)
        except InputError:
            raise
        except ValueError as error:  # torch's distributions reject NaN parameters.
            raise InputError(f"The teacher failed, so check its inputs: {error!s:.200}") from error
        if self._lstm_state is not None:
            self._lstm_state[:, :, env_indices] = state
        return labels

    def _compute_logits(
        self, observation: Any, state: Any, is_first: np.ndarray
    ) -> tuple[Any, Any]:
        policy = self._teacher.policy
        policy.set_training_mode(False)
        inputs = policy.obs_to_tensor(observation)[0]
        if state is None:
            distribution = policy.get_distribution(inputs)
        else:
            *state, starts = (torch.tensor(x, device=policy.device) for x in (*state, is_first))
            distribution, state = policy.get_distribution(inputs, state, starts.float())
            state = [x.numpy(force=True) for x in state]
        parts = distribution.distribution  # A list for MultiDiscrete.
        logits = [part.logits for part in (parts if isinstance(parts, list) else [parts])]
        return torch.cat(logits, dim=1).cpu(), state

    def _convert_actions(self, actions: np.ndarray, observation: Any) -> Labels:
        policy, converter = self._teacher.policy, self._teacher.converter
        if not converter.value_counts:
            return Labels(converter.convert_actions(actions))
        values = None
        if hasattr(policy, "q_net"):
            values = policy.q_net(policy.obs_to_tensor(observation)[0]).cpu()
            if not values.isfinite().all():
                raise InputError("The teacher returned NaN or infinite Q-values. Check its inputs.")
        # Stable-Baselines3 counts categories from 0, whatever the `start` of their space.
        return Labels(converter.convert_offsets(actions), values=values)


def _load_policy(path: Path) -> tuple[Any, bool]:
    """Return the policy in `path`, and whether it is known to have trained with VecNormalize.

    The file does not name its algorithm, whose `load` would also reseed the global generators.
    """
    try:
        data, weights, _ = load_from_zip_file(path, custom_objects=_UNUSED_ENTRIES, device="cpu")
        assert data is not None, "it has no `data` entry"
        policy_class, kwargs = data["policy_class"], dict(data["policy_kwargs"])
        is_on_policy = issubclass(policy_class, ActorCriticPolicy)
        if is_on_policy:
            kwargs["use_sde"] = data["use_sde"]
        with use_torch_seed(0):
            arguments = data["observation_space"], data["action_space"], lambda _: 0.0
            policy = policy_class(*arguments, **kwargs)
        policy.load_state_dict(weights["policy"])
    except Exception as error:  # Unpickling may raise anything.
        raise InputError(
            f"Cannot load {path} as a Stable-Baselines3 model: {type(error).__name__}: {error}. "
            "Pass a file of `model.save`, and install the packages that define its classes."
        ) from error
    # Off-policy algorithms set this entry with or without VecNormalize.
    return policy, is_on_policy and data.get("_last_original_obs") is not None


def _load_normalizer(path: str) -> VecNormalize:
    try:
        normalizer = pickle.loads(Path(path).read_bytes())  # `VecNormalize.load` needs an env.
    except Exception as error:
        raise InputError(
            f"Cannot load {path}: {error}. Pass a file of VecNormalize.save."
        ) from error
    if not isinstance(normalizer, VecNormalize):
        raise InputError(f"{path} has a {type(normalizer).__name__}. Pass a saved VecNormalize.")
    return normalizer


def _list_spaces(space: Any) -> dict[str, Any]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {_LONE_INPUT: space}


def _has_same_actions(trained: Any, space: object) -> bool:
    if not isinstance(space, ArraySpace):
        return False
    if isinstance(trained, spaces.Box):
        bounds = (trained.low.ravel(), trained.high.ravel()), (space.low, space.high)
        return space.is_float and trained.shape == space.shape and bool(np.allclose(*bounds))
    if isinstance(trained, spaces.MultiBinary):
        return space.kind == "multi_binary" and trained.shape == space.shape
    counts = trained.nvec.ravel().tolist() if hasattr(trained, "nvec") else [trained.n]
    return space.is_categorical and counts == space.value_counts
