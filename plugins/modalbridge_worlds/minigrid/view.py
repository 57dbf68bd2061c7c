"""A faster MiniGrid `gen_obs` that visits only the cells visible to the agent.

MiniGrid copies, rotates and scans the full view, which takes most of the time of an env step.
"""

from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np
from minigrid.core.constants import COLOR_TO_IDX, DIR_TO_VEC, OBJECT_TO_IDX
from minigrid.core.world_object import Wall
from minigrid.minigrid_env import MiniGridEnv

EMPTY = bytes([OBJECT_TO_IDX["empty"], 0, 0])
UNSEEN = bytes([OBJECT_TO_IDX["unseen"], 0, 0])
WALLS = {color: bytes(Wall(color).encode()) for color in COLOR_TO_IDX}
OUTSIDE, _BORDER_WALL = -1, Wall()


def build_fast_view_class(level: type[MiniGridEnv]) -> Any:
    """Return a subclass of `level` with the fast `gen_obs`, or `level` if it has a custom view."""
    methods = "gen_obs", "gen_obs_grid", "get_view_exts"
    if any(getattr(level, name) is not getattr(MiniGridEnv, name) for name in methods):
        return level
    return type(level.__name__, (level,), {"gen_obs": _compute_observation, "__module__": __name__})


def _compute_observation(env: Any) -> dict[str, Any]:
    """Flood-fill the view of `env`. A cell's index is `column * size + row`; sets are bitmasks."""
    size, grid, (x, y) = env.agent_view_size, env.grid, env.agent_pos
    grid_indices = _map_to_grid(grid.width, grid.height, int(x), int(y), env.agent_dir, size)
    cells, neighbors, codes = grid.grid, _compute_neighbor_masks(size), [UNSEEN] * size**2
    agent = size // 2 * size + size - 1
    frontier = visited = (1 << size**2) - 1 if env.see_through_walls else 1 << agent
    while frontier:
        index = frontier.bit_length() - 1
        frontier ^= 1 << index
        grid_index = grid_indices[index]
        cell = _BORDER_WALL if grid_index == OUTSIDE else cells[grid_index]
        if type(cell) is Wall:  # Fast path for the most common cell, which saves two calls.
            codes[index] = WALLS[cell.color]
            continue
        codes[index] = EMPTY if cell is None else bytes(cell.encode())
        if cell is None or cell.see_behind():
            frontier |= neighbors[index] & ~visited
            visited |= frontier
    codes[agent] = bytes(env.carrying.encode()) if env.carrying else EMPTY
    image = np.ndarray((size, size, 3), np.uint8, bytearray().join(codes))
    return {"image": image, "direction": env.agent_dir, "mission": env.mission}


@lru_cache(maxsize=8192)
def _map_to_grid(width: int, height: int, x: int, y: int, direction: int, size: int) -> list[int]:
    """Map each view index to its index in the grid's cell list, or to OUTSIDE."""
    dx, dy = DIR_TO_VEC[direction].tolist()
    offsets = product(range(-(size // 2), size - size // 2), reversed(range(size)))
    cells = ((x + dx * ahead - dy * right, y + dy * ahead + dx * right) for right, ahead in offsets)
    return [j * width + i if 0 <= i < width and 0 <= j < height else OUTSIDE for i, j in cells]


@cache
def _compute_neighbor_masks(size: int) -> list[int]:
    """Return, per view index, a bitmask of the cells visible through it: 2 beside, 3 beyond."""
    return [
        sum(
            1 << (i * size + j)
            for i, j in product(range(column - 1, column + 2), (row - 1, row))
            if 0 <= i < size and j >= 0
        )
        for column, row in product(range(size), repeat=2)
    ]
