"""An Arcade Learning Environment env that keeps the audio of skipped frames."""

from typing import Any

import gymnasium
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from gymnasium import spaces

import modalbridge as mb

from . import FRAME_RATE, SAMPLES, AtariConfig

SILENCE, ACTION_COUNT = 128, 18
KEYS = {"UP": "up", "DOWN": "down", "LEFT": "left", "RIGHT": "right", "FIRE": "space"}


def _parse_action_name(action: str) -> tuple[str, tuple[str, ...]]:
    """Return the label and keyboard keys of an ALE `action` name such as UPLEFTFIRE."""
    parts = [part for part in KEYS if part in action]
    return " ".join(parts).lower() or "nothing", tuple(KEYS[part] for part in parts)


class AtariEnv(gymnasium.Env[dict[str, Any], Any]):
    """An Atari env with image, sound and RAM observations.

    ale-py's env keeps only the last frame's audio, and copies every screen.
    """

    render_mode = "rgb_array"

    def __init__(self, config: AtariConfig) -> None:
        if config.game not in (games := roms.get_all_rom_ids()):
            raise mb.InputError(f"Unknown game. {mb.suggest_name(config.game, games)}")
        self._rom_path = str(roms.get_rom_path(config.game))
        if not ALEInterface.isSupportedROM(self._rom_path):  # Loading it would exit the process.
            raise mb.InputError("ALE has no single-player rules for this ROM. Choose another game.")
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._config, self._ale = config, ALEInterface()
        self._ale.setFloat("repeat_action_probability", config.sticky)
        self._ale.setBool("sound_obs", True)
        self._load_rom(0)
        # Skiing reports only nine legal actions, and treats the others as NOOP.
        all_actions = [Action(index) for index in range(ACTION_COUNT)]
        self._actions = all_actions if config.all_actions else self._ale.getMinimalActionSet()
        self._screen = self._ale.getScreenRGB if config.colour else self._ale.getScreenGrayscale
        shapes = {"image": self._screen().shape, "sound": (config.skip * SAMPLES,), "ram": (128,)}
        self.observation_space = spaces.Dict(
            {name: spaces.Box(0, 255, shape, np.uint8) for name, shape in shapes.items()}
        )
        self.action_space = spaces.Discrete(len(self._actions))
        self.dt = config.skip / FRAME_RATE
        self.play_controls = dict(_parse_action_name(action.name) for action in self._actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Start the episode that ale-py's env starts for `seed`. The first audio is silence."""
        super().reset(seed=seed)
        self._load_rom(int(np.random.SeedSequence(seed).generate_state(2).view(np.int32)[1]))
        self._ale.reset_game()
        sound = np.full(self._config.skip * SAMPLES, SILENCE, np.uint8)
        return {"image": self._screen(), "sound": sound, "ram": self._ale.getRAM()}, {}

    def step(self, action: int) -> Any:
        """Repeat `action` for `config.skip` emulator frames, and concatenate their audio."""
        reward, sounds = 0, []
        for remaining in reversed(range(self._config.skip)):
            if not remaining:
                previous = self._screen()
            reward += self._ale.act(self._actions[action])
            sounds.append(self._ale.getAudio())
        # Max-pool two frames, because some games draw a sprite only on alternate frames.
        image = np.maximum(previous, self._screen()) if self._config.skip > 1 else self._screen()
        observation = {"image": image, "sound": np.concatenate(sounds), "ram": self._ale.getRAM()}
        return observation, reward, self._ale.game_over(), False, {}

    def render(self) -> Any:
        """Return the screen as uint8 [height, width, 3]."""
        return self._ale.getScreenRGB()

    def _load_rom(self, seed: int) -> None:
        """Load the ROM with `seed`. The emulator applies a seed only when it loads a ROM."""
        self._ale.setInt("random_seed", seed)
        self._ale.loadROM(self._rom_path)
