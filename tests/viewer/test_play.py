"""The viewer: window, keyboard control, audio, and GIF and MP4 recording."""

import io
import os
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pygame
import pytest
import torch
from PIL import Image, ImageSequence

import modalbridge as mb
from modalbridge.pipeline.saved_run import DEMO_DIRECTORY, SavedRun
from modalbridge.viewer import recording
from modalbridge.viewer.canvas import Canvas, enhance_contrast
from modalbridge.viewer.game import map_keys_to_action
from modalbridge.viewer.loading import load_game
from modalbridge.viewer.screen import draw_screen
from modalbridge.viewer.sensor_schedule import iter_recording_frames
from modalbridge.viewer.stereo import SAMPLE_RATE, mix_stereo
from modalbridge.viewer.window import Window
from tests.support.toys import MINIMAL, CounterConfig, CounterWorld, run_cli, run_python

FIRST_EPISODE_SEED = mb.evaluation_seeds(0, 1)[0]
SHORT_EVALUATION = {"protocol.episodes": 1, "protocol.controls": False}
# Pixel regions of the env render panel and the generated image panel.
WORLD_REGION, GENERATED_REGION = np.s_[120:530, 30:340], np.s_[120:530, 380:690]


@pytest.fixture(autouse=True)
def _dummy_audio_driver(monkeypatch):
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    yield
    pygame.quit()


@pytest.fixture
def window():
    with load_game() as game:
        yield Window(game)


def press_keys(window, *keys, frames=1):
    """Press `keys`, process `frames` frames, then release the keys."""
    for key in keys:
        pygame.event.post(pygame.Event(pygame.KEYDOWN, key=pygame.key.key_code(key)))
    for _ in range(frames):
        window.process_frame()
    for key in keys:
        pygame.event.post(pygame.Event(pygame.KEYUP, key=pygame.key.key_code(key)))


def compute_bright_fraction(image):
    """Return the fraction of pixels with any channel above 150."""
    return (np.asarray(image).max(axis=2) > 150).mean()


def capture_screen(window):
    return pygame.surfarray.array3d(window.surface).swapaxes(0, 1)


def train_run(recipe, settings):
    return mb.run(mb.Recipe.load(recipe, settings | SHORT_EVALUATION), progress=False).folder


def test_digit_keys_toggle_policy_modalities(window):
    policy = mb.Policy.load(DEMO_DIRECTORY / "seed-0/policy")
    env = mb.make_env("hyperhot", render_mode="rgb_array")
    observations, _ = env.reset(seed=FIRST_EPISODE_SEED)
    both = ["image", "sound"]
    for keys, sensors in [("", both), ("1", ["sound"]), ("12", ["image"]), ("2", both)]:
        press_keys(window, *keys, frames=9)
        for _ in range(9):
            observations, *_ = env.step(policy.act({name: observations[name] for name in sensors}))
        assert window.game.inspector.active_modalities == sensors
        assert np.array_equal(window.game.image, env.render())
        assert (compute_bright_fraction(capture_screen(window)[WORLD_REGION]) > 0) == (
            "image" in sensors
        )


def mask_black_images(inspector, monkeypatch):
    """Make the policy report every all-zero image as absent, and return the images it receives."""
    controller, images = inspector.policy.controller, []
    forward = controller.forward

    def forward_with_mask(observations, present, state):
        images.append(observations["image"])
        return forward(observations, present | {"image": images[-1].bool().any()[None]}, state)

    monkeypatch.setattr(controller, "forward", forward_with_mask)
    return images


def test_blackout_key_gives_the_policy_black_frames_and_shows_its_status(window, monkeypatch):
    inspector, texts = window.game.inspector, []
    images, draw_text = mask_black_images(inspector, monkeypatch), Canvas.draw_text
    monkeypatch.setattr(
        Canvas,
        "draw_text",
        lambda self, text, *args, **kwargs: (
            texts.append(text) or draw_text(self, text, *args, **kwargs)
        ),
    )
    press_keys(window, "b", frames=3)
    assert [bool(image.any()) for image in images] == [False] * 4
    assert inspector.status == {"image": "absent", "sound": "used"}
    assert {"absent", "The agent plays by sound alone", "restore camera"} <= set(texts)
    assert compute_bright_fraction(capture_screen(window)[WORLD_REGION]) == 0
    press_keys(window, "b", frames=5)
    assert images[-1].any()
    assert inspector.active_modalities == ["image", "sound"]
    assert "black out camera" in texts


