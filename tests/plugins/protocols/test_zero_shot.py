"""Zero-shot isolation: noise in inputs that a stage must not use has no effect."""

import dataclasses
import json

import numpy as np
import pytest

import modalbridge as mb
from modalbridge.utils.seeds import SeedPurpose, get_episode_seeds
from modalbridge_worlds.hyperhot.world import Hyperhot
from tests.support.toys import BRIEF, hash_weights, make_signpost_recipe


def test_policy_transfers_to_unseen_sensor():
    records = mb.run(make_signpost_recipe(seeds=[0, 1, 2, 3]), progress=False).rows
    win_rates = {
        method: np.mean([row["win_rate"] for row in records if row["method"] == method])
        for method in ("avae+dqn", "untrained", "random")
    }
    assert win_rates["avae+dqn"] == 1
    assert win_rates["untrained"] <= 2 / 3
    assert win_rates["random"] == pytest.approx(1 / 3, abs=0.1)


@dataclasses.dataclass
class Trace:
    policy: str
    encoder: str
    test_actions: list
    reads: set


def run_with_trace(directory, noisy=()):
    """Run a tiny Hyperhot recipe, with noise in each (stage, sensor or "reward") of `noisy`."""
    reads, test_actions, rng = set(), [], np.random.default_rng(0)
    reset, read, step = Hyperhot.reset, Hyperhot.read, Hyperhot.step

    def reset_and_record_stage(self, rows, seeds):
        [self.stage] = [
            purpose for purpose in SeedPurpose if int(seeds[0]) in get_episode_seeds(0, purpose)
        ]
        reset(self, rows, seeds)

    def read_with_noise(self, sensor, rows):
        reads.add((self.stage, sensor))
        observation = read(self, sensor, rows)
        is_noisy = (self.stage, sensor) in noisy
        return (
            rng.integers(255, size=observation.shape).astype(observation.dtype)
            if is_noisy
            else observation
        )

    def step_with_noise(self, rows, actions):
        if self.stage == SeedPurpose.TEST:
            test_actions.append(actions.tolist())
        outcome = step(self, rows, actions)
        if (self.stage, "reward") in noisy:
            return dataclasses.replace(outcome, reward=rng.normal(size=len(rows)), won=None)
        return outcome

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hyperhot, "reset", reset_and_record_stage)
        patch.setattr(Hyperhot, "read", read_with_noise)
        patch.setattr(Hyperhot, "step", step_with_noise)
        overrides = {"protocol.test": [["sound"]], "protocol.refit_steps": 5}
        recipe = mb.Recipe.load("hyperhot_best", BRIEF | overrides)
        mb.run(recipe, directory / "run", cache=directory / "cache", progress=False)
    controller = mb.Policy.load(directory / "run/seed-0/policy").controller
    return Trace(hash_weights(controller), hash_weights(controller.perception), test_actions, reads)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return run_with_trace(tmp_path_factory.mktemp("clean"))


def test_stages_read_only_permitted_sensors(baseline):
    assert baseline.reads == {
        (SeedPurpose.DATA, "image"),
        (SeedPurpose.DATA, "sound"),
        (SeedPurpose.DATA, "state"),  # Used only by the latent check.
        (SeedPurpose.AGENT, "image"),
        (SeedPurpose.TEST, "sound"),
    }


@pytest.mark.parametrize(
    "noisy",
    [
        [(SeedPurpose.DATA, "reward")],
        [(SeedPurpose.AGENT, "sound")],
        [(SeedPurpose.TEST, "image")],
        [(stage, "state") for stage in SeedPurpose],
    ],
    ids=["reward in the pairs", "sound in training", "image in the test", "state anywhere"],
)
def test_noise_in_forbidden_inputs_changes_no_weights_or_actions(baseline, tmp_path, noisy):
    assert run_with_trace(tmp_path, noisy) == baseline


def test_noise_in_permitted_inputs_changes_results(baseline, tmp_path):
    training = run_with_trace(tmp_path / "a", [(SeedPurpose.AGENT, "image")])
    assert training.policy != baseline.policy
    assert training.encoder == baseline.encoder
    testing = run_with_trace(tmp_path / "b", [(SeedPurpose.TEST, "sound")])
    assert testing.test_actions != baseline.test_actions
    assert testing.policy == baseline.policy


def test_subsets_of_three_modalities_transfer_with_renamed_sensor():
    third_modality = {"train": {"type": "vector", "sensor": "state", "hidden": [32]}}
    tests = [["train"], ["voice", "train"], ["sign", "voice", "train"]]
    protocol = {"test": tests, "controls": False}
    recipe = make_signpost_recipe(
        modalities=third_modality, encoder={"steps": 600}, protocol=protocol
    )
    result = mb.run(recipe, progress=False)
    records = json.loads((result.folder / "results.json").read_text())["rows"]
    assert [(row["test"], row["win_rate"]) for row in records] == [(test, 1) for test in tests]


def test_all_expands_to_every_subset():
    config = make_signpost_recipe(protocol={"test": "all"}).protocol.config
    names = ["".join(subset) for subset in config.get_test_sets("cab")]
    assert names == ["a", "b", "c", "ab", "ac", "bc", "abc"]


def test_unaligned_control_does_not_transfer():
    protocol = {"test": [["sign"], ["voice"]], "unaligned": True, "controls": False}
    records = mb.run(make_signpost_recipe(seeds=[0, 1, 2], protocol=protocol), progress=False).rows
    control = [row["win_rate"] for row in records if row["method"] == "unaligned"]
    assert control[::2] == [1, 1, 1]
    assert np.mean(control[1::2]) <= 2 / 3


def test_refit_aligns_sensor_and_reuses_cached_agent():
    def run_with_refit(steps):
        protocol = {"refit_steps": steps, "refit_rate": 0.01, "controls": False}
        unaligned = {"encoder": {"alpha": 0, "whiten": False}, "agent": {"latent_noise": 0}}
        return mb.run(make_signpost_recipe(protocol=protocol, **unaligned), progress=False)

    without, refitted = run_with_refit(0), run_with_refit(200)
    assert without.rows[0]["win_rate"] < 0.7
    assert refitted.rows[0]["win_rate"] == 1
    stages = [(stage.name, stage.cached) for stage in refitted.stages[1:4]]
    assert stages == [("encoder", True), ("refit", False), ("agent", True)]
