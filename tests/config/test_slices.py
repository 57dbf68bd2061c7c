import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import modalbridge as mb
from modalbridge.config.slices import has_overlap
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import make_signpost_recipe

SENSOR = mb.SensorSpec(shape=(4, 5), dtype="float32")
OBSERVATION = np.arange(20, dtype=np.float32).reshape(4, 5)

bounds = st.none() | st.integers(-4, 4)
indices = st.lists(st.integers(-4, 3) | st.builds(slice, bounds, bounds), min_size=1, max_size=2)


def format_index(index):
    def format_axis(x):
        return ":".join("" if bound is None else str(bound) for bound in (x.start, x.stop))

    return ", ".join(format_axis(x) if isinstance(x, slice) else str(x) for x in index)


@given(indices)
def test_slice_matches_numpy_indexing(index):
    expected = OBSERVATION[*index]
    assume(expected.size)
    config = VectorConfig(slice=format_index(index))
    actual = Vector(config, config.part_of(SENSOR)).part_of(torch.from_numpy(OBSERVATION)[None])
    assert actual[0].tolist() == expected.tolist()


@given(indices, indices)
def test_slices_overlap_iff_they_share_an_element(first, second):
    assume(OBSERVATION[*first].size and OBSERVATION[*second].size)
    expected = np.intersect1d(OBSERVATION[*first], OBSERVATION[*second]).size > 0
    assert has_overlap(SENSOR, format_index(first), format_index(second)) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (4, "outside int16"),
        ("0:5", "outside int16"),
        ("2:2", "empty"),
        ("0,0,0", "more axes"),
        ([0, 2], 'as in "2", "0:2"'),
        ("::2", 'as in "2", "0:2"'),
        ("", 'as in "2", "0:2"'),
        (True, 'as in "2", "0:2"'),
    ],
)
def test_invalid_slice_is_rejected(value, message):
    with pytest.raises(mb.RecipeError, match=rf"modalities\.sound\.slice: .*{message}"):
        mb.Recipe.load("quick", {"modalities.sound.slice": value})


def test_modality_built_with_unsliced_spec_raises_input_error():
    with pytest.raises(mb.InputError, match=r"config\.part_of"):
        Vector(VectorConfig(slice="0"), SENSOR).part_of(torch.zeros(1, 4, 5))


def test_sensor_slices_are_independent_modalities():
    def make_modality_table(index):
        return {"type": "vector", "sensor": "voice", "slice": index, "hidden": [32], "stack": 1}

    tests = [["pitch"], ["volume"], ["pitch", "volume"]]
    recipe = make_signpost_recipe(
        modalities={"pitch": make_modality_table(0), "volume": make_modality_table("1:")},
        encoder={"steps": 600},
        protocol={"test": tests, "controls": False},
    )
    result = mb.run(recipe, progress=False)
    assert [row["win_rate"] for row in result.rows] == [1, 1, 1]
    policy = mb.Policy.load(result.folder / "seed-0/policy")
    assert policy.act({"voice": [math.nan, 0.1, 1]}) == 1
    assert (policy.status["pitch"], policy.status["volume"]) == ("not finite", "used")
