import io
import math
import wave
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import modalbridge as mb
from modalbridge_modalities.image import ImageConfig
from modalbridge_modalities.image.modality import Image
from modalbridge_modalities.sound import SoundConfig
from modalbridge_modalities.sound.modality import Sound
from tests.support.toys import (
    TINY,
    SignpostWorld,
    hash_weights,
    make_pairs,
    make_signpost_recipe,
    make_vector_encoder,
    run_cli,
)


@pytest.mark.parametrize("kind", ["avae", "muse", "gmc"])
def test_saved_policy_generates_target_modality_in_unscaled_units(kind):
    encoder = {"type": kind, "steps": 400, "decoder_steps": 400, "learning_rate": 0.005}
    result = mb.run(make_signpost_recipe(encoder=encoder, agent={"steps": 200}), progress=False)
    policy = mb.Policy.load(result.folder / "seed-0/policy")
    generated = mb.generate(policy, {"sign": np.eye(3)}, "voice")
    np.testing.assert_allclose(generated.values, SignpostWorld.CODES["voice"], rtol=0.15)
    assert generated.values[:, 0].argsort().tolist() == [1, 2, 0]
    assert generated.save("voice") == Path("voice.csv")
    np.testing.assert_allclose(np.loadtxt("voice.csv", delimiter=","), generated.values, rtol=1e-6)


def test_fit_decoders_reduces_error_without_changing_encoder():
    samples = np.random.default_rng(0).normal(size=(4000, 3))
    pairs = make_pairs(a=samples, b=-samples)
    encoder = make_vector_encoder("contrastive", steps=200, decoder_steps=1, learning_rate=0.01)
    perception = mb.train_encoder(encoder, pairs)
    before = hash_weights(encoder)
    mb.fit_decoders(perception, pairs, 300)
    assert perception.check.links[1].generation_error > 0.9
    assert mb.check_latent(perception, pairs).links[1].generation_error < 0.2
    assert hash_weights(encoder) == before


def test_zero_prediction_decodes_to_mean_image_and_png_preserves_colors():
    image = Image(ImageConfig(layout="HWC", stack=1), mb.SensorSpec(shape=(4, 8, 3), dtype="uint8"))
    raw = torch.tensor([200, 100, 30], dtype=torch.uint8).expand(12, 4, 8, 3)
    image.fit(image.features(raw))
    suffix, content = image.to_file(image.expected(torch.zeros(12, 96))[:, 0])
    image_grid = PIL.Image.open(io.BytesIO(content))
    assert (suffix, image_grid.size) == (".png", (10 * 82 - 2, 2 * 42 - 2))
    assert image_grid.getpixel((0, 0)) == image_grid.getpixel((100, 60)) == (200, 100, 30)


def test_wav_preserves_frequency_and_amplitude_per_channel():
    sound = Sound(SoundConfig(), mb.SensorSpec(shape=(2, 400), dtype="float32", sample_rate=8000))
    time = torch.arange(8000) / 8000
    tones = [0.5 * (2 * math.pi * 440 * time).sin(), 0.1 * (2 * math.pi * 1010 * time).sin()]
    frames = torch.stack(tones).unflatten(1, (20, 400)).transpose(0, 1)
    suffix, content = sound.to_file(sound.features(frames).float())
    with wave.open(io.BytesIO(content)) as file:
        assert (suffix, *file.getparams()[:4]) == (".wav", 2, 2, 8000, 8000)
        waveform = np.frombuffer(file.readframes(8000), np.int16).reshape(-1, 2).T / 32767
    assert np.abs(np.fft.rfft(waveform)).argmax(axis=1) == pytest.approx([440, 1010], abs=10)
    assert waveform.std(axis=1) * math.sqrt(2) == pytest.approx([0.5, 0.1], rel=0.1)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generate")
    recipe = mb.Recipe.load("quick", TINY | {"protocol.controls": False})
    return mb.run(recipe, directory / "run", cache=directory / "cache", progress=False).folder


def test_generate_command_writes_png_and_wav_and_requires_overwrite_flag(run_directory):
    Path("out").mkdir()
    Path("out/image-true.png").write_text("existing")
    arguments = "generate", run_directory, "--from", "sound", "--frames", "12", "--out", "out"
    rejected = run_cli(*arguments)
    assert (rejected.returncode, len(list(Path("out").iterdir()))) == (2, 1)
    assert "--overwrite" in rejected.stderr

    completed = run_cli(*arguments, "--overwrite")
    names = "image-from-sound.png", "image-true.png", "sound-from-sound.wav", "sound-true.wav"
    assert completed.stdout.split() == [f"out/{name}" for name in names], completed.stderr
    assert PIL.Image.open("out/image-from-sound.png").size == (818, 162)
    with wave.open("out/sound-from-sound.wav") as file:
        assert file.getparams()[:4] == (4, 2, 31_400, 12 * 1047)


@pytest.mark.parametrize(
    ("transform", "target", "message"),
    [
        (lambda x: {"sound": [x["sound"]]}, "imag", "Did you mean 'image'"),
        (lambda x: {"sond": [x["sound"]]}, "image", "Did you mean 'sound'"),
        (lambda x: {"sound": x["sound"]}, "image", "must be a non-empty list"),
        (lambda x: {"sound": []}, "image", "must be a non-empty list"),
        (lambda x: {"sound": [x["sound"] * np.nan]}, "image", "contains NaN"),
        (lambda x: {"sound": [x["sound"]], "image": [x["image"]] * 2}, "image", "equal lengths"),
        (lambda x: {}, "image", "one or more modalities"),
    ],
)
def test_generate_rejects_invalid_observations(run_directory, transform, target, message):
    observations = transform(mb.make_env("hyperhot").reset(seed=0)[0])
    with pytest.raises(mb.InputError, match=message):
        mb.generate(mb.Policy.load(run_directory / "seed-0/policy"), observations, target)
