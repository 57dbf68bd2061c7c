"""The released examples, and the packages that `modalbridge new` wrote, still work."""

import json
import re
import runpy

import numpy as np
import pytest

import modalbridge as mb
from modalbridge.testing import check

from .constants import FROZEN, STORED, TOY_OVERRIDES

EXAMPLES = FROZEN / "examples"


@pytest.mark.parametrize("kind", ["world", "modality", "encoder", "memory", "agent", "protocol"])
def test_scaffolded_package_passes_its_contract_check(kind, install_package):
    install_package(FROZEN / "scaffolds" / kind)
    check(f"released_{kind}", kind=kind)
    mb.Recipe.load(FROZEN / "scaffolds" / kind / "recipe.toml")


def test_lidar_package_passes_its_tests(install_package):
    install_package(EXAMPLES / "lidar")
    namespace = runpy.run_path(str(EXAMPLES / "lidar/tests/test_lidar.py"))
    tests = [function for name, function in namespace.items() if name.startswith("test_")]
    assert len(tests) == 6
    for test in tests:
        if marks := getattr(test, "pytestmark", None):
            _, values = marks[0].args  # The only mark is a one-argument `parametrize`.
            for value in values:
                test(value)
        else:
            test()


def test_lidar_recipe_runs_from_the_command_line(install_package, run_main, tmp_path):
    install_package(EXAMPLES / "lidar")
    flags = [f"--set={key}={value}" for key, value in TOY_OVERRIDES.items()]
    run_main("modalbridge", "run", EXAMPLES / "lidar/recipe.toml", *flags, "--out=out")
    record = json.loads((tmp_path / "out/results.json").read_text())["rows"][0]
    expected = {"method": "vicreg+dqn", "train": ["camera"], "test": ["lidar"]}
    assert {key: record[key] for key in expected} == expected


def test_compose_prints_scores_and_saves_a_policy(run_main):
    output = run_main(EXAMPLES / "compose.py", "--size=0.01")
    assert re.findall(r"(\w+) +-\d+\.\d\d reward", output) == ["image", "sound", "random"]
    mb.Policy.load("runs/composed")


def test_sb3_transfer_prints_scores(run_main):
    sizes = ["--pairs=300", "--encoder-steps=2", "--steps=110", "--episodes=1"]
    output = run_main(EXAMPLES / "sb3_transfer.py", *sizes)
    assert re.findall(r"(\w+) +-\d+\.\d\d reward", output) == ["untrained", "image", "sound"]


def test_onnx_player_reproduces_the_recorded_actions(run_main):
    policies = STORED / "format-1/policies"
    mb.export_onnx(mb.Policy.load(policies / "gmc-dqn"), "policy.onnx")
    output = run_main(EXAMPLES / "onnx_player.py", "policy.onnx", policies / "observations.npz")
    expected = json.loads((policies / "gmc-dqn/expected.json").read_text())["cases"][0]["actions"]
    actions = [json.loads(line)["action"] for line in output.splitlines()]
    np.testing.assert_array_equal(actions, expected)
