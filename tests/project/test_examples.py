"""The examples install and run, and the tutorials quote them verbatim."""

import json
import os
import re
from pathlib import Path

import pytest

import modalbridge as mb
from tests.support.forking import check_forked_output
from tests.support.markdown import find_code_blocks
from tests.support.packaging import run_pip
from tests.support.toys import MINIMAL, ROOT, format_flags, run_cli

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def lidar_env(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    run_pip("install", "--target", site, EXAMPLES / "lidar")
    return os.environ | {"PYTHONPATH": str(site)}


def test_lidar_package_passes_its_tests(lidar_env):
    tests = EXAMPLES / "lidar/tests"
    assert " passed" in check_forked_output(
        "-m", "pytest", "-p", "no:cacheprovider", tests, env=lidar_env
    )


def test_lidar_recipe_runs(lidar_env):
    process = run_cli(
        "run", EXAMPLES / "lidar/recipe.toml", *format_flags(MINIMAL), "--out=out", env=lidar_env
    )
    assert process.returncode == 0, process.stderr
    first = json.loads(Path("out/results.json").read_text())["rows"][0]
    assert [first["method"], first["train"], first["test"]] == ["vicreg+dqn", ["camera"], ["lidar"]]


def test_compose_prints_scores_and_saves_policy():
    stdout = check_forked_output(EXAMPLES / "compose.py", "--size=0.01")
    assert re.findall(r"(\w+) +-\d+\.\d\d reward", stdout) == ["image", "sound", "random"]
    assert mb.Policy.load("runs/composed").sensors == ["image", "sound"]


@pytest.mark.parametrize("page", ["plugin-tutorial.md", "compose-tutorial.md"])
def test_tutorial_snippets_match_example_source(page):
    def strip_indentation(text):
        return re.sub(r"^\s+", "", text, flags=re.M)

    sources = strip_indentation("".join(path.read_text() for path in EXAMPLES.rglob("*.py")))
    quotes = find_code_blocks(ROOT / "docs/extending" / page, "py")
    assert quotes
    assert [quote for quote in quotes if strip_indentation(quote) not in sources] == []
