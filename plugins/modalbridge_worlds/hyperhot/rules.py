"""Hyperhot's rules, as numba kernels over an array of games."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

WIDTH, HEIGHT = 160, 210
SHIP_Y, ENEMY_Y = 184, 40
ENEMIES, INITIAL_ENEMY_X = 4, (32, 64, 96, 128)
TIME_LIMIT = 450
FIRE_INTERVAL = 6  # Env steps between enemy firing opportunities.
WIN_REWARD, LOSS_REWARD = 10.0, -1.0

# A SPENT shot, bullet or enemy is still rendered, audible and collidable until the next step.
ABSENT, LIVE, SPENT = 0, 1, 2
ANY_SHOOTER = -1

GAME = np.dtype(
    [
        ("random", np.uint64),
        ("frame", np.int32),
        ("ship_x", np.int32),
        ("movement", np.int32),
        ("direction", np.int32),
        ("shot", np.int32),
        ("shot_x", np.int32),
        ("shot_y", np.int32),
        ("shot_born", np.int32),
        ("enemy", np.int32, ENEMIES),
        ("enemy_x", np.int32, ENEMIES),
        ("bullet", np.int32, ENEMIES),
        ("bullet_x", np.int32, ENEMIES),
        ("bullet_y", np.int32, ENEMIES),
        ("bullet_born", np.int32, ENEMIES),
        ("script", np.int8, TIME_LIMIT // FIRE_INTERVAL),  # Shooters of a replayed game.
    ],
    align=True,
)
Game = Any  # One record of GAME, which has no static type.
Games = NDArray[np.void]
Integers = NDArray[np.int64]


@njit(cache=True)
def _sample_integer(game: Game, bound: int) -> int:
    """Sample from range(bound) with SplitMix64. Each game has an independent RNG state."""
    game.random += np.uint64(0x9E3779B97F4A7C15)
    bits = game.random
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return int(bits >> np.uint64(33)) % bound


@njit(cache=True)
def reset(games: Games, env_indices: Integers, seeds: Integers) -> None:
    """Reset the `games` at `env_indices` in place, with one of `seeds` each."""
    for i, env_index in enumerate(env_indices):
        game = games[env_index]
        game.random = np.uint64(seeds[i])
        game.frame = 0
        game.ship_x = 10 + _sample_integer(game, 121)
        game.movement = 0
        game.direction = 2 * _sample_integer(game, 2) - 1
        game.shot = ABSENT
        game.script[:] = ANY_SHOOTER
        game.enemy[:], game.bullet[:] = LIVE, ABSENT
        game.enemy_x[:] = INITIAL_ENEMY_X


@njit(cache=True)
def _move_ship(game: Game, action: int) -> None:
    if action != 3:  # Shooting alone keeps the previous movement.
        game.movement = (0, -1, 1)[action % 3]
    if action >= 3 and game.shot == ABSENT:
        game.shot, game.shot_born = LIVE, game.frame
        game.shot_x, game.shot_y = game.ship_x, 180
    left_edge = game.ship_x - 12
    if (game.movement < 0 and left_edge < 10) or (game.movement > 0 and left_edge > 130):
        game.movement = 0
    game.ship_x += 5 * game.movement


@njit(cache=True)
def _move_shot(game: Game) -> None:
    if game.shot == SPENT:
        game.shot = ABSENT
    elif game.shot == LIVE:
        game.shot_y -= 6
        if game.shot_y < 3:
            game.shot = SPENT


@njit(cache=True)
def _remove_hit_enemies(game: Game) -> int:
    """Remove the SPENT enemies of `game`, and return the number still LIVE."""
    live_count = 0
    for enemy in range(ENEMIES):
        if game.enemy[enemy] == SPENT:
            game.enemy[enemy] = ABSENT
        live_count += game.enemy[enemy] == LIVE
    return live_count


@njit(cache=True)
def _can_fire(game: Game, enemy: int, shooter: int) -> bool:
    selected = shooter < 0 or shooter == enemy
    return bool(selected and game.enemy[enemy] == LIVE and game.bullet[enemy] == ABSENT)


@njit(cache=True)
def _fire_bullet(game: Game) -> None:
    shooter = game.script[min(game.frame, TIME_LIMIT) // FIRE_INTERVAL - 1]
    candidates = [enemy for enemy in range(ENEMIES) if _can_fire(game, enemy, shooter)]
    if candidates:
        enemy = candidates[_sample_integer(game, len(candidates))]
        game.bullet[enemy], game.bullet_born[enemy] = LIVE, game.frame
        game.bullet_x[enemy], game.bullet_y[enemy] = game.enemy_x[enemy], 48


@njit(cache=True)
def _move_enemies_and_bullets(game: Game) -> None:
    for enemy in range(ENEMIES):
        if game.enemy[enemy] == LIVE:
            if game.enemy_x[enemy] - 8 <= 5:
                game.direction = 1
            elif game.enemy_x[enemy] + 8 >= 155:
                game.direction = -1
    for enemy in range(ENEMIES):
        game.enemy_x[enemy] += game.direction
        if game.bullet[enemy] == SPENT:
            game.bullet[enemy] = ABSENT
        elif game.bullet[enemy] == LIVE:
            game.bullet_y[enemy] += 6
            if game.bullet_y[enemy] - 3 > HEIGHT:
                game.bullet[enemy] = SPENT


@njit(cache=True)
def _find_bullet_within(game: Game, x: int, y: int, squared_distance: int) -> int:
    """Return the index of the first bullet within `squared_distance` of (x, y), or -1."""
    for enemy in range(ENEMIES):
        dx, dy = game.bullet_x[enemy] - x, game.bullet_y[enemy] - y
        if game.bullet[enemy] != ABSENT and dx * dx + dy * dy <= squared_distance:
            return enemy
    return -1


@njit(cache=True)
def _resolve_shot_collisions(game: Game) -> None:
    blocked = _find_bullet_within(game, game.shot_x, game.shot_y, 71)
    if blocked >= 0:
        game.shot = game.bullet[blocked] = SPENT
    for enemy in range(ENEMIES):
        dx, dy = game.enemy_x[enemy] - game.shot_x, ENEMY_Y - game.shot_y
        if game.enemy[enemy] == LIVE and dx * dx + dy * dy <= 242:
            game.shot = game.enemy[enemy] = SPENT
            return


@njit(cache=True)
def step(games: Games, env_indices: Integers, actions: Integers) -> NDArray[np.float64]:
    """Apply `actions` to the `games` at `env_indices`, and return the rewards.

    A reward is non-zero exactly when the episode terminates.
    """
    rewards = np.zeros(len(env_indices))
    for i, env_index in enumerate(env_indices):
        game = games[env_index]
        game.frame += 1
        _move_ship(game, actions[i])
        _move_shot(game)
        live_count = _remove_hit_enemies(game)
        if live_count:
            if game.frame % FIRE_INTERVAL == 0:
                _fire_bullet(game)
            _move_enemies_and_bullets(game)
        if game.frame >= TIME_LIMIT or _find_bullet_within(game, game.ship_x, SHIP_Y, 285) >= 0:
            rewards[i] = LOSS_REWARD
        elif not live_count:
            rewards[i] = WIN_REWARD
        elif game.shot != ABSENT:
            _resolve_shot_collisions(game)
    return rewards
