"""The released recipes and studies still run, at toy size."""

import pytest

import modalbridge as mb

from .constants import FROZEN, TOY_SETTINGS

RECIPES, STUDIES = TOY_SETTINGS["recipes"], TOY_SETTINGS["studies"]
MARKS = {"doom_sound": [pytest.mark.openal], "reacher_camera": [pytest.mark.egl]}
# Every study is validated, but running all their variations would take minutes. They vary the
# recipes above, and test_released_docs.py runs studies/table1.
EXECUTED_STUDIES = ["studies/pendulum_matrix"]


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, [])) for n in RECIPES])
def test_recipe_runs_and_its_policy_acts(name):
    path, settings = FROZEN / f"recipes/{name}.toml", RECIPES[name]
    result = mb.run(mb.Recipe.load(path, settings["overrides"]), progress=False)
    if not settings["has_agent"]:
        assert any(value for _, value in result.curves[0].points)
        return
    assert result.rows
    policy = mb.Policy.load(result.folder / "seed-0/policy")
    world = dict(settings["world"])
    with mb.make_env(world.pop("type"), **world) as env:
        assert policy.act(env.reset(seed=0)[0]) in env.action_space


@pytest.mark.parametrize("name", STUDIES)
def test_study_is_valid(name):
    mb.Study.load(FROZEN / f"recipes/{name}.toml")


@pytest.mark.parametrize("name", EXECUTED_STUDIES)
def test_study_runs(name):
    settings = STUDIES[name]
    study = mb.Study.load(FROZEN / f"recipes/{name}.toml", settings["overrides"])
    result = mb.run_study(study, jobs=1, progress=False)
    assert not result.failures()
    assert set(result.runs) == set(settings["variations"])


def test_released_recipe_names_are_still_bundled(run_main):
    listed_words = set(run_main("modalbridge", "recipes").split())
    assert {*RECIPES, *STUDIES} - listed_words == set()