@pytest.mark.parametrize("is_detected", [True, False])
def test_recording_uses_black_frames_if_the_policy_detects_them(is_detected, monkeypatch):
    with load_game() as game:
        inspector = game.inspector
        images = mask_black_images(inspector, monkeypatch)
        if not is_detected:
            monkeypatch.setattr(inspector, "detects_blackout", lambda _: False)
        list(iter_recording_frames(game, 8))
    assert ("image" in inspector.enabled, not images[-1].any()) == (is_detected, is_detected)
    assert inspector.active_modalities == ["sound"]


def test_generated_image_correlates_with_disabled_camera(window):
    press_keys(window, "1", frames=20)
    inspector = window.game.inspector
    generated, true = (
        inspector.generate_preview().flatten().numpy(),
        inspector.preview_input("image").flatten().numpy(),
    )
    assert np.corrcoef(generated, true)[0, 1] > 0.8
    assert compute_bright_fraction(capture_screen(window)[GENERATED_REGION]) > 0.01
    press_keys(window, "0")
    assert compute_bright_fraction(capture_screen(window)[WORLD_REGION]) > 0.01
    assert inspector.active_modalities == ["sound"]


def test_low_contrast_preview_is_enhanced(window, monkeypatch):
    preview = torch.full((20, 20), 92, dtype=torch.uint8)
    preview[8:12, 8:12], preview[:3, :3] = 82, 240  # The corner is a bright outlier.
    monkeypatch.setattr(window.game.inspector, "generate_preview", lambda: preview)
    blue = np.asarray(draw_screen(window.game))[GENERATED_REGION][..., 2].astype(int)
    assert blue[205, 40] - blue[205, 152] > 128


def test_enhance_contrast_leaves_dark_image_unchanged():
    dark_image = np.zeros((20, 20), np.uint8)
    dark_image[3, 3] = 40
    assert np.array_equal(enhance_contrast(dark_image), dark_image)


def test_manual_control_steps_env_and_hides_images_when_camera_is_disabled(window):
    env = mb.make_env("hyperhot", render_mode="rgb_array")
    env.reset(seed=FIRST_EPISODE_SEED)
    moves = [(["return", "1"], 0), (["right"], 2), (["space", "left"], 4), (["f5"], 0)]
    for keys, action in moves:
        press_keys(window, *keys, frames=3)
        for _ in range(3):
            env.step(action)
        assert np.array_equal(window.game.image, env.render())
    assert (
        compute_bright_fraction(capture_screen(window)[WORLD_REGION])
        == compute_bright_fraction(capture_screen(window)[GENERATED_REGION])
        == 0
    )
    press_keys(window, "return")
    assert compute_bright_fraction(capture_screen(window)[GENERATED_REGION]) > 0


def test_pause_restart_and_stepping_with_all_sensors_disabled(window):
    game = window.game
    press_keys(window, frames=2)
    press_keys(window, "tab", frames=3)
    assert game.env_step == 2
    assert not mix_stereo(game).any()
    press_keys(window, "tab", "backspace", "1", "2", frames=3)
    assert (game.env_step, game.inspector.active_modalities, game.agent_action.tolist()) == (
        3,
        [],
        [0],
    )


def test_escape_closes_window_and_missing_audio_device_only_warns(monkeypatch, caplog):
    sleep_durations = []

    def fake_sleep(seconds):
        sleep_durations.append(seconds)
        pygame.event.post(pygame.Event(pygame.KEYDOWN, key=pygame.K_ESCAPE))

    monkeypatch.setenv("SDL_AUDIODRIVER", "absent")
    monkeypatch.setattr("modalbridge.viewer.window.time.sleep", fake_sleep)
    mb.play_run()
    assert len(sleep_durations) == 2
    assert "no audio device" in caplog.text


def test_mixer_receives_stereo_samples(window):
    window.process_frame()
    assert pygame.mixer.get_init() == (SAMPLE_RATE, -16, 2)
    channel = pygame.mixer.Channel(0)
    assert (channel.get_queue() or channel.get_sound()).get_raw() == mix_stereo(
        window.game
    ).tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="Other platforms always have a display.")
def test_missing_display_error_suggests_recording():
    display_variables = "SDL_VIDEODRIVER", "DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR"
    process = run_cli(
        "play", env={k: v for k, v in os.environ.items() if k not in display_variables}, timeout=120
    )
    assert process.returncode == 2
    assert "no display" in process.stderr
    assert "--record FILE.gif" in process.stderr


def test_play_command_module_imports_no_heavy_dependency():
    heavy = "{'torch', 'pygame', 'PIL', 'numpy'}"
    assert (
        run_python(f"import sys, modalbridge.cli.play; print({heavy} & set(sys.modules))")
        == "set()"
    )


