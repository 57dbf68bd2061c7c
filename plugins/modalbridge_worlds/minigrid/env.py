"""Render the agent's view with one lookup into MiniGrid's tiles, instead of cell by cell."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from itertools import islice, product
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.core.grid import Grid
from minigrid.core.world_object import WorldObj
from minigrid.minigrid_env import MiniGridEnv
from numpy.typing import NDArray

import modalbridge as mb

from .view import build_fast_view_class

FACING_UP = 3
CONTROLS: mb.Controls = {
    "turn left": ("left",),
    "turn right": ("right",),
    "forward": ("up",),
    "pick up": ("p",),
    "drop": ("d",),
    "toggle": ("space",),
    "done": ("x",),
}
_CODE_SIZES = OBJECT_TO_IDX["agent"], len(COLOR_TO_IDX), len(STATE_TO_IDX)


@cache
def _render_tiles(size: int) -> NDArray[np.uint8]:
    """Render all tiles of `size` pixels, [has_agent, object, color, state, size, size, 3]."""
    tiles = np.zeros((2, *_CODE_SIZES, size, size, 3), np.uint8)
    for has_agent, code in product(range(2), product(*map(range, _CODE_SIZES))):
        visible, facing = code[0] != OBJECT_TO_IDX["unseen"], FACING_UP if has_agent else None
        tiles[has_agent, *code] = Grid.render_tile(WorldObj.decode(*code), facing, visible, size)
    return tiles


class _LazyObservation(dict[str, Any]):
    """An observation dict that renders "image" only on access."""

    render_image: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]

    def __missing__(self, key: str) -> NDArray[np.uint8]:
        if key != "image":
            raise KeyError(key)
        return self.render_image(self["codes"])


class TileImageWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The MiniGrid `level`, with an RGB `image` of `tile` pixels per cell.

    MiniGrid's symbolic "image" observation is renamed to `codes`.
    """

    def __init__(self, level: str, tile: int) -> None:
        if level not in gymnasium.registry:
            raise mb.InputError(f"Unknown level. {mb.suggest_name(level, gymnasium.registry)}")
        spec = gymnasium.registry[level]
        creator: Any = spec.entry_point
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
        if isinstance(creator, type) and issubclass(creator, MiniGridEnv):
            spec = replace(spec, entry_point=build_fast_view_class(creator))
        env = gymnasium.make(spec, render_mode="rgb_array").unwrapped
        if not isinstance(env, MiniGridEnv):
            raise mb.InputError('Not a MiniGrid env. Set world.type = "gymnasium".')
        super().__init__(env)
        action_space: Any = env.action_space  # Some levels have only the first three actions.
        self.play_controls = dict(islice(CONTROLS.items(), action_space.n))
        view, self._tiles = env.agent_view_size, _render_tiles(tile)
        self._agent_mask = np.zeros((view, view), np.int64)
        self._agent_mask[-1, view // 2] = 1
        self._shape = view * tile, view * tile, 3
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, self._shape, np.uint8),
            codes=spaces.Box(0, max(_CODE_SIZES), (view, view, 3), np.uint8),
            direction=spaces.Discrete(4),
            mission=spaces.Text(2**16),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset the level with `seed`."""
        with redirect_stdout(io.StringIO()):  # BabyAI prints each layout that it rejects.
            observation, info = self.env.reset(seed=seed, options=options)
        return self._wrap_observation(observation), info

    def step(self, action: Any) -> Any:
        """Apply `action`. A positive reward sets info["won"]."""
        observation, reward, terminated, truncated, _ = self.env.step(action)
        info = {"won": float(reward) > 0}
        return self._wrap_observation(observation), reward, terminated, truncated, info

    def _wrap_observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        observation["codes"] = observation.pop("image")
        lazy = _LazyObservation(observation)
        lazy.render_image = self._render_image
        return lazy

    def _render_image(self, codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        cells: NDArray[np.uint8] = self._tiles[self._agent_mask, *codes.T]
        return cells.swapaxes(1, 2).reshape(self._shape)
