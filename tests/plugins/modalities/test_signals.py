"""The text, grid and sound modalities."""

import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import modalbridge as mb
from modalbridge_modalities.grid import GridConfig
from modalbridge_modalities.grid.modality import Grid
from modalbridge_modalities.sound import SoundConfig
from modalbridge_modalities.sound.modality import Sound
from modalbridge_modalities.text import TextConfig
from modalbridge_modalities.text.modality import Text

TEXT = mb.SensorSpec(shape=(64,), dtype="uint8", text=True)


def encode_texts(*texts):
    return torch.from_numpy(np.stack([mb.encode_text("order", TEXT, text) for text in texts]))


@given(st.text("abZ7é ,\n", max_size=32))
def test_text_tokenization_matches_regular_expression(text):
    modality = Text(TextConfig(words=16), TEXT)
    words = [word.encode()[:12] for word in re.findall(r"\w+", text.lower())]
    assert modality.to_file(modality.features(encode_texts(text)))[1] == b" ".join(words) + b"\n"


def test_vocabulary_is_ordered_by_frequency():
    modality = Text(TextConfig(words=4, vocabulary=2), TEXT)
    modality.fit(modality.features(encode_texts("red ball", "Ball!", "red ball key")))
    frames = modality.features(encode_texts("RED key ball"))[:, None]
    assert modality.scale(frames).argmax(dim=-1).tolist() == [[[3, 1, 2, 0]]]
    assert modality.error(torch.zeros(1, 16), frames).item() == pytest.approx(4 * math.log(4))
    with pytest.raises(mb.InputError, match=r"5 words.*`words`"):
        modality.check(encode_texts("a b c d e"))


def test_grid_one_hot_encodes_from_lower_bound_and_rejects_other_codes():
    modality = Grid(GridConfig(stack=1), mb.SensorSpec(shape=(2,), dtype="int64", low=-1, high=1))
    frames = modality.features(torch.tensor([[-1, 1]]))[:, None]
    assert modality.scale(frames).tolist() == [[[[1, 0, 0], [0, 0, 1]]]]
    with pytest.raises(mb.InputError, match=r"codes in \[0, 2\]"):
        modality.check(torch.tensor([[0, 2]]))
    with pytest.raises(mb.SettingError, match="categories"):
        GridConfig().check(mb.SensorSpec(shape=(), dtype="int64"))


@pytest.mark.parametrize("sample_rate", [16_000, 44_100, 192_000])
def test_tone_peaks_in_expected_band_and_channel_for_any_rate_and_layout(sample_rate):
    time = torch.arange(sample_rate // 10) / sample_rate
    raw = torch.stack([torch.sin(2 * math.pi * 6000 * time), 0 * time, 0 * time])
    features = []
    for layout, wave in (("CS", raw), ("SC", raw.T)):
        sensor = mb.SensorSpec(shape=wave.shape, dtype="float32")
        features.append(
            Sound(SoundConfig(sample_rate=sample_rate, layout=layout), sensor).features(wave[None])
        )
    assert torch.allclose(*features, atol=0.02)
    log_magnitude = features[0][0, 0].float()
    band = 49 * math.log1p(6000 / 700) / math.log1p(sample_rate / 2 / 700) - 1
    assert log_magnitude[0].argmax().item() == pytest.approx(band, abs=1)
    assert log_magnitude[0].max() > math.log(0.2)
    assert log_magnitude[1:].max().item() == pytest.approx(math.log(1e-4), abs=0.01)


def test_sound_rejects_missing_sample_rate_and_wrong_layout():
    sensor = mb.SensorSpec(shape=(800, 2), dtype="int16")
    with pytest.raises(mb.SettingError, match="sample_rate"):
        SoundConfig().check(sensor)
    with pytest.raises(mb.SettingError, match="layout"):
        SoundConfig(sample_rate=8000).check(sensor)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
def test_wide_integer_dtype_requires_range_without_auto_range(dtype):
    limits, wide_dtype = np.iinfo(dtype), mb.SensorSpec.to_supported_dtype(dtype)
    sensor = mb.SensorSpec(shape=(64,), dtype=wide_dtype, low=limits.min, high=limits.max)
    for bounds in (None, [1, 1]):
        with pytest.raises(mb.SettingError, match="range"):
            SoundConfig(sample_rate=8000, range=bounds, auto_range=False).check(sensor)
    assert Sound(SoundConfig(sample_rate=8000, range=[0, 4096]), sensor).full_scale == 2048


def test_float_samples_beyond_full_scale_require_range():
    sensor = mb.SensorSpec(shape=(64,), dtype="float32", low=-1, high=1, sample_rate=8000)
    raw = torch.full((1, 64), 30000.0)
    with pytest.raises(mb.InputError, match="set the modality's `range`"):
        Sound(SoundConfig(), sensor).check(raw)
    Sound(SoundConfig(range=[-32768, 32767]), sensor).check(raw)
