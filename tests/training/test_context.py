"""Context, private features and the sensor sets that suffice."""

import json

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import modalbridge as mb
from modalbridge.config.required_inputs import infer_context
from modalbridge.inference.policy_files import build_memory_and_agent
from modalbridge.pipeline.saved_run import SavedRun
from modalbridge.training.augmentation import LatentAugmentation
from tests.support.toys import create_registry, make_vector_spec


class QuizConfig(mb.WorldConfig):
    """The rewarded action is `position` + `goal` + `secret`, modulo 2. Each is 0 or 1.

    `camera` has the position, and any secret. `lidar` has only the position.
    """

    has_secret: bool = False

    def spec(self):
        sizes = {"camera": 2, "lidar": 1, "goal": 1}
        sensors = {name: make_vector_spec(size) for name, size in sizes.items()}
        return mb.WorldSpec(sensors=sensors, actions=mb.DiscreteActions(count=2))


class QuizWorld(mb.World):
    def __init__(self, config, count):
        super().__init__(config, count)
        self.bits = np.zeros((count, 3), np.int64)

    def reset(self, rows, seeds):
        self.bits[rows] = (seeds[:, None] >> np.arange(3)) % 2 * [1, 1, self.config.has_secret]

    def step(self, rows, actions):
        won, ended = actions == self.bits[rows].sum(axis=1) % 2, np.ones(len(rows), bool)
        return mb.Outcome(won.astype(float), ended, ~ended, won)

    def read(self, sensor, rows):
        position, goal, secret = self.bits[rows].T
        values = {"camera": [position, secret], "lidar": [5 - 3 * position], "goal": [goal]}
        return np.stack(values[sensor], axis=1).astype(np.float32)


REGISTRY = create_registry()
REGISTRY.add("world", "quiz", QuizConfig, QuizWorld)
TESTS = [["goal", "lidar"], ["camera", "goal"], ["camera", "goal", "lidar"]]


def make_recipe(**tables):
    small = {"type": "vector", "hidden": [16], "decoder_hidden": [16], "stack": 1}
    values = {
        "world": {"type": "quiz"},
        "modalities": dict.fromkeys(["camera", "lidar", "goal"], small),
        "data": {"pairs": 600},
        "encoder": {"type": "avae", "latent_dim": 2, "steps": 100, "learning_rate": 0.02},
        "agent": {"type": "dqn", "hidden": [32], "steps": 6000, "worlds": 64, "warm_up": 200},
        "protocol": {"type": "zero_shot", "train": ["camera", "goal"], "test": TESTS},
    }
    values["agent"] |= {"update_every": 32, "batch_size": 64, "learning_rate": 0.02}
    values["agent"] |= {"epsilon_end": 0.5}
    values["protocol"] |= {"episodes": 64, "controls": False}
    for name, table in tables.items():
        replaces = not isinstance(table, dict) or "type" in table or "from" in table
        values[name] = table if replaces else values.get(name, {}) | table
    return mb.Recipe.from_dict(values, registry=REGISTRY)


def run_recipe(directory, **tables):
    return mb.run(make_recipe(**tables), directory, progress=False, report=False)


def get_win_rates(result):
    return [row["win_rate"] for row in result.rows]


def load_policy(result):
    return mb.Policy.load(result.folder / "seed-0/policy", registry=REGISTRY)


@pytest.fixture(scope="module")
def context_run(tmp_path_factory):
    return run_recipe(tmp_path_factory.mktemp("context"))


@pytest.fixture(scope="module")
def secret_run(tmp_path_factory):
    return run_recipe(tmp_path_factory.mktemp("secret"), world={"has_secret": True})


@pytest.mark.parametrize(
    ("train", "tests", "expected"),
    [
        ("gd", ["gl", "gd", "gdl"], "g"),
        ("gjd", ["gjl"], "gj"),
        ("gdl", ["gd", "gl"], "g"),
        ("gd", ["gl", "l"], ""),
        ("i", ["i", "is"], ""),
        ("is", ["s", "is"], ""),
        ("gd", [], ""),
    ],
)
def test_context_is_what_every_set_has_beside_another_modality(train, tests, expected):
    assert infer_context(train, tests) == list(expected)


def test_goal_reaches_the_agent_with_either_sensor(context_run):
    perception = load_policy(context_run).controller.perception
    assert get_win_rates(context_run) == [1, 1, 1]
    assert perception.encoder.modalities.names == ["camera", "lidar"]
    assert (perception.private, perception.inputs.size) == ([], 2 + 1)


def test_information_that_only_the_training_sensor_has_is_kept(secret_run):
    by_lidar, *by_camera = get_win_rates(secret_run)
    assert by_camera == [1, 1]
    assert by_lidar < 0.75  # Without the secret, the expected rate is 0.5.