@pytest.mark.parametrize("louder", [0, 1])
def test_nearer_microphone_is_the_louder_stereo_channel(louder):
    near, far = {"x": 80, "y": 40}, {"x": 80, "y": 400}
    pair = [far, near] if louder else [near, far]
    with load_game(overrides={"world.microphones": pair * 2}) as game:
        sound = mix_stereo(game).astype(float)
        assert sound.shape == (SAMPLE_RATE // 30, 2)
        assert sound[:, louder].std() > 100 * sound[:, 1 - louder].std()
        # The enemies' two tones have periods of 169 and 134 samples at 31,400 Hz.
        frequency = 30 * np.abs(np.fft.rfft(sound[:, louder])).argmax()
        assert min(abs(frequency - 31_400 / period) for period in (169, 134)) < 30
        game.inspector.set_enabled(["image"])
        assert not mix_stereo(game).any()


def test_recording_disables_image_mid_episode_and_policy_wins():
    with load_game() as game:
        timeline = [
            (game.env_step, game.inspector.active_modalities, game.is_render_hidden)
            for _ in iter_recording_frames(game, 360)
        ]
        assert game.inspector.blacked_out == ["image"]
    assert timeline[:60] == [(frame, ["image", "sound"], False) for frame in range(60)]
    assert timeline[62] == (62, ["sound"], True)
    assert all(is_hidden for _, _, is_hidden in timeline[60:])
    assert game.results[0].won


def test_gif_has_requested_duration_and_requires_overwrite():
    with Image.open(mb.record_run(None, "a/demo.gif", seconds=1)) as gif:
        frames = [
            (frame.info["duration"], np.array(frame.convert("RGB")))
            for frame in ImageSequence.Iterator(gif)
        ]
    assert sum(duration for duration, _ in frames) == 1000
    assert [compute_bright_fraction(image[WORLD_REGION]) > 0 for _, image in frames] == [
        True
    ] * 4 + [False] * 11
    before = Path("a/demo.gif").read_bytes()
    with pytest.raises(mb.InputError, match="--overwrite"):
        mb.record_run(None, "a/demo.gif", seconds=0.1)
    assert Path("a/demo.gif").read_bytes() == before
    mb.record_run(None, "a/demo.gif", seconds=0.1, sensors=["sound"], overwrite=True)
    with Image.open("a/demo.gif") as gif:
        assert compute_bright_fraction(np.array(gif.convert("RGB"))[WORLD_REGION]) == 0


def test_mp4_stereo_track_is_synchronized_with_video():
    mb.record_run(None, "demo.mp4", seconds=1.5)
    assert imageio_ffmpeg.count_frames_and_secs("demo.mp4")[0] == 45
    decode = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", "demo.mp4", "-f", "s16le", "-"]
    process = subprocess.run(decode, capture_output=True, check=True)
    assert b"44100 Hz, stereo" in process.stderr
    assert b" 30 fps" in process.stderr
    track = np.frombuffer(process.stdout, "<i2").reshape(-1, 2)
    with load_game() as game:
        expected = np.concatenate([mix_stereo(state) for state in iter_recording_frames(game, 45)])
    assert len(expected) == 1.5 * SAMPLE_RATE
    assert 0 <= len(track) - len(expected) < 1024  # AAC pads its last block.
    for channel in range(2):
        assert np.corrcoef(track[: len(expected), channel], expected[:, channel])[0, 1] > 0.95


@pytest.mark.parametrize(
    ("directory", "file", "options", "message"),
    [
        (".", "a.gif", {}, "Pass the output directory"),
        (None, "a.webm", {}, r"Use \.gif"),
        (None, "a.gif", {"seconds": 61}, r"seconds=61 must be in \(0, 60\]"),
        (None, "a.gif", {"seconds": float("nan")}, r"seconds=nan must be in \(0,"),
        (None, "a.gif", {"sensors": ["suond"]}, "Did you mean 'sound'"),
        (None, "a.gif", {"seed": 7}, "no seed 7"),
        (None, "a.gif", {"overrides": {"agent.steps": 1}}, "Cannot override agent.steps"),
        (None, "a.gif", {"overrides": {"world.microphones": [{"x": 0, "y": 0}]}}, "'sound'"),
        (None, "a.mp4", {}, "video extra with: .*pip install"),
    ],
)
def test_record_run_rejects_invalid_arguments(directory, file, options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(mb.InputError, match=message):
        mb.record_run(directory, file, **options)
    assert not Path(file).exists()


def test_clip_is_truncated_to_size_limit(monkeypatch):
    run = SavedRun.open(DEMO_DIRECTORY)
    full_clip = recording.record_clip(run, 0, 20)
    monkeypatch.setattr(recording, "MAX_CLIP_BYTES", len(full_clip) - 1)
    truncated_clip = recording.record_clip(run, 0, 20)
    assert len(truncated_clip) < len(full_clip)
    assert (
        1
        < Image.open(io.BytesIO(truncated_clip)).n_frames
        < Image.open(io.BytesIO(full_clip)).n_frames
        == 10
    )


def test_viewer_supports_continuous_actions_and_vector_modalities():
    with load_game(train_run("pendulum_avae_ddpg", MINIMAL), sensors=["image"]) as game:
        window, env = Window(game), mb.make_env("pendulum", render_mode="rgb_array")
        assert game.inspector.generate_preview().shape == (1, 6)  # The disabled sound modality.
        env.reset(seed=FIRST_EPISODE_SEED)
        for keys, torque in [(["return"], 0), (["left"], 2), (["right"], -2)]:
            press_keys(window, *keys, frames=4)
            for _ in range(4):
                env.step([torque])
            assert np.array_equal(game.image, env.render())


def test_viewer_supports_recurrent_suite_without_encoder():
    overrides = {"data.pairs": 200, "agent.worlds": 4, "agent.steps": 128}
    modalities = {
        "modalities.codes.type": "grid",
        "modalities.direction.type": "grid",
        "protocol.train": ["codes", "direction", "image", "mission"],
    }
    directory = train_run(
        "minigrid_pbl", overrides | modalities | {"only_tasks": ["fetch", "red_ball"]}
    )
    with load_game(directory) as game:
        window, inspector = Window(game), game.inspector
        press_keys(window, frames=2)
        scores = inspector.compute_action_scores()
        assert scores.are_probabilities
        assert sum(scores.values) == pytest.approx(1)
        assert np.argmax(scores.values) == inspector.env_action
        assert (inspector.image_modalities, inspector.generate_preview()) == (
            ["codes", "image"],
            None,
        )

        # There is no no-op action, so the env does not step until a sensor or key selects one.
        press_keys(window, "backspace", "1", frames=2)
        assert (game.task, game.env_step) == ("red_ball", 0)
        assert inspector.preview_input("mission") == "go to the red ball"
        press_keys(window, "1", "return", frames=2)
        assert game.env_step == 0

        memory, before = inspector.policy.controller.memory, inspector._state["memory"]
        direction = int(inspector.preview_input("direction"))
        inspector.agent_action = torch.tensor([5])
        press_keys(window, "right")
        assert int(inspector.preview_input("direction")) == (direction + 1) % 4
        expected = memory.step(
            inspector._state["latent"], torch.tensor([1]), torch.tensor([False]), before
        )
        assert torch.equal(inspector._state["memory"], expected)


def test_env_without_rendering_error_suggests_render_mode():
    tables = {
        "world": {"type": "gymnasium", "id": "CartPole-v1"},
        "modalities": {"observation": {"type": "vector"}},
        "data": {"pairs": 100},
        "agent": {"type": "dqn", "steps": 160, "worlds": 2, "warm_up": 32},
        "protocol": {"type": "direct", "train": ["observation"], "episodes": 1, "controls": False},
    }
    directory = mb.run(mb.Recipe.from_dict(tables), progress=False).folder
    assert recording.record_clip(SavedRun.open(directory), 0) is None
    with pytest.raises(mb.InputError, match=r"--set world\.kwargs\.render_mode=rgb_array"):
        mb.record_run(directory, "a.gif")
    with load_game(directory, overrides={"world.kwargs.render_mode": "rgb_array"}) as game:
        assert list(game.controls.values()) == [("left",), ("right",)]
        assert compute_bright_fraction(np.array(draw_screen(game))[WORLD_REGION]) > 0.5


def test_default_controls_cover_every_action():
    class ManyActions(CounterConfig):
        def spec(self):
            return super().spec().model_copy(update={"actions": mb.DiscreteActions(count=40)})

    world = CounterWorld(ManyActions())
    controls, actions = world.controls(0), world.spec.actions
    assert [int(map_keys_to_action({*keys}, controls, actions)) for keys in controls.values()] == [
        *range(40)
    ]
    assert map_keys_to_action(set(), controls, actions) is None
    world = CounterWorld(CounterConfig(continuous=True))
    assert map_keys_to_action({"left", "up"}, world.controls(0), world.spec.actions).tolist() == [
        [-1, 1]
    ]


@pytest.mark.parametrize(
    ("name", "settings", "action", "index", "keys"),
    [
        ("atari", {"game": "boxing"}, "up left fire", 15, {"up", "left", "space"}),
        ("doom", {"sound": False, "buttons": ["attack", "turn_left"]}, "turn left", 2, {"left"}),
    ],
)
def test_atari_and_doom_controls_map_keys_to_named_actions(name, settings, action, index, keys):
    world = mb.make_world(name, **settings)
    world.reset(np.array([0]), np.array([0]))
    controls = world.controls(0)
    world.close()
    assert list(controls)[index] == action
    assert int(map_keys_to_action(keys, controls, world.spec.actions)) == index
