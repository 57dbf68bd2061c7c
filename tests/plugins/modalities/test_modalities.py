import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import modalbridge as mb
from modalbridge_modalities.image import ImageConfig
from modalbridge_modalities.image.modality import Image
from modalbridge_modalities.sound import SoundConfig
from modalbridge_modalities.sound.modality import Sound
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import make_vector_spec


def make_image_modality(shape, dtype="uint8", **settings):
    return Image(ImageConfig(**settings), mb.SensorSpec(shape=shape, dtype=dtype))


@pytest.mark.parametrize(
    ("pixel", "settings"),
    [
        ([255, 0, 0], {"layout": "HWC"}),
        ([255, 0, 0], {"layout": "CHW"}),
        ([0, 0, 255], {"layout": "HWC", "bgr": True}),
        ([1, 0, 0], {"layout": "HWC", "dtype": "float32", "white": 1, "quantize": True}),
    ],
)
def test_image_features_are_rgb_for_every_layout(pixel, settings):
    raw = torch.tensor(pixel, dtype=getattr(torch, settings.get("dtype", "uint8")))
    raw = raw.expand(1, 3, 3, 3)
    raw = raw.movedim(-1, 1) if settings["layout"] == "CHW" else raw
    features = make_image_modality((3, 3, 3), **settings).features(raw)
    assert (features[0] / 255).equal(torch.tensor([1.0, 0, 0])[:, None, None].expand(3, 3, 3))


def test_image_rejects_ambiguous_layout_and_range():
    with pytest.raises(mb.SettingError, match="layout"):
        make_image_modality((3, 3, 3))
    with pytest.raises(mb.SettingError, match="white"):
        make_image_modality((3, 3), "float32", quantize=True)
    with pytest.raises(mb.InputError, match=r"255\], outside \[0, white=1\]"):
        make_image_modality((3, 3), "float32", white=1).check(torch.full((1, 3, 3), 255.0))


@given(st.sampled_from(["HW", "HWC", "CHW"]), st.integers(4, 30), st.integers(4, 30))
def test_batched_and_single_resize_match_torch_interpolate(layout, height, width):
    planes = torch.randint(256, (2, 1 if layout == "HW" else 3, height, width), dtype=torch.uint8)
    raw = {"HW": planes[:, 0], "HWC": planes.movedim(1, -1), "CHW": planes}[layout]
    sensor = mb.SensorSpec(shape=tuple(raw.shape[1:]), dtype="uint8")
    modality = Image(ImageConfig(layout=layout, size=[4, 3]), sensor)
    expected = torch.nn.functional.interpolate(
        planes.float(), (4, 3), mode="bilinear", antialias=True
    )
    for actual in (modality.features(raw), torch.cat([modality.features(x[None]) for x in raw])):
        torch.testing.assert_close(actual.float(), expected, rtol=0, atol=0.501)


def test_resize_preserves_subpixel_position():
    modality = make_image_modality((80, 80), size=20)
    for left in range(30, 38):
        raw = torch.zeros(1, 80, 80, dtype=torch.uint8)
        raw[0, 40:43, left : left + 3] = 255
        mass = modality.features(raw)[0, 0].float().sum(dim=0)
        center = (mass * (4 * torch.arange(20) + 2)).sum() / mass.sum()
        assert center.item() == pytest.approx(left + 1.5, abs=0.05)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_image_error_sums_over_pixels(batch_size):
    modality = make_image_modality((2, 2), stack=1)
    modality.fit(torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 1, 2, 2))
    frames = torch.randint(2, (batch_size, 1, 1, 2, 2), dtype=torch.uint8) * 255
    error = modality.error(torch.zeros(batch_size, 4), frames)
    assert error.tolist() == pytest.approx([4 * math.log(2)] * batch_size)


convolutions = st.fixed_dictionaries(
    {
        "channels": st.integers(1, 3),
        "kernel": st.integers(1, 8),
        "stride": st.integers(1, 4),
        "padding": st.integers(0, 2),
    }
)


