"""Fuzz tests: any user input yields a result or an `InputError`."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import (
    ENCODERS,
    create_registry,
    make_pairs,
    make_small_dqn,
    make_vector_avae,
    make_vector_encoder,
    make_vector_spec,
)

REGISTRY = create_registry()
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
DTYPES = st.sampled_from([*"?BbhHqQefdgF", ">f4", "U2", "S2", "M8[s]", "m8[ms]", "i4,f4"])
ANY_ARRAY = arrays.arrays(DTYPES.map(np.dtype), SHAPES)


@pytest.fixture(scope="module")
def policy():
    features = np.linspace(-1, 1, 30).reshape(10, 3)
    perception = mb.train_encoder(
        make_vector_avae(steps=1, whiten=False), make_pairs(a=features, b=features)
    )
    sensors = {"a": make_vector_spec(3), "b": make_vector_spec(3)}
    spec = mb.WorldSpec(sensors=sensors, actions=mb.DiscreteActions(count=3))
    return mb.Policy(perception, make_small_dqn(4, spec.actions), spec)


NON_ARRAYS = [
    None,
    "text",
    {},
    [[1], [1, 2]],
    [10**400] * 3,
    [None] * 3,
    torch.ones(3).requires_grad_(),
]
OBSERVATIONS = (
    arrays.arrays(DTYPES.map(np.dtype), 3)
    | st.just([0, 0, 0])
    | ANY_ARRAY
    | st.sampled_from(NON_ARRAYS)
)
TIMESTAMPS = (
    st.none() | st.floats() | st.integers() | st.sampled_from([10**400, "1", np.float32("inf")])
)
NAMES = st.sampled_from(["a", "b"] * 5 + ["c", 0])


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.dictionaries(NAMES, OBSERVATIONS), st.dictionaries(NAMES, TIMESTAMPS), TIMESTAMPS
        ),
        min_size=1,
        max_size=3,
    )
)
def test_fuzzed_observations_return_action_or_input_error_and_policy_recovers(policy, steps):
    policy.reset()
    for observations, timestamps, now in steps:
        for arguments in [(observations,), (observations, timestamps, now)]:
            with suppress(mb.InputError):
                assert policy.act(*arguments) in range(3)
    assert policy.act({"a": [0.1, 0.2, 0.3]}) in range(3)
    assert policy.status == {"a": "used", "b": "absent"}


MASKS = arrays.arrays(bool, st.tuples(st.just(3), st.integers(1, 4), st.integers(1, 2)))


@pytest.mark.parametrize("kind", ENCODERS)
@settings(max_examples=8)
@given(MASKS, st.booleans())
def test_fuzzed_masks_yield_finite_losses_or_input_error(kind, masks, filled):
    masks[0] |= filled & ~masks.any(axis=0)
    present = dict(zip("abc", torch.from_numpy(masks), strict=True))
    frames = torch.randn(*masks.shape[1:], 2, 3)
    observations = {x: frames.masked_fill(~present[x][..., None, None], math.nan) for x in present}
    if not masks.any(axis=0).all():
        with pytest.raises(mb.InputError, match="no modality present"):
            mb.Batch(observations, present)
        return
    encoder, batch = make_vector_encoder(kind, "abc"), mb.Batch(observations, present)
    assert all(loss.isfinite() for loss in encoder.losses(batch).values())
    assert encoder.latent(batch).isfinite().all()


OPTIONAL_ARRAYS = ["time", "a_time", "b_time", "a_present", "episode", "done", "actions", "state"]
DATA = st.fixed_dictionaries(
    {},
    optional={
        "time_unit": st.sampled_from(["s", "ns"]),
        "clock": st.sampled_from("ab"),
        "tolerance": st.sampled_from([0.0, 1e9]),
        "window": st.sampled_from([{"b": 1}, {"b": 5}]),
    },
)


@st.composite
def draw_log_arrays(draw):
    """Draw log arrays, mostly of equal length so that many pass the initial validation."""
    length = draw(st.integers(0, 6))
    shapes = st.sampled_from(
        [(length,)] * 5 + [(length, 1), (length, 2), (length, 2, 1), (length + 1,)]
    )
    plausible = arrays.arrays(st.sampled_from("fdq?").map(np.dtype), shapes)
    arbitrary = arrays.arrays(DTYPES.map(np.dtype), shapes | SHAPES)
    defaults = {"a": np.ones((length, 2)), "b": np.ones((length, 2))}
    values = st.just(np.arange(length) / 10) | plausible | arbitrary
    return defaults | draw(
        st.dictionaries(st.sampled_from(["a", "b", *OPTIONAL_ARRAYS]), values, max_size=3)
    )


@settings(max_examples=150)
@given(draw_log_arrays(), DATA)
def test_fuzzed_log_arrays_yield_pairs_or_error_naming_the_file(logged, data):
    np.savez("log", **logged)
    tables = {
        "data": {"path": "log.npz", **data},
        "modalities": {"a": {"type": "vector"}, "b": {"type": "vector"}},
        "encoder": {"type": "avae"},
        "protocol": {"type": "pretrain"},
    }
    try:
        recipe = mb.Recipe.from_dict(tables, registry=REGISTRY)
        pairs, summary = mb.read_logs(build_modalities(recipe, "ab"), recipe.data)
    except mb.InputError as error:
        assert "log.npz" in str(error) or "data.window" in str(error)  # noqa: PT017
    else:
        assert len(pairs.starts) == summary.frames > 0
        assert all(np.isfinite(pairs.features[x][pairs.present[x]]).all() for x in "ab")


@settings(max_examples=100)
@given(st.sampled_from([np.savez, np.savez_compressed]), st.integers(0, 999), st.integers(1, 255))
def test_log_with_corrupted_byte_is_unchanged_or_rejected(save, offset, xor_mask):
    features = np.arange(8, dtype=np.float32).reshape(4, 2)
    save("log", a=features)
    content = bytearray(Path("log.npz").read_bytes())
    content[offset % len(content)] ^= xor_mask
    Path("log.npz").write_bytes(content)
    with suppress(mb.InputError):
        modalities = {"a": Vector(VectorConfig(), make_vector_spec(2))}
        pairs, _ = mb.read_logs(modalities, mb.DataConfig(path="log.npz"))
        assert np.array_equal(pairs.features["a"], features)


class MinimalConfig(mb.WorldConfig):
    """A world with the smallest observation that each modality type accepts."""

    continuous: bool = False
    frames: int = 1

    def spec(self):
        sensors = {
            "number": mb.SensorSpec(shape=(), dtype="float32"),
            "pixel": mb.SensorSpec(shape=(1, 1), dtype="uint8"),
            "click": mb.SensorSpec(shape=(2,), dtype="int16", sample_rate=2),
            "code": mb.SensorSpec(shape=(), dtype="bool"),
            "letter": mb.SensorSpec(shape=(1,), dtype="uint8", text=True),
        }
        point = mb.ContinuousActions(low=(0,), high=(0,))
        return mb.WorldSpec(
            sensors=sensors, actions=point if self.continuous else mb.DiscreteActions(count=1)
        )


class MinimalWorld(mb.World):
    def __init__(self, config, count):
        super().__init__(config, count)
        self.elapsed_steps = np.zeros(count, np.int64)

    def reset(self, rows, seeds):
        self.elapsed_steps[rows] = 0

    def step(self, rows, actions):
        self.elapsed_steps[rows] += 1
        ended = self.elapsed_steps[rows] >= self.config.frames
        return mb.Outcome(np.ones(len(rows)), ended, np.zeros_like(ended))

    def read(self, sensor, rows):
        spec = self.spec.sensors[sensor]
        values = 97 + self.elapsed_steps[rows].reshape(-1, *[1] * len(spec.shape))
        return np.broadcast_to(values, (len(rows), *spec.shape)).astype(spec.dtype)


REGISTRY.add("world", "minimal", MinimalConfig, MinimalWorld)
PPO_SETTINGS = {"horizon": 2, "batch_size": 2}
MODALITY_TYPES = {
    "number": "vector",
    "pixel": "image",
    "click": "sound",
    "code": "grid",
    "letter": "text",
}


def make_minimal_table(kind, name, **settings):
    """Return the table of plugin `name`, with minimum integer values and no hidden layers."""
    fields = REGISTRY.get(kind, name).config.model_json_schema()["properties"]
    minimums = {key: x["minimum"] for key, x in fields.items() if x.get("type") == "integer"}
    table = minimums | {key: [] for key in fields if key.endswith("hidden")}
    return {"type": name} | table | {key: x for key, x in settings.items() if key in fields}


def make_boundary_recipe(
    encoder, agent, protocol, memory=None, sensors=MODALITY_TYPES, frames=1, **modality
):
    continuous, names = agent in ("ddpg", "td3", "sac"), list(sensors)
    train = names[:2]
    tables = {
        "world": {"type": "minimal", "continuous": continuous, "frames": frames},
        "modalities": {
            x: make_minimal_table("modality", MODALITY_TYPES[x], **modality) for x in names
        },
        "data": {"pairs": 100, "worlds": 1},
        "encoder": make_minimal_table("encoder", encoder) if encoder else {},
        "memory": make_minimal_table("memory", memory) if memory else {},
        "agent": make_minimal_table(
            "agent", agent, steps=8, **(PPO_SETTINGS if agent == "ppo" else {})
        ),
        "protocol": make_minimal_table(
            "protocol", protocol, train=train, test=[names if encoder else train]
        ),
    }
    return mb.Recipe.from_dict(tables, registry=REGISTRY)


def assert_recipe_runs_and_acts(recipe):
    shutil.rmtree("out", ignore_errors=True)
    result = mb.run(recipe, "out", progress=False)
    episode_length = recipe.world.config.frames
    assert {row["return"] for row in result.rows} == {
        episode_length
    }  # The reward is 1 per env step.
    policy = mb.Policy.load("out/seed-0/policy")
    assert (
        policy.act({x: np.ones(spec.shape, spec.dtype) for x, spec in recipe.sensors.items()}) == 0
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder": "avae", "agent": "dqn", "protocol": "zero_shot"},
        {"encoder": "gmc", "agent": "sac", "protocol": "sensor_dropout", "stack": 64},
        {"encoder": "muse", "agent": "td3", "protocol": "calibrate", "norm": "batch"},
        {"encoder": None, "agent": "ppo", "protocol": "joint", "memory": "pbl", "frames": 3},
    ],
    ids=lambda settings: settings["protocol"],
)
def test_boundary_config_values_run(settings):
    assert_recipe_runs_and_acts(make_boundary_recipe(**settings))


@pytest.mark.parametrize(
    ("observation_shape", "mask_shape"), [((4, 1), (3, 1)), ((4, 2), (4, 1)), ((4, 1), (4,))]
)
def test_masks_with_mismatched_shape_are_rejected(observation_shape, mask_shape):
    with pytest.raises(mb.InputError, match=r"same \[batch, time\]"):
        mb.Batch(
            {"a": torch.zeros(*observation_shape, 2, 3)},
            {"a": torch.ones(mask_shape, dtype=torch.bool)},
        )
