"""The sensor audit, on scripted policies whose use of each sensor is known."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

import modalbridge as mb
from modalbridge.cli.shared import print_result
from modalbridge.config.required_inputs import RequiredInputs
from modalbridge.pipeline.audit import select_audited_conditions
from modalbridge.reporting.contents import ReportContents
from modalbridge.rollout.constant_actions import find_best_constant
from modalbridge.utils.seeds import get_validation_seeds
from tests.support.toys import ScriptedAgent, create_registry, make_signpost_recipe

SILENT = mb.Monitor(progress=False)
EPISODE_STEPS, AUDIT_EPISODES = 4, 60
# The slices of the sensor "all". `cue` and `copy` are the rewarded action.
COLUMNS = {"cue": 0, "copy": 1, "noise": 2, "clock": 3}


class CueConfig(mb.WorldConfig):
    is_seeded: bool = True
    start: int = 0

    def spec(self):
        sensors = {"all": mb.SensorSpec(shape=(len(COLUMNS),), dtype="float32")}
        return mb.WorldSpec(sensors=sensors, actions=mb.DiscreteActions(count=3, start=self.start))


class CueWorld(mb.World):
    """Rewards action 2 in half of the episodes, and 0 or 1 in the others. Logs resets and reads."""

    log = SimpleNamespace(reset_seeds=[], read_seeds=set())

    def __init__(self, config, count):
        super().__init__(config, count)
        self.values, self.seeds = np.zeros((count, 4), np.float32), np.zeros(count, np.int64)

    def reset(self, rows, seeds):
        self.seeds[rows] = seeds
        self.log.reset_seeds += seeds.tolist()
        seeds = seeds * self.config.is_seeded
        answers = np.minimum(seeds % 4, 2)
        self.values[rows] = np.stack([answers, answers, seeds % 7, 0 * seeds], axis=1)

    def step(self, rows, actions):
        self.values[rows, 3] += 1
        ended = self.values[rows, 3] == EPISODE_STEPS
        is_correct = actions - self.config.start == self.values[rows, 0]
        return mb.Outcome(is_correct.astype(float), ended, ended & False)

    def read(self, sensor, rows):
        self.log.read_seeds |= set(self.seeds[rows].tolist())
        return self.values[rows]


class ScriptedPipeline(mb.RawSenses):
    """Outputs the first present modality of `preferred`, or else 2, and requires `required`."""

    def __init__(self, modalities, preferred, required):
        super().__init__(modalities)
        self.preferred, self.required = preferred, required

    inputs = mb.Inputs(1)

    @property
    def required_inputs(self):
        return RequiredInputs(self.required, self.modalities.names)

    def forward(self, state):
        latent = torch.full((len(state["phase"]), 1), 2.0)
        for name in reversed([x for x in self.preferred if f"frames/{x}" in state]):
            latent = mb.where_present(
                state[f"present/{name}"], state[f"frames/{name}"][:, 0], latent
            )
        return latent


def run_scripted(tests, preferred, required=(), protocol=(), **tables):
    """Evaluate and audit a policy that takes the action in its first `preferred` modality."""

    class ScriptedProtocol(mb.TransferProtocol):
        def run(self, trial):
            recipe, spec = trial.recipe, trial.recipe.world_spec
            modalities = {
                x: y.build(recipe.get_sliced_spec(x)) for x, y in recipe.modalities.items()
            }
            agent = ScriptedAgent(spec.actions, lambda z: z[:, 0].long())
            pipeline = ScriptedPipeline(modalities, preferred, required)
            policy = mb.Stored(mb.Policy(pipeline, agent, spec, 1, recipe.fallback), "scripted")
            for test in tests:
                trial.evaluate([mb.Condition("scripted", policy, tests[0], test)])
            trial.evaluate([mb.Condition("random")])

    registry = create_registry()
    registry.add("world", "cue", CueConfig, CueWorld)
    registry.add("protocol", "scripted", mb.ProtocolConfig, ScriptedProtocol)
    vector = {"type": "vector", "sensor": "all", "stack": 1}
    settings = {"type": "scripted", "train": tests[0], "episodes": 80}
    values = {
        "world": {"type": "cue"},
        "modalities": {name: vector | {"slice": f"{i}:{i + 1}"} for name, i in COLUMNS.items()},
        "encoder": {"type": "avae"},
        "agent": {"type": "dqn"},
        "protocol": settings | {"audit_episodes": AUDIT_EPISODES} | dict(protocol),
    }
    CueWorld.log = SimpleNamespace(reset_seeds=[], read_seeds=set())
    return mb.run(mb.Recipe.from_dict(values | tables, registry=registry), progress=False)


def format_verdict(result):
    return " ".join(ReportContents(result).list_verdicts("LINK"))


@pytest.mark.parametrize(
    ("preferred", "expected", "sentence"),
    [
        (
            ["cue"],
            {"cue": "needed", "copy": "ignored", "noise": "ignored"},
            "the policy needs cue; the policy ignores copy and noise.",
        ),
        (
            ["cue", "copy"],
            {"cue": "redundant", "copy": "ignored", "noise": "ignored"},
            "cue is redundant, since",
        ),
        (["cue", "copy"], {"cue": "redundant", "copy": "redundant"}, "copy and cue are each"),
    ],
)
def test_roles_match_the_script(preferred, expected, sentence):
    result = run_scripted([list(expected)], preferred)
    [audit] = result.summarize_audit()
    assert audit.roles == expected
    assert sentence in format_verdict(result)
    assert [row["method"] for row in result.rows] == ["scripted", "random"]


def test_scores_and_paired_interval_match_the_closed_form():
    result = run_scripted([["cue", "noise"]], ["cue"], seeds=[0, 1])
    [audit] = mb.Result.load(result.folder).summarize_audit()
    assert (audit.intact, audit.removed["cue"].mean, audit.constant.mean) == (4, 2, 2)
    # Another episode has the same answer with probability 1/16 + 1/16 + 1/4.
    assert audit.swapped["cue"].mean == pytest.approx(4 * 3 / 8, abs=0.5)
    assert (audit.swapped["noise"].low, audit.swapped["noise"].high) == (0, 0)
    expected = stats.ttest_1samp([4, 4, 0, 0] * 30, 0).confidence_interval()
    actual = audit.removed["cue"]
    assert (actual.low, actual.high) == pytest.approx(expected, abs=0.002)
    constants = [(row["action"], row["return"], row["episodes"]) for row in result.constant_rows]
    assert constants == [(2, 2, 80)] * 2


def test_constant_is_selected_on_other_seeds_and_evaluated_rows_are_reused():
    run_scripted([["cue", "copy"], ["cue"], ["copy"]], ["cue", "copy"])
    log, validation_seeds = CueWorld.log, get_validation_seeds(0)
    searched = {seed for seed in log.reset_seeds if seed in validation_seeds}
    assert len(searched) == AUDIT_EPISODES // 3 + AUDIT_EPISODES // 2
    assert len(searched & log.read_seeds) == 8  # Only the donors.
    # Three tests and their seed checks, two controls and two swaps, but no removal.
    assert log.reset_seeds.count(mb.evaluation_seeds(0, 80)[AUDIT_EPISODES - 1]) == 10


@pytest.mark.parametrize(("fallback", "expected"), [({}, None), ({"safe_action": 5}, 1)])
def test_required_sensor_is_reported_or_scored_by_the_safe_action(fallback, expected):
    test, world = ["cue", "noise"], {"type": "cue", "start": 5}
    result = run_scripted([test], ["cue"], required=test, fallback=fallback, world=world)
    scores = [(x.required, x.removed and x.removed["return"].mean) for x in result.audit]
    assert scores == [(True, expected)] * 2
    assert result.constant_rows[0]["action"] == 7
    assert "needs cue; the policy ignores noise, but cannot act without" in format_verdict(result)


def test_fault_detection_does_not_hide_the_swap():
    # Repetition masks `cue` on the last env step, so that the policy would read `copy` there.
    fallback = {"repetition": ["cue"], "stale_frames": 3}
    swapped = [
        run_scripted([["cue", "copy"]], ["cue", "copy"], fallback=x).audit[1].swapped
        for x in ({}, fallback)
    ]
    assert swapped[0] == swapped[1]
    assert swapped[0]["return"].drop > 1


def test_observations_that_no_seed_changes_are_not_called_ignored():
    [audit] = run_scripted([["cue", "clock"]], ["cue"], required=["clock"]).summarize_audit()
    assert audit.roles == {"cue": "needed", "clock": "untested"}
    result = run_scripted([["cue"]], ["cue"], world={"type": "cue", "is_seeded": False})
    assert "cue could not be swapped" in format_verdict(result)


def test_few_episodes_are_inconclusive():
    result = run_scripted([["cue", "noise"]], ["cue"], protocol={"audit_episodes": 4})
    assert "4 episodes, there are too few to tell" in format_verdict(result)


def test_policy_that_beats_random_but_not_a_constant_fails():
    verdict = format_verdict(run_scripted([["noise"]], []))
    assert "Failed test on noise" in verdict
    assert "no better than 2.00 for the best constant action" in verdict


def test_each_task_of_a_suite_is_audited():
    result = run_scripted([["cue"]], ["cue"], tasks={"a": {}, "b": {"is_seeded": False}})
    assert [x.roles["cue"] for x in result.summarize_audit()] == ["needed", "untested"]
    assert [row["return"] for row in result.constant_rows] == [2, 4, 3]


@pytest.mark.parametrize("protocol", [{"controls": False}, {"audit_episodes": 0}])
def test_audit_can_be_turned_off(protocol):
    result = run_scripted([["cue"]], ["cue"], protocol=protocol)
    assert not result.audit + result.constant_rows
    assert {stage.name for stage in result.stages} == {"evaluate"}


@pytest.mark.parametrize(
    ("train", "tests", "expected"),
    [
        ("i", "s i is", "s is"),
        ("i", "i s", "s i"),
        ("gc", "gc gl", "gl gc"),
        ("ab", "ab", "ab"),
        ("abc", "abc a b c ab", "abc"),
    ],
)
def test_audited_sets(train, tests, expected):
    conditions = [mb.Condition("m", None, train, test) for test in tests.split()]
    assert [x.test for x in select_audited_conditions(conditions)] == expected.split()


class EndlessWorld(mb.World):
    """Never ends an episode. The reward is minus the squared distance of the action to `target`."""

    def __init__(self, actions, target):
        spec = mb.WorldSpec(sensors={}, actions=actions)
        super().__init__(SimpleNamespace(resolve_spec=lambda: spec), 64)
        self.target, self.episode_count = np.array(target), 0

    def reset(self, rows, seeds):
        self.episode_count += len(rows)

    def step(self, rows, actions):
        distances = ((actions - self.target) ** 2).reshape(len(rows), -1).sum(axis=1)
        return mb.Outcome(-distances.astype(float), rows < 0, rows < 0)

    def read(self, sensor, rows):
        raise AssertionError("The search must not read a sensor.")


@pytest.mark.parametrize(
    ("actions", "target", "tolerance"),
    [
        (mb.DiscreteActions(count=1), 0, 0),
        (mb.DiscreteActions(count=64, start=-3), 41, 0),
        (mb.DiscreteActions(count=10**6), 700_000, 50_000),
        (mb.ContinuousActions(low=(0, -1), high=(5, 3)), [3.4, 0.2], 0.5),
        (mb.ContinuousActions(low=(-1,) * 20, high=(1,) * 20), [0] * 20, 0),
    ],
)
def test_search_finds_the_best_constant_within_its_budget(actions, target, tolerance):
    world = EndlessWorld(actions, target)
    action = find_best_constant(world, get_validation_seeds(0), 50, 2, SILENT)
    np.testing.assert_allclose(action, target, atol=tolerance)
    assert world.episode_count <= 64 + 3 * 50


def test_trained_policy_is_audited_once_and_again_from_its_saved_run(capsys):
    recipe = make_signpost_recipe(protocol={"audit_episodes": 50, "episodes": 60})
    result = mb.run(recipe, progress=False)
    assert [x.roles for x in result.summarize_audit()] == [{"voice": "needed"}]
    assert result.constant_rows[0]["win_rate"] == pytest.approx(1 / 3)
    [record] = json.loads((result.folder / "results.json").read_text())["audit"]
    assert record["swapped"]["win_rate"]["mean"] == pytest.approx(1 / 3, abs=0.2)

    rerun = mb.run(recipe, progress=False)
    assert (rerun.stages[-1].name, rerun.stages[-1].cached) == ("audit", True)
    saved = mb.evaluate_run(result.folder, audit=True, registry=recipe.registry, progress=False)
    for other in (rerun, saved):
        assert (other.audit, other.constant_rows) == (result.audit, result.constant_rows)

    print_result("run", saved)
    directory, _ = mb.write_report(result)
    for text in (capsys.readouterr().out, (directory / "report.html").read_text()):
        assert "Sensor audit on voice: the policy needs voice." in text
        assert "required" in text