@pytest.mark.parametrize(("run", "private"), [("context_run", []), ("secret_run", ["camera"])])
def test_another_sensor_does_not_change_the_input_from_all_training_sensors(request, run, private):
    policy = load_policy(request.getfixturevalue(run))
    observations = {"camera": [1, 0], "goal": [1]}
    perception, inputs = policy.controller.perception, []
    for values in (observations, observations | {"lidar": [5]}):
        frames = {name: torch.tensor([[[x]]], dtype=torch.float32) for name, x in values.items()}
        inputs.append(perception.encode(mb.Batch.complete(frames)))
    assert perception.private == private
    assert torch.equal(*inputs)


def test_encoder_alone_gives_the_latent_that_the_agent_gets(secret_run, tmp_path):
    perception = load_policy(secret_run).controller.perception
    observations = {"camera": [1, 0], "goal": [1], "lidar": [5]}
    frames = {name: torch.tensor([[[x]]], dtype=torch.float32) for name, x in observations.items()}
    expected = perception.encode(mb.Batch.complete(frames))[0, 0, :2].numpy()
    np.testing.assert_allclose(mb.encode_observations(perception, observations), expected)
    session = onnxruntime.InferenceSession(mb.export_onnx(perception, tmp_path / "encoder.onnx"))
    inputs = {}
    for name in ("camera", "lidar"):
        inputs[f"reading/{name}"] = np.float32([observations[name]])
        inputs[f"state/frames/{name}"] = np.zeros((1, 1, len(observations[name])), np.float32)
        inputs[f"present/{name}"], inputs[f"state/present/{name}"] = np.array([[True], [False]])
    np.testing.assert_allclose(session.run(["latent"], inputs)[0][0], expected, atol=1e-5)


def test_training_hides_private_features_and_adds_noise_in_the_same_episodes(secret_run):
    perception, rng = load_policy(secret_run).controller.perception, np.random.default_rng(0)
    augmentation = LatentAugmentation(perception, ["camera", "goal"], noise=1)
    for progress, expected in [(0, 0.9), (1, 0.2)]:
        masks = augmentation.sample_masks(2000, progress, rng)
        outputs, visible = augmentation.apply(torch.ones(2000, 6), masks, rng), masks[:, 0]
        assert visible.mean() == pytest.approx(expected, abs=0.03)
        assert (outputs[visible] == 1).all()
        assert (outputs[~visible, 2:] == torch.tensor([1, 0, 0, 0])).all()
        assert (outputs[~visible, :2] != 1).any(dim=1).all()


def test_private_features_become_rarer_for_an_agent_with_a_memory(secret_run, monkeypatch):
    progresses, sample_masks = [], LatentAugmentation.sample_masks

    def record_progress(self, count, progress, rng):
        progresses.append(progress)
        return sample_masks(self, count, progress, rng)

    monkeypatch.setattr(LatentAugmentation, "sample_masks", record_progress)
    recipe = make_recipe(agent={"steps": 256}, memory={"type": "cpc", "size": 4})
    perception, actions = load_policy(secret_run).controller.perception, recipe.world_spec.actions
    memory, agent = build_memory_and_agent(recipe.memory, recipe.agent, perception.inputs, actions)
    mb.train_agent(agent, recipe.world.build(64), perception, ["camera", "goal"], memory=memory)
    assert progresses == [0, 0.25, 0.5, 0.75]


def test_continued_agent_prefers_its_new_training_sensor(secret_run, tmp_path):
    agent = {"from": str(secret_run.folder), "steps": 256}
    protocol = {"train": ["goal", "lidar"], "refit_steps": 1}
    result = run_recipe(tmp_path / "run", agent=agent, protocol=protocol)
    perception = load_policy(result).controller.perception
    frames = {name: torch.ones(1, 1, 1, 1 + (name == "camera")) for name in TESTS[2]}
    batch = mb.Batch.complete(frames)
    assert perception.private == ["camera"]
    assert torch.equal(perception.encode(batch), perception.encode(batch.only("goal", "lidar")))
    # The source trained on the camera, so no row is zero-shot.
    assert [row["train"] for row in result.rows] == [TESTS[2]] * 3


@pytest.mark.parametrize("observations", [{"goal": [1]}, {"camera": [1, 0], "lidar": [2]}])
def test_insufficient_sensors_raise_or_give_the_safe_action(context_run, observations):
    policy = load_policy(context_run)
    assert not policy.can_act_on(list(observations))
    assert policy.can_act_on(["goal", "lidar"])
    with pytest.raises(mb.NoUsableSensorError, match="requires goal and either camera or lidar"):
        policy.act(observations)
    assert [policy.with_fallback(safe_action=x).act(observations) for x in (0, 1)] == [0, 1]


