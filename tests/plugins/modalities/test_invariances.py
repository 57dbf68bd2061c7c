"""Scaled features do not depend on a sensor's units, sentinels or holes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import modalbridge as mb
from modalbridge_memories.pixel_control import PixelControlConfig
from modalbridge_memories.pixel_control.memory import PixelControl
from modalbridge_modalities.image import ImageConfig
from modalbridge_modalities.image.modality import Image
from modalbridge_modalities.sound import SoundConfig
from modalbridge_modalities.sound.modality import Sound
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector

MODALITIES = {
    "vector": (Vector, VectorConfig(stack=1), (3,)),
    "minmax": (Vector, VectorConfig(stack=1, scaling="minmax", pooled_axes=1), (2, 2)),
    "gray": (Image, ImageConfig(stack=1, size=3), (7, 7)),
    "color": (Image, ImageConfig(stack=1, size=3, layout="HWC"), (7, 7, 3)),
    "sound": (Sound, SoundConfig(stack=1, sample_rate=8000), (32,)),
}
few_examples = settings(max_examples=15)
seeds = st.integers(0, 2**32)


def sample_uniform(seed, *shape):
    """Return float64 values in [1, 2)."""
    return 1 + torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def sample_raw(kind, seed):
    return sample_uniform(seed, 100, *MODALITIES[kind][2])


def fit_modality(kind, raw):
    modality_class, config, shape = MODALITIES[kind]
    spec = mb.SensorSpec(shape=shape, dtype=str(raw.dtype).removeprefix("torch."))
    modality = modality_class(config, spec)
    modality.check(raw)
    modality.fit(modality.features(raw))
    loaded = modality_class(config, spec)
    loaded.load_state_dict(modality.state_dict())
    return loaded


def scale_raw(modality, raw):
    return modality.scale(modality.features(raw)[:, None])


def assert_same_scaling(kind, raw, converted):
    results = []
    for values in (raw, converted):
        modality = fit_modality(kind, values)
        with mb.use_torch_seed(0):
            prediction = modality.decoder(2)(torch.ones(len(raw), 2))
        error = modality.error(prediction, modality.features(values)[:, None])
        results.append((scale_raw(modality, values), error))
    torch.testing.assert_close(*results, atol=0.01, rtol=0.01)


def fit_scaler(rows):
    scaler = mb.Scaler(rows.shape[1:])
    scaler.fit(rows)
    return scaler


@pytest.mark.parametrize("kind", MODALITIES)
@few_examples
@given(seeds, st.integers(-30, 30), st.sampled_from([torch.float32, torch.float64]))
def test_scale_does_not_matter(kind, seed, exponent, dtype):
    raw = sample_raw(kind, seed)
    assert_same_scaling(kind, raw, (raw * 10.0**exponent).to(dtype))


@pytest.mark.parametrize("kind", MODALITIES)
@few_examples
@given(seeds, st.integers(-(10**12), 10**12), st.sampled_from([torch.int64, torch.float64]))
def test_offset_does_not_matter(kind, seed, offset, dtype):
    raw = (sample_raw(kind, seed) * 1000).round()
    assert_same_scaling(kind, raw, (2 * (raw + offset) + 1).to(dtype))


@few_examples
@given(seeds, st.integers(-(2**62), 2**62), st.integers(-300, 300))
def test_scaler_covers_the_full_range_of_64_bit_dtypes(seed, offset, exponent):
    rows = (sample_uniform(seed, 50, 2) * 10).long()
    expected = fit_scaler(rows.float())(rows.float())
    for converted in (rows + offset, rows.double() * 10.0**exponent):
        torch.testing.assert_close(fit_scaler(converted)(converted), expected)


@few_examples
@given(seeds, st.integers(-9, 9), st.booleans())
def test_constant_feature_that_moves_a_little_stays_small(seed, exponent, has_jitter):
    rows = sample_uniform(seed, 50, 2).float()
    rows[:, 1] = level = torch.tensor(3 * 10.0**exponent)
    rows[::2, 1] = level.nextafter(level * (1 + has_jitter))
    scaler, moved = fit_scaler(rows), rows * torch.tensor([1, 1.03])
    assert scaler(moved)[:, 1].tolist() == pytest.approx([0.03] * 50, abs=1e-4)
    scaler.mask_unseen_values()
    assert scaler(moved).equal(scaler(rows))


@few_examples
@given(seeds, st.sampled_from([-9999, -999.9, 65535, 3.4e38, -3.4e38]), st.integers(1, 40))
def test_vector_sentinels_affect_neither_scaling_nor_loss(seed, code, count):
    clean = sample_raw("vector", seed).float()
    raw = clean.clone()
    raw[:count] = code
    modality = fit_modality("vector", raw)
    expected = scale_raw(fit_modality("vector", clean[count:]), clean[count:])
    torch.testing.assert_close(scale_raw(modality, raw[count:]), expected)
    fill = scale_raw(modality, raw[:count]).abs()
    assert ((fill > 2) & (fill < 4) if count >= 20 else fill == 0).all()
    assert not modality.error(torch.ones(count, 3), raw[:count, None]).any()


@pytest.mark.parametrize(
    "make_values",
    [
        pytest.param(lambda u: (u > 1.98) * 1.0, id="rare-flag"),
        pytest.param(lambda u: (u > 1.9) * 65535.0, id="16-bit-flag"),
        pytest.param(lambda u: (u > 1.5) * 65535.0 - 32768, id="square-wave"),
        pytest.param(lambda u: u.where(u < 1.98, 5000), id="rare-value"),
        pytest.param(lambda u: (2 - u) ** -2, id="heavy-tail"),
        pytest.param(lambda u: (u * 40000).clamp(max=65535), id="saturation"),
    ],
)
@few_examples
@given(seeds)
def test_legitimate_extremes_stay_distinct(make_values, seed):
    rows = make_values(sample_uniform(seed, 300, 1)).float()
    scaler, distinct = fit_scaler(rows), rows.unique()[:, None]
    assert not scaler.is_sentinel(rows).any()
    assert (scaler(distinct)[-5:].diff(dim=0) > 0).all()
    torch.testing.assert_close(scaler.invert(scaler(distinct)), distinct, rtol=1e-3, atol=0.01)


@few_examples
@given(seeds, st.sampled_from([-8888, 123456, 1e25]), st.integers(1, 10))
def test_unlisted_outliers_do_not_flatten_the_other_values(seed, value, count):
    rows = sample_uniform(seed, 100, 1).float()
    rows[:count] = value
    scaled = fit_scaler(rows)(rows)
    assert scaled[count:].std(correction=0).item() == pytest.approx(1)
    assert scaled.abs().max() < 100


@pytest.mark.parametrize("trained_with_infinity", [False, True])
def test_infinity_is_just_beyond_the_training_range(trained_with_infinity):
    raw = sample_raw("vector", 0).float()
    raw[0, 0] = torch.inf if trained_with_infinity else 1.5
    modality, infinite = fit_modality("vector", raw), torch.tensor([[torch.inf, -torch.inf, 1.5]])
    assert modality.is_finite(infinite).all()
    scaled, (far, near, _) = scale_raw(modality, raw[1:]), scale_raw(modality, infinite).flatten()
    assert scaled[..., 0].max() < far < 4
    assert -4 < near < scaled[..., 1].min()


def test_infinity_is_a_fault_in_signed_values():
    modality = fit_modality("vector", sample_raw("vector", 0) - 1.5)
    assert not modality.is_finite(torch.tensor([[torch.inf, 0, 0]])).any()


@few_examples
@given(seeds, st.sampled_from([0, torch.nan, torch.inf, -torch.inf, -9999, 65535, 3.4e38]))
def test_depth_holes_do_not_bleed_through_resizing(seed, hole):
    depth = (1000 * sample_uniform(seed, 100, 1, 1)).float().expand(-1, 7, 7)
    holed = depth.where(sample_raw("gray", seed + 1) > 1.2, hole)
    modality = fit_modality("gray", depth)
    assert modality.is_finite(holed).all()
    torch.testing.assert_close(
        scale_raw(modality, holed), scale_raw(modality, depth), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("low", "high", "value", "others", "count"),
    [(-1, 8000, -1, 600, 1), (0, 8000, 8000, 600, 1), (-1, 1, -1, 1, 0), (0, 255, 255, 9, 0)],
)
def test_isolated_bound_is_a_hole_only_in_depth(low, high, value, others, count):
    sensor = mb.SensorSpec(shape=(4, 4), dtype="float32", low=low, high=high)
    images = torch.full((1, 4, 4), float(others))
    images[0, 0, 0] = value
    assert Image(ImageConfig(), sensor).count_sentinels(images) == count


def test_depth_keeps_millimeter_resolution():
    depth = torch.arange(5000, 5100, dtype=torch.int32)[:, None, None].expand(-1, 7, 7)
    modality = fit_modality("gray", depth)
    assert (scale_raw(modality, depth)[:, 0].diff(dim=0) > 0.02).all()


@few_examples
@given(seeds, st.sampled_from([-9999, 65535, 3.4e38]))
def test_sound_sentinel_is_replaced_by_the_mean(seed, code):
    raw = sample_raw("sound", seed).float()
    raw[:, 0] = raw[:, 1:].mean(dim=1)
    corrupt = raw.clone()
    corrupt[:5, 0] = code
    assert fit_modality("sound", raw).count_sentinels(corrupt) == 5
    assert_same_scaling("sound", raw, corrupt)


def test_pixel_control_loss_does_not_depend_on_image_units():
    losses = []
    for raw in (sample_raw("gray", 0), 1000 * sample_raw("gray", 0)):
        modality = fit_modality("gray", raw)
        pipeline = mb.RawSenses({"depth": modality})
        config = PixelControlConfig(images=["depth"], cell=1, size=4)
        with mb.use_torch_seed(0):
            memory = PixelControl(config, pipeline.inputs, mb.DiscreteActions(count=2))
        frames = {"depth": modality.features(raw)[None, :, None]}
        zeros = torch.zeros(1, len(raw))
        history = mb.History(
            inputs=zeros, previous_actions=zeros.long(), starts=zeros.bool(), frames=frames
        )
        losses.append(memory.losses(history, torch.zeros(1, len(raw), memory.size)))
    torch.testing.assert_close(*losses)
