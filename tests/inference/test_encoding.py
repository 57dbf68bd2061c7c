"""`encode_observations`: leading axes, frame stacks, masks and input errors."""

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.inference import encoding
from modalbridge_modalities.image import ImageConfig
from modalbridge_modalities.image.modality import Image
from modalbridge_modalities.text import TextConfig
from modalbridge_modalities.text.modality import Text
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import IdentityEncoder, make_vector_avae, make_vector_spec

NAN = np.nan
COUNTS = np.arange(1.0, 7)[:, None]


def encode_counts(counts, **options):
    """The latent is the stack of the last three counts."""
    perception = mb.Perception(IdentityEncoder(stack=3))
    return mb.encode_observations(perception, {"count": counts}, **options)


def test_axes_decide_which_frames_are_stacked():
    assert encode_counts([5.0]).tolist() == [5, 5, 5]
    assert encode_counts(COUNTS[:2], axes="batch").tolist() == [[1, 1, 1], [2, 2, 2]]
    expected = [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert encode_counts(COUNTS[:4], axes="time").tolist() == expected
    latents = encode_counts(COUNTS.reshape(2, 3, 1), axes="batch,time")
    assert latents.tolist() == [expected[:3], [[4, 4, 4], [4, 4, 5], [4, 5, 6]]]
    assert encode_counts(COUNTS[:0], axes="time").shape == (0, 3)


def test_stacks_restart_at_episode_starts_and_after_absent_observations():
    expected = [[1, 1, 1], [1, 1, 2], [NAN] * 3, [4, 4, 4], [5, 5, 5], [5, 5, 6]]
    options = {"axes": "time", "episode_starts": np.arange(6) == 4}
    masked = encode_counts(COUNTS, present={"count": np.arange(6) != 2}, **options)
    np.testing.assert_array_equal(masked, expected)
    with_nan = encode_counts(np.where(COUNTS == 3, NAN, COUNTS), **options)
    np.testing.assert_array_equal(with_nan, expected)


def test_stacks_span_chunks(monkeypatch):
    monkeypatch.setattr(encoding, "MAX_CHUNK_SIZE", 2)
    assert encode_counts(COUNTS, axes="time")[2:].tolist() == [
        [n, n + 1, n + 2] for n in (1, 2, 3, 4)
    ]


def test_tensor_input_returns_tensor():
    latent = encode_counts(torch.tensor([5.0], requires_grad=True))
    assert torch.equal(latent, torch.full((3,), 5.0))


def test_sensor_subsets_match_the_step_by_step_pipeline():
    perception, rng = mb.Perception(make_vector_avae()), np.random.default_rng(0)
    arrays = {name: rng.normal(size=(20, 3)).astype(np.float32) for name in "ab"}
    masks = {"a": np.arange(20) % 5 > 1, "b": np.arange(20) % 5 < 4}
    state, expected = perception.create_initial_state(1, ["a", "b"]), []
    for step in range(20):
        inputs = ({k: torch.tensor(v[[step]]) for k, v in x.items()} for x in (arrays, masks))
        state = perception.observe(*inputs, state)
        expected.append(perception(state)[0].numpy())
    latents = mb.encode_observations(perception, arrays, axes="time", present=masks)
    np.testing.assert_allclose(latents, expected, atol=1e-5)
    only_b = mb.encode_observations(perception, arrays | {"x": 0}, axes="time", modalities=["b"])
    np.testing.assert_allclose(only_b[:2], expected[:2], atol=1e-5)
    assert not np.allclose(only_b[2], expected[2], atol=1e-5)


class ConcatenatingEncoder(IdentityEncoder):
    def __init__(self, modality, size):
        mb.MultimodalEncoder.__init__(self, mb.EncoderConfig(latent_dim=size), {"count": modality})


def test_slice_applies_to_the_whole_sensor():
    config = VectorConfig(stack=1, sensor="joints", slice="1:3")
    perception = mb.Perception(ConcatenatingEncoder(Vector(config, make_vector_spec(2)), 2))
    with pytest.raises(mb.InputError, match="sensor_specs"):
        mb.encode_observations(perception, {"joints": [1, 2, 3, 4]})
    perception.sensor_specs = {"joints": make_vector_spec(4)}
    assert mb.encode_observations(perception, {"joints": [NAN, 2, 3, 4]}).tolist() == [2, 3]


def test_strings_are_observations_of_a_text_sensor():
    spec = mb.SensorSpec(shape=(8,), dtype="uint8", text=True)
    modality = Text(TextConfig(), spec)
    raw = torch.from_numpy(np.stack([mb.encode_text("count", spec, x) for x in ("go", "stop")]))
    expected = modality.features(raw).flatten(1)
    perception = mb.Perception(ConcatenatingEncoder(modality, expected.shape[1]))
    latents = mb.encode_observations(perception, {"count": ["go", "stop"]}, axes="batch")
    np.testing.assert_array_equal(latents, expected.float())


@pytest.mark.parametrize("value", [0.5, [0.5, NAN]])
def test_image_on_another_scale_is_rejected(value):
    modality = Image(ImageConfig(), mb.SensorSpec(shape=(32, 32), dtype="uint8"))
    images = np.ones((2, 32, 32)) * np.reshape(value, (-1, 1, 1))
    with pytest.raises(mb.InputError, match="Pass them as uint8"):
        mb.encode_observations(
            mb.Perception(ConcatenatingEncoder(modality, 1)), {"count": images}, axes="batch"
        )


@pytest.mark.parametrize(
    ("observations", "options", "message"),
    [
        ({"a": np.ones((3, 3))}, {}, 'axes="time" for consecutive'),
        ({"a": np.ones(3)}, {"axes": "time"}, "expects 1 leading axes"),
        ({"a": np.ones(3)}, {"axes": "steps"}, "`axes` must be one of"),
        ({"a": np.ones((2, 3)), "b": np.ones((4, 3))}, {"axes": "time"}, "must be equal"),
        ({"a": [[1, 2, 3], [1]]}, {"axes": "time"}, "Cannot convert"),
        ({"a": np.ones(3), "c": np.ones(3)}, {}, "reads no sensor 'c'"),
        ({"a": np.ones(3)}, {"modalities": ["b"]}, "lacks the sensor 'b'"),
        ({"a": np.ones(3)}, {"present": {"b": True}}, "`present` has 'b'"),
        ({"a": np.ones((2, 3))}, {"axes": "time", "episode_starts": [0, 1]}, r"bool \[2\]"),
        ({"a": None}, {}, "is empty"),
        (np.ones(3), {}, "keyed by sensor"),
    ],
)
def test_invalid_input_names_the_cause(observations, options, message):
    with pytest.raises(mb.InputError, match=message):
        mb.encode_observations(mb.Perception(make_vector_avae()), observations, **options)