def test_onnx_model_knows_which_sensors_suffice(secret_run, tmp_path):
    policy = load_policy(secret_run).with_fallback(safe_action=1, health_model=False)
    session = onnxruntime.InferenceSession(mb.export_onnx(policy, tmp_path / "policy.onnx"))
    feed = {}
    for x in session.get_inputs():
        dtype = {"float": "float32", "double": "float64"}.get(x.type[7:-1], x.type[7:-1])
        feed[x.name] = np.zeros((4, *x.shape[1:]), dtype)
    feed["reading/lidar"][:] = 5  # With all bits 0, the rewarded action is 0.
    masks = {"goal": [1, 0, 1, 1], "camera": [0, 1, 1, 1], "lidar": [0, 1, 0, 1]}
    feed |= {f"present/{name}": np.array(mask, bool) for name, mask in masks.items()}
    actions, usable = session.run(["action", "usable"], feed)
    assert (actions.tolist(), usable.tolist()) == ([1, 1, 0, 0], [False, False, True, True])
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["modalbridge"])
    assert metadata["required_modalities"] == {"all_of": ["goal"], "any_of": ["camera", "lidar"]}


@pytest.mark.parametrize("declared", [["goal"], []])
def test_pretrained_encoder_serves_a_policy_with_context(tmp_path, declared):
    pretrain = {"type": "pretrain", "context": declared}
    run_recipe(tmp_path / "encoder", protocol=pretrain)
    result = run_recipe(tmp_path / "policy", encoder={"from": str(tmp_path / "encoder")})
    assert get_win_rates(result) == [1, 1, 1]
    perception = load_policy(result).controller.perception
    assert (perception.context, perception.private) == (["goal"], [])


def test_dropout_never_drops_context(tmp_path):
    protocol = {"type": "sensor_dropout", "train": TESTS[2], "test": TESTS, "chance": 1.0}
    result = run_recipe(tmp_path / "run", protocol=protocol | {"episodes": 64, "controls": False})
    assert get_win_rates(result) == [1, 1, 1]


def test_refit_keeps_context_and_private_features(tmp_path):
    result = run_recipe(tmp_path / "run", world={"has_secret": True}, protocol={"refit_steps": 5})
    assert get_win_rates(result)[1:] == [1, 1]


def test_latent_observation_has_context_but_no_private_features(secret_run):
    env = gymnasium.Env()
    sizes = {"camera": 2, "goal": 1}
    spaces = {name: gymnasium.spaces.Box(0, 1, (size,)) for name, size in sizes.items()}
    env.observation_space = gymnasium.spaces.Dict(spaces)
    wrapped = mb.LatentObservation(env, load_policy(secret_run), list(sizes))
    assert wrapped.observation_space.shape == (2 + 1,)


def test_run_saved_without_the_key_has_no_context(tmp_path):
    result = run_recipe(tmp_path / "run", protocol={"context": []}, agent={"steps": 300})
    path = result.folder / "recipe.toml"
    path.write_text(path.read_text().replace("context = []\n", ""))
    assert "context" not in path.read_text()
    assert SavedRun.open(result.folder, registry=REGISTRY).recipe.context == []


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"protocol": {"context": ["gaol"]}}, "protocol.context.*goal"),
        ({"protocol": {"context": ["lidar"]}}, "protocol.train.*all of the context"),
        ({"protocol": {"context": ["goal"], "test": [["goal"]]}}, "cannot act on .'goal'."),
        ({"encoder": {"weights": {"goal": 1.0}}}, "weights.goal.*bypasses the encoder"),
        ({"protocol": {"type": "sensor_dropout", "train": TESTS[1], "test": TESTS}}, "never drops"),
        ({"faults": [{"kind": "dead", "sensor": "goal"}]}, "no usable input"),
    ],
)
def test_recipe_errors_name_the_context(tables, message):
    with pytest.raises(mb.RecipeError, match=message):
        make_recipe(**tables)


def test_private_features_of_a_dotted_modality_name_are_loaded(tmp_path):
    small = {"type": "vector", "hidden": [16], "decoder_hidden": [16], "stack": 1}
    values = make_recipe(world={"has_secret": True}, agent={"steps": 300}).to_dict()
    values["modalities"] = {"head.camera": small | {"sensor": "camera"}, "lidar": small}
    values["protocol"] |= {"train": ["head.camera"], "test": [["lidar"]]}
    recipe = mb.Recipe.from_dict(values, registry=REGISTRY)
    result = mb.run(recipe, tmp_path / "run", progress=False, report=False)
    assert load_policy(result).controller.perception.private == ["head.camera"]
