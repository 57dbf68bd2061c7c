"""Distillation on a world in which the optimal student is known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.teachers.base import Labels
from modalbridge.training.labeling import LabelConverter
from tests.support.doors import READS, DoorsConfig, DoorsWorld, choose_doors
from tests.support.toys import create_registry

REGISTRY = create_registry()
REGISTRY.add("world", "doors", DoorsConfig, DoorsWorld)
VECTOR = {"type": "vector", "hidden": [16], "decoder_hidden": [8], "stack": 1}
DQN = {"type": "dqn", "hidden": [16], "steps": 1500, "worlds": 32, "warm_up": 100}
DQN |= {"update_every": 32, "batch_size": 32, "learning_rate": 0.02, "discount": 0, "n_step": 1}
STUDENT = {"hidden": [16], "steps": 30, "batch_size": 32, "learning_rate": 0.03}
PPO = {"steps": 960, "worlds": 24, "horizon": 4, "epochs": 2, "learning_rate": 0.01}
PPO |= {"critic_hidden": [16], "critic_warm_up": 192, "imitation_weight": 0, "discount": 0}


EXPERT = {"function": choose_doors, "sensors": ["state"], "batched": True}


def make_recipe(protocol=(), modalities=("state", "echo", "flash"), **tables):
    defaults = {"type": "distill", "train": ["state"], "test": [["echo"]], "teacher": EXPERT}
    defaults |= {"frames": 200, "rounds": 2, "student": STUDENT, "start": "scratch"}
    defaults |= {"episodes": 8, "validation_episodes": 4, "controls": False}
    defaults |= {"audit_episodes": 0}
    values = {
        "world": {"type": "doors"},
        "modalities": dict.fromkeys(modalities, VECTOR),
        "data": {"pairs": 200},
        "encoder": {"type": "avae", "latent_dim": 2, "steps": 30, "batch_size": 16},
        "protocol": {k: v for k, v in (defaults | dict(protocol)).items() if v is not None},
    }
    return mb.Recipe.from_dict(values | tables, registry=REGISTRY)


@pytest.fixture
def run(tmp_path):
    def run_recipe(recipe, **options):
        directory = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        options = {"cache": tmp_path / "cache", "progress": False, "report": False} | options
        return mb.run(recipe, directory, **options)

    return run_recipe


def get_returns(result):
    return {(row["method"], "+".join(row["test"])): row["return"] for row in result.rows}


def test_student_from_scratch_matches_an_external_teacher_and_reads_no_other_sensor(run):
    READS.clear()
    result = run(make_recipe())
    assert get_returns(result) == {("avae+bc", "echo"): 4, ("teacher", "state"): 4}
    assert {sensor for sensor, _ in READS} == {"state", "echo"}
    assert not {"data", "encoder", "agent"} & {stage.name for stage in result.stages}
    # An episode has 5 frames, and its last one needs no label.
    row, [curve] = result.rows[0], result.curves
    assert (row["test_sensor_frames"], row["labeled_frames"]) == (200, 160)
    assert curve.points == [(80, 4), (160, 4)]
    assert row["caveats"]["not_zero_shot"].startswith("Not zero-shot")

    again = mb.evaluate_run(result.folder, registry=REGISTRY, progress=False)
    assert [(x["train"], x["return"], x["caveats"]) for x in again.rows] == [
        (["echo", "state"], 4, row["caveats"])
    ]


def test_training_and_validation_never_use_the_test_episodes(run):
    test_seeds, leaks = mb.evaluation_seeds(0, 2**29), []

    def check_reads(event):
        if event.stage != "evaluate":
            leaks.extend(seed for _, seed in READS if seed in test_seeds)

    READS.clear()
    run(make_recipe({"finetune": PPO | {"steps": 192}}), callback=check_reads)
    assert not leaks
    assert any(seed in test_seeds for _, seed in READS)


def test_distillation_reuses_the_zero_shot_stages(run):
    shared = {"refit_steps": 5, "test": [["echo"], ["flash"]]}
    distill = {"teacher": None, "start": "latent", "label_pairs": True, "controls": True}
    recipe = make_recipe(
        shared | distill, agent=DQN, memory={"type": "gru", "size": 8, "length": 4}
    )
    tables = recipe.to_dict() | {"memory": {}}
    tables["protocol"] = shared | {"type": "zero_shot", "train": ["state"], "episodes": 8}
    zero_shot = get_returns(run(mb.Recipe.from_dict(tables, registry=REGISTRY)))
    result = run(recipe)
    assert {x.name for x in result.stages if x.cached} == {"data", "encoder", "agent", "refit"}
    returns = get_returns(result)
    assert returns["zero-shot", "flash"] == zero_shot["avae+dqn", "flash"] < 4
    assert returns["avae+gru+bc", "flash"] == returns["avae+gru+bc", "echo"] == 4
    assert (result.rows[0]["test_sensor_frames"], result.rows[0]["labeled_frames"]) == (400, 360)
    assert all(stage.cached for stage in run(recipe).stages)

    # The student never trained on `state`, so that sensor must not affect its actions.
    policy = mb.Policy.load(result.folder / "seed-0/policy", registry=REGISTRY)
    assert policy.act({"echo": [-3.0], "state": [-1.0]}) == 2
    with pytest.raises(mb.NoUsableSensorError):
        policy.act({"state": [1.0]})


def test_labels_follow_the_action_repeat(run):
    world, memory = {"type": "doors", "action_repeat": 2}, {"type": "gru", "size": 8, "length": 2}
    [row, _] = run(make_recipe({"test": [["flash"]]}, world=world, memory=memory)).rows
    assert (row["return"], row["labeled_frames"]) == (4, 80)


@pytest.mark.parametrize("continuous", [False, True])
def test_finetuning_improves_on_a_teacher(run, continuous):
    rng = np.random.default_rng(0)
    guesser = {"function": lambda _: [0] if continuous else rng.integers(3)}
    settings = {"teacher": guesser, "finetune": PPO, "controls": True, "rounds": 1}
    settings |= {"student": STUDENT | {"steps": 3, "learning_rate": 1e-3}, "validation_episodes": 0}
    result = run(make_recipe(settings, world={"type": "doors", "continuous": continuous}))
    returns = get_returns(result)
    assert returns["avae+bc", "echo"] > max(returns["unfinetuned", "echo"], 0) + 1
    row = result.rows[0]
    assert (row["test_sensor_frames"], row["labeled_frames"]) == (200 + PPO["steps"], 160)


def test_harmful_finetuning_is_undone(run):
    class InconsistentTeacher:
        """Labels the rounds correctly, and the episodes of fine-tuning wrongly."""

        def __call__(self, observation):
            is_finetuning = READS[-1][1] % 2**29 - 2**28 in range(2**24, 2**27)
            return int(1 + observation["state"][0] * (-1 if is_finetuning else 1))

    finetune = PPO | {"imitation_weight": 100, "imitation_fraction": 1}
    result = run(
        make_recipe(
            {"teacher": InconsistentTeacher, "finetune": finetune, "validation_episodes": 16}
        )
    )
    assert result.rows[0]["return"] == 4
    assert "lowered the validation return" in result.warnings[-1].text


def test_interrupted_stages_resume_to_the_same_weights(run, tmp_path, monkeypatch):
    finetune = PPO | {"steps": 288, "critic_warm_up": 96, "imitation_weight": 1}
    settings = {"finetune": finetune, "student": STUDENT | {"steps": 4}, "validation_episodes": 0}
    recipe = make_recipe(settings, memory={"type": "gru", "size": 8, "length": 4})
    expected, clock = run(recipe, cache=tmp_path / "other"), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("modalbridge.monitoring.checkpoints.time", clock)
    progress = {"labels_2": [], "student_2": [], "finetune": []}

    def checkpoint_then_stop(event):
        """Make a checkpoint due in the middle of each stage, and stop at the next event."""
        fractions = progress.get(event.stage, [])
        if "progress" not in event.metrics:
            return True
        fractions.append(event.metrics["progress"])
        late_count = sum(x >= 0.5 for x in fractions)
        clock.monotonic = lambda: 1000 * (late_count == 1 and event.stage in progress)
        return late_count != 2

    for _ in progress:
        with pytest.raises(mb.RunStopped):
            run(recipe, callback=checkpoint_then_stop)
    results = run(recipe, callback=checkpoint_then_stop), expected
    assert all(fractions == sorted(fractions) for fractions in progress.values())  # No restart.
    first, second = (mb.Policy.load(x.folder / "seed-0/policy").controller for x in results)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_soft_labels_ignore_the_scale_of_q_values():
    values, actions = torch.tensor([[0.0, 3.0], [5.0, 4.0]]), torch.tensor([1, 0])
    # The mean of max Q - Q is (3 + 0 + 0 + 1) / 4 = 1.
    for temperature, expected in [(0.5, (values / 0.5).softmax(dim=1)), (0, torch.eye(2)[actions])]:
        converter = LabelConverter(mb.DiscreteActions(count=2), temperature)
        outputs = converter.select_outputs(Labels(actions, values=100 * values - 7))
        torch.testing.assert_close(converter.convert_outputs(outputs), expected)


@pytest.mark.parametrize(
    ("protocol", "tables", "message"),
    [
        ({"teacher": None}, {}, "agent.type"),
        ({"teacher": None}, {"agent": {"type": "bc"}}, "bc cannot learn from"),
        ({"student": {"type": "dqn"}}, {}, r"protocol\.student\.type: .* dqn cannot learn"),
        ({"student": {"hiden": [4]}}, {}, r"protocol\.student\.hiden: .*'hidden'"),
        ({"frames": 150}, {}, "2 rounds need at least 200"),
        ({"label_pairs": True}, {}, "protocol.label_pairs"),
        ({"finetune": {"steps": 10}}, {}, r"protocol\.finetune\.steps"),
        ({}, {"faults": [{"kind": "noisy", "test": ["state"]}]}, r"learns only \['echo'\]"),
    ],
)
def test_invalid_recipe_is_rejected(protocol, tables, message):
    with pytest.raises(mb.RecipeError, match=message):
        make_recipe(protocol, **tables)


def test_student_can_teach_but_its_encoder_no_longer_transfers(run):
    source = run(make_recipe({"start": "latent"})).folder
    result = run(make_recipe({"teacher": str(source), "train": ["echo"]}))
    assert get_returns(result)["teacher", "echo"] == 4

    policy = mb.Policy.load(source / "seed-0/policy", registry=REGISTRY)
    recording = {"echo": np.zeros((1, *policy.spec.sensors["echo"].shape))}
    with pytest.raises(mb.InputError, match="cannot be decoded"):
        mb.generate(policy, recording, "state")
    values = {"world": {"type": "doors"}, "encoder": {"from": str(source)}, "agent": DQN}
    protocol = {"type": "zero_shot", "train": ["state"], "test": [["echo"]]}
    with pytest.raises(mb.RecipeError, match=r"encoder\.from.*share no latent"):
        mb.Recipe.from_dict(values | {"protocol": protocol}, registry=REGISTRY)


def test_validation_is_repeated_after_a_change_of_fallback(run):
    results = [run(make_recipe({"rounds": 1}, fallback={"safe_action": x})) for x in (0, 1)]
    is_cached = {stage.name: stage.cached for stage in results[1].stages}
    assert (is_cached["student_1"], is_cached["validation_1"]) == (True, False)
