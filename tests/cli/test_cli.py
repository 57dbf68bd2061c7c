import json
from pathlib import Path

import pytest

import modalbridge as mb
from modalbridge.recipes.files import list_bundled_recipes, read_draft
from tests.support.toys import (
    BRIEF,
    RECIPES,
    ROOT,
    TINY,
    format_flags,
    hash_weights,
    run_cli,
    run_python,
)


def test_run_prints_results_to_stdout_and_progress_to_stderr():
    process = run_cli(
        "run", list_bundled_recipes()["quick"], *format_flags(BRIEF), "--seeds", "0,1"
    )
    assert process.returncode == 0, process.stderr
    for text in ("avae+dqn", "untrained", "random", "±", "over 2 seeds", "runs/quick"):
        assert text in process.stdout
    assert "left" in process.stderr
    assert "left" not in process.stdout


def make_tiny_overrides(name):
    """Return small-scale overrides, limited to the keys that the recipe `name` has."""
    draft = read_draft(list_bundled_recipes()[name]).values
    overrides = TINY | {"memory.steps": 2, "memory.batch_size": 64}
    overrides |= {"protocol.episodes": 2, "protocol.controls": False, "protocol.pairs": 500}
    overrides |= {"protocol.steps": 2, "protocol.refit_steps": 2}
    overrides |= {"protocol.frames": 100, "protocol.rounds": 1, "protocol.validation_episodes": 0}
    overrides |= {"protocol.student.steps": 2, "protocol.finetune.steps": 16}
    overrides |= {"protocol.finetune.worlds": 2, "protocol.finetune.horizon": 4}
    if draft["world"]["type"] in ("gymnasium", "envpool", "atari", "doom", "minigrid"):
        overrides |= {"data.pairs": 300, "agent.worlds": 6, "agent.steps": 192}
        overrides |= {"agent.warm_up": 20, "agent.update_every": 20, "world.max_frames": 30}
    if draft["world"]["type"] == "doom":  # Each env starts a process.
        overrides |= {"agent.worlds": 2, "protocol.episodes": 1}
    tables = mb.Recipe.load(name).to_dict()
    if isinstance(tests := tables["protocol"].get("test"), list):
        overrides["protocol.test"] = tests[:1]
    tables["world"]["max_frames"] = draft["world"]["type"] in ("gymnasium", "envpool", "atari")
    return {
        key: value
        for key, value in overrides.items()
        if tables.get(key.split(".")[0], {}).get(key.split(".")[1])
    }


def read_settings(path):
    """Return the settings of the recipe at `path`, with inherited ones and no description."""
    return read_draft(path).values | {"description": ""}


def find_changed_recipes():
    """Return the recipes that differ from those that tests/compatibility already runs."""
    frozen = ROOT / "tests/compatibility/frozen/recipes"
    marks = {"doom_sound": [pytest.mark.openal], "reacher_camera": [pytest.mark.egl]}
    marks["doom_best"] = marks["doom_sound"]
    marks |= {name: marks["reacher_camera"] for name in RECIPES if name.startswith("tasks/")}
    frozen_paths = {name: frozen / f"{name}.toml" for name in RECIPES}
    return [
        pytest.param(name, marks=marks.get(name, []))
        for name, copy in frozen_paths.items()
        if not copy.exists() or read_settings(copy) != read_settings(list_bundled_recipes()[name])
    ]


@pytest.mark.parametrize("name", find_changed_recipes())
def test_bundled_recipe_produces_policy_that_loads_and_acts(name):
    recipe = mb.Recipe.load(name, make_tiny_overrides(name))
    result = mb.run(recipe, progress=False)
    if not recipe.chosen_agent:
        assert any(value for _, value in result.curves[0].points)
        return
    policy = mb.Policy.load(result.folder / "seed-0/policy")
    table = next(iter(recipe.tasks.values())).world.to_table() | {"action_repeat": 1}
    with mb.make_env(table.pop("type"), **table) as env:
        assert policy.act(env.reset(seed=0)[0]) in env.action_space


def test_same_seed_reproduces_results_in_new_process(monkeypatch):
    mb.run(mb.Recipe.load("quick", BRIEF), "here", cache="first", progress=False)
    assert run_cli("run", "quick", *format_flags(BRIEF), "--out", "there").returncode == 0
    directories = "here", "there"
    rows = [
        json.loads(Path(directory, "results.json").read_text())["rows"] for directory in directories
    ]
    assert rows[0] == rows[1]
    policies = [
        mb.Policy.load(f"{directory}/seed-0/policy").controller for directory in directories
    ]
    assert hash_weights(policies[0]) == hash_weights(policies[1])
    # The processes have different string hash seeds, which must not affect the cache keys.
    here, there = ({x.name for x in Path(name).glob("*-*")} for name in ("first", "cache"))
    assert here == there != set()
    for file in Path("first").glob("data-*/*.npy"):
        assert file.read_bytes() == Path("cache", file.relative_to("first")).read_bytes()


@pytest.mark.parametrize("command", ["run", "validate"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quick", "--set", "encoder.latnet_dim=8"], "Did you mean 'latent_dim'?"),
        (["quick", "--set", 'protocol.train=["ear"]'], "add [modalities.ear]"),
        (["quick", "--set", "agent.steps"], "key=value"),
        (["quick", "--seeds", "0-2"], "--seeds 0,1,2"),
        (["missing.toml"], "neither a file nor a bundled recipe"),
    ],
)
def test_invalid_input_exits_with_status_2_before_writing_files(command, arguments, message):
    process = run_cli(command, *arguments)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "validate"),
        (["validate", "quick"], "quick is valid"),
        (["plugins"], "zero_shot"),
        (["recipes"], "hyperhot_avae_dqn"),
        (["schema"], '"latent_dim"'),
    ],
)
def test_lightweight_commands_do_not_import_numeric_libraries(arguments, expected):
    code = f"""
import sys
from modalbridge.cli import app
app({arguments}, standalone_mode=False)
print([name for name in ("torch", "numba", "numpy", "tianshou") if name in sys.modules])
"""
    output = run_python(code)
    assert expected in output
    assert output.endswith("[]")


def test_all_public_names_resolve():
    assert {"Modality", "MultimodalEncoder", "Agent", "TransferProtocol", "World"} < {
        getattr(getattr(mb, name), "__name__", name) for name in mb.__all__
    }
