"""A ViZDoom env. ViZDoom's Gymnasium env cannot pass the game arguments that audio needs."""

import math
import sys
from contextlib import chdir
from ctypes.util import find_library
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium
import numpy as np
import vizdoom
from gymnasium import spaces

import modalbridge as mb

from . import SAMPLE_RATE, TICS_PER_SECOND, DoomConfig

HEIGHT, WIDTH = 120, 160
KEYS = {
    "attack": "space", "use": "e", "move left": "a", "move right": "d", "move forward": "up",
    "move backward": "down", "turn left": "left", "turn right": "right",
}  # fmt: skip


@cache
def _require_openal() -> None:
    """Raise InputError if OpenAL is missing on Linux, where the audio would be silent."""
    if sys.platform == "linux" and find_library("openal") is None:
        raise mb.InputError("Audio requires OpenAL. Install it with: apt install libopenal1")


class DoomEnv(gymnasium.Env[dict[str, Any], Any]):
    """One ViZDoom game with image and optional stereo sound observations."""

    render_mode = "rgb_array"

    def __init__(self, config: DoomConfig) -> None:
        paths = {path.stem: path for path in Path(vizdoom.scenarios_path).glob("*.cfg")}
        if config.scenario not in paths:
            raise mb.InputError(f"Unknown scenario. {mb.suggest_name(config.scenario, paths)}")
        self._config, self._game = config, vizdoom.DoomGame()
        game, formats = self._game, vizdoom.ScreenFormat
        game.load_config(str(paths[config.scenario]))
        game.set_mode(vizdoom.Mode.PLAYER)  # Multiplayer scenarios would run on the wall clock.
        game.set_window_visible(False)
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(formats.RGB24 if config.colour else formats.GRAY8)
        game.set_audio_buffer_enabled(config.sound)
        if config.buttons:
            game.set_available_buttons([getattr(vizdoom.Button, x.upper()) for x in config.buttons])
        shape = (HEIGHT, WIDTH, 3) if config.colour else (HEIGHT, WIDTH)
        sensors: dict[str, spaces.Space[Any]] = {"image": spaces.Box(0, 255, shape, np.uint8)}
        if config.sound:
            _require_openal()
            game.set_audio_sampling_rate(vizdoom.SamplingRate.SR_22050)
            game.set_audio_buffer_size(config.skip)
            game.add_game_args("+snd_efx 0")  # With effects enabled, OpenAL can abort at startup.
            samples = SAMPLE_RATE // TICS_PER_SECOND * config.skip
            sensors["sound"] = spaces.Box(-(2**15), 2**15 - 1, (2, samples), np.int16)
        self.observation_space = spaces.Dict(sensors)
        buttons = game.get_available_buttons()
        presses, is_delta = np.eye(len(buttons)), list(map(vizdoom.is_delta_button, buttons))
        # A delta button is an axis, so it has a second action for the negative direction.
        states = [np.zeros((1, len(buttons))), presses, -presses[is_delta]]
        self._button_states = np.concatenate(states).tolist()
        self.action_space = spaces.Discrete(len(self._button_states))
        self.dt = config.skip / TICS_PER_SECOND
        names = [b.name.lower().replace("_", " ") for b in buttons]
        controls = {"nothing": (), **{name: (KEYS[name],) for name in names if name in KEYS}}
        self.play_controls = controls if len(controls) == len(self._button_states) else None
        # ViZDoom writes its config file to the working directory.
        self._directory = TemporaryDirectory(ignore_cleanup_errors=True)
        with chdir(self._directory.name):
            game.init()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Start an episode with a game seed derived from `seed`."""
        super().reset(seed=seed)
        self._game.set_seed(int(self.np_random.integers(2**32)))
        self._game.new_episode()
        self._tics_left = self._game.get_episode_timeout() or math.inf
        self._update_observation()
        return self._observation, {}

    def step(self, action: int) -> Any:
        """Hold the button for `action` for `config.skip` tics. A timeout is a truncation."""
        game, buttons = self._game, self._button_states[action]
        # A finished game has no state, so a timeout's observation is from one tic before it.
        tics = int(min(self._config.skip, self._tics_left - 1))
        reward = game.make_action(buttons, tics) if tics else 0.0
        self._tics_left -= tics
        if not game.is_episode_finished():
            self._update_observation()
            if tics < self._config.skip:
                reward += game.make_action(buttons, 1)
        finished, timed_out = game.is_episode_finished(), game.is_episode_timeout_reached()
        return self._observation, reward, finished and not timed_out, timed_out, {}

    def render(self) -> Any:
        """Return the last image as uint8 [height, width, 3]."""
        image = self._observation["image"]
        return image if self._config.colour else np.stack([image] * 3, axis=-1)

    def close(self) -> None:
        """Stop the game process and delete its temporary directory."""
        self._game.close()
        self._directory.cleanup()

    def _update_observation(self) -> None:
        state = self._game.get_state()
        self._observation = {"image": state.screen_buffer}
        if self._config.sound:
            self._observation["sound"] = np.asarray(state.audio_buffer).T