@given(
    st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.lists(convolutions, max_size=3)
)
def test_convolution_settings_build_or_raise_setting_error(height, width, size, layers):
    widths = {"hidden": [4], "decoder_hidden": [4]}
    try:
        modality = make_image_modality((height, width), size=size, convolutions=layers, **widths)
    except mb.SettingError as error:
        assert error.key.startswith("convolutions")  # noqa: PT017
        return
    features = modality.features(torch.randint(256, (6, height, width), dtype=torch.uint8))
    modality.fit(features)
    frames = features.unflatten(0, (3, 2))
    trunk, trunk_width = modality.trunk()
    error = modality.error(modality.decoder(trunk_width)(trunk(modality.scale(frames))), frames)
    assert error.shape == (3,)
    assert error.isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "full_scale", "silence"),
    [("int16", 32768, 0), ("uint8", 128, 128), ("float32", 1, 0)],
)
def test_sound_features_give_magnitude_and_phase_for_every_dtype(dtype, full_scale, silence):
    sensor = mb.SensorSpec(shape=(400,), dtype=dtype, sample_rate=8000)
    tone = 0.5 * torch.cos(2 * math.pi * 500 * torch.arange(400) / 8000 + 1) * full_scale + silence
    raw = (tone if dtype == "float32" else tone.round()).to(getattr(torch, dtype))
    features = Sound(SoundConfig(max_frequency=1000), sensor).features(raw[None])[0, :, 0].float()
    assert features.shape == (3, 51)  # Bins are 20 Hz apart.
    expected = [math.log(0.5), math.cos(1), math.sin(1)]
    assert features[:, 25].tolist() == pytest.approx(expected, abs=0.01)
    assert features[0, 0].exp() < 0.01


def test_sound_rejects_integer_scale_in_float_sensor():
    modality = Sound(SoundConfig(), mb.SensorSpec(shape=(64,), dtype="float32", sample_rate=8000))
    tone = torch.arange(64.0).sin()[None]
    modality.fit(modality.features(tone))
    modality.check(1.2 * tone)
    with pytest.raises(mb.InputError, match=r"full scale is 0\.\d"):
        modality.check(30000 * tone)


def test_silence_gives_finite_features():
    sensor = mb.SensorSpec(shape=(2, 64), dtype="int16", sample_rate=8000)
    modality = Sound(SoundConfig(), sensor)
    features = modality.features(torch.zeros(4, 2, 64, dtype=torch.int16))
    modality.fit(features)
    assert features[:, 0].float().exp().mean().item() == pytest.approx(1e-4, rel=0.01)  # -80 dB
    assert modality.scale(features[:, None]).isfinite().all()


@pytest.mark.parametrize(("scaling", "expected"), [("minmax", [0.5, 1]), ("standard", [0, 1])])
def test_vector_is_scaled_by_training_statistics(scaling, expected):
    modality = Vector(VectorConfig(scaling=scaling), make_vector_spec(1))
    modality.fit(torch.tensor([[10.0], [20.0]]))
    assert modality.scale(torch.tensor([[[15.0], [20.0]]])).flatten().tolist() == expected


def test_vector_error_is_sum_of_squares():
    modality = Vector(VectorConfig(stack=2), make_vector_spec(3))
    assert modality.error(torch.zeros(1, 6), torch.full((1, 2, 3), 2.0)).item() == 24


def test_pooled_axes_share_scaling_range():
    config = VectorConfig(scaling="minmax", pooled_axes=1)
    modality = Vector(config, mb.SensorSpec(shape=(2, 2), dtype="float32"))
    modality.fit(torch.tensor([[[400.0, 0], [450, 1]], [[410, 1], [500, 4]]]))
    assert modality.scale(torch.tensor([[450.0, 1], [450, 1]])).tolist() == [[0.5, 0.25]] * 2
