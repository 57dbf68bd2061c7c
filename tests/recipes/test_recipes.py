import re
import tomllib
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import modalbridge as mb
from modalbridge.recipes.files import list_bundled_recipes, parse_override
from modalbridge.recipes.schema import build_recipe_schema
from tests.support.toys import RECIPES, ROOT, create_registry

MINIMAL = """
[world]
type = "hyperhot"
[modalities.image]
type = "image"
[modalities.sound]
type = "sound"
[encoder]
type = "avae"
[agent]
type = "dqn"
[protocol]
type = "zero_shot"
train = ["image"]
test = [["sound"]]
"""
REGISTRY = create_registry()


def write_file(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def get_load_error(recipe, overrides=None):
    with pytest.raises(mb.RecipeError) as exc_info:
        mb.Recipe.load(recipe, overrides, registry=REGISTRY)
    return str(exc_info.value)


def test_saved_recipe_includes_defaults_and_round_trips():
    recipe = mb.Recipe.load(write_file("minimal.toml", MINIMAL), registry=REGISTRY)
    saved = write_file("saved.toml", recipe.to_toml())
    assert tomllib.loads(saved.read_text())["agent"]["n_step"] == recipe.agent.config.n_step
    assert mb.Recipe.load(saved, registry=REGISTRY) == recipe


def test_extends_is_relative_to_the_file_and_merges_tables():
    write_file("a/base.toml", MINIMAL.replace('"avae"', '"avae"\nsteps = 5\nalpha = 2'))
    write_file("a/b/child.toml", 'extends = "../base.toml"\n[encoder]\nsteps = 7')
    config = mb.Recipe.load("a/b/child.toml").encoder.config
    assert (config.steps, config.alpha) == (7, 2)


def test_table_is_replaced_only_when_its_type_changes():
    write_file(
        "base.toml", MINIMAL.replace('type = "sound"', 'type = "sound"\nphase = false\nstack = 5')
    )
    for kind, stack in [("vector", 2), ("Sound", 5)]:
        child = write_file(
            "child.toml", f'extends = "base.toml"\n[modalities.sound]\ntype = "{kind}"'
        )
        assert mb.Recipe.load(child).modalities["sound"].config.stack == stack


def test_type_override_is_applied_before_other_overrides():
    overrides = {"modalities.sound.stack": 3, "modalities.sound.type": "vector"}
    assert mb.Recipe.load("quick", overrides).modalities["sound"].config.stack == 3


@pytest.mark.parametrize(
    ("text", "value"),
    [("a=3", 3), ("a = 1e-3", 0.001), ("a=sine", "sine"), ('a=[["x"]]', [["x"]]), ("a=b=c", "b=c")],
)
def test_override_value_is_toml_or_unquoted_string(text, value):
    assert parse_override(text) == ("a", value)


@pytest.mark.parametrize(
    ("key", "value", "hint"),
    [
        ("encoder.latnet_dim", 8, "Did you mean 'latent_dim'?"),
        ("agent.latnet_dim", 8, "Or did you mean 'latent_dim', under [encoder]?"),
        ("encoder.replay_size", 8, "Or did you mean 'replay_size', under [agent]?"),
        ("data.stack", 2, "'stack', under [modalities.image] or under [modalities.sound]?"),
        ("protocol.seeds", [1], "Or did you mean 'seeds', at the top of the file?"),
        ("encodr", {}, "Did you mean 'encoder'?"),
        ("agent.tpye", "dqn", "Did you mean 'type'?"),
        ("data.pair", 8, "Did you mean 'pairs'?"),
        ("modalities.image.stak", 8, "Did you mean 'stack'?"),
        ("world.microphones", [{"x": 0, "y": 0, "onship": True}], "Did you mean 'on_ship'?"),
        ("encoder.type", "avea", "Did you mean 'avae'?"),
        ("encoder.type", 3, "one of: avae"),
        ("encoder.steps", "3", "an integer"),
        ("encoder.steps", True, "an integer"),
        ("encoder.steps", 0, "at least 1"),
        ("encoder.alpha", float("nan"), "finite"),
        ("encoder.learning_rate", float("inf"), "finite"),
        ("encoder.weights.sond", 1, "Did you mean 'sound'?"),
        ("agent.discount", 1.5, "at most 1"),
        ("agent.steps", 50, "so no update would run"),
        ("agent.replay_size", 5, "at least 1,280"),
        ("world.wave", "saw", "'square' or 'sine'"),
        ("modalities.sound.sensor", "sond", "Did you mean 'sound'?"),
        ("modalities.sound.type", "image", "not an image"),
        ("modalities.sound.sample_rate", 8000, "the sensor's is 31400"),
        ("modalities.image.size", [4], "or a list of two"),
        ("modalities.sound.max_frequency", 5, "at least 30"),
        ("modalities.image.convolutions", [{"channels": 4, "kernel": 30}], "Lower `kernel`"),
        ("protocol.train", ["state"], "add [modalities.state]"),
        ("protocol.train", [], "at least 1"),
        ("protocol.test", ["sound"], 'such as [["sound"]'),
        ("protocol.test", [["sound"], ["sound"]], "twice"),
        ("seeds", [1, 1], "list each once"),
        ("seeds", [-1], "at least 0"),
        ("extends", "quick", "only a recipe file"),
    ],
)
def test_validation_error_names_file_key_and_fix(key, value, hint):
    message = get_load_error(write_file("mine.toml", MINIMAL), {key: value})
    assert message.startswith(f"mine.toml (override): {key}")
    assert hint in message


def test_agent_incompatible_with_action_space_is_rejected():
    text = MINIMAL.replace('"hyperhot"', '"counter"\ncontinuous = true')
    message = get_load_error(write_file("mine.toml", text))
    assert "mine.toml: agent.type: this agent needs discrete actions" in message


def test_each_error_names_the_file_that_set_the_key():
    write_file("base.toml", MINIMAL.replace('"avae"', '"avae"\nalhpa = 1'))
    child = write_file(
        "child.toml", 'extends = "base.toml"\n[encoder]\nbeta = -1\n[agent]\nstep = 1'
    )
    assert sorted(line.split(": ")[:2] for line in get_load_error(child).splitlines()) == [
        ["base.toml", "encoder.alhpa"],
        ["child.toml", "agent.step"],
        ["child.toml", "encoder.beta"],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[world\n", "line 1"),
        (b"", "protocol: missing"),
        (b'extends = "mine.toml"', "creates a cycle"),
        (b'extends = "gone.toml"', "extends: 'gone.toml' is neither"),
        (b"extends = 3", "must be one path"),
        (MINIMAL.encode("utf-16"), "Save it with the UTF-8 encoding"),
        (MINIMAL.encode("utf-16-le"), "looks like UTF-16"),
        ("a = 'é'".encode("cp1252"), "Save it with the UTF-8 encoding"),
        ("\r\n\r\na = \u201cb\u201d\r\n".encode(), "line 3, column 5). It has curly quotes"),
        ("a =\xa01".encode(), "non-ASCII whitespace"),
        (b"```toml", "Markdown fence"),
        (b"a = True", "lower case"),
        (b"a = 0,5", "no comma"),
        (rb'extends = "C:\Users\me.toml"', "Write paths with /"),
        (rb'extends = "old\base.toml"', "write paths with /"),
        (b"#" * 1_000_001, "recipe size limit"),
        (b"a = " + b"[" * 5000, "nested"),
        (b"a." * 5000 + b"a = 1", "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_error_includes_hint(content, message):
    Path("mine.toml").write_bytes(content)
    assert message in get_load_error("mine.toml")


def test_crlf_and_bom_do_not_change_recipe():
    Path("essai é.toml").write_bytes(MINIMAL.replace("\n", "\r\n").encode("utf-8-sig"))
    plain = mb.Recipe.load(write_file("plain.toml", MINIMAL))
    assert mb.Recipe.load("essai é.toml").to_dict() == plain.to_dict()


def test_paths_may_have_accents_spaces_and_either_slash():
    write_file("mes données/base é.toml", MINIMAL + "[data]\nepisode_frames = 7")
    child = write_file("a b/child.toml", r"extends = '..\mes données\base é.toml'")
    assert mb.Recipe.load(child).data.episode_frames == 7
    assert mb.DataConfig(path=r"mes données\x.npz").path == str(Path("mes données/x.npz").resolve())


@pytest.mark.parametrize(
    ("key", "path"),
    [("data.path", "a\new"), ("encoder.from", "a\run"), ("agent.type", "a\try.py:Mine")],
)
def test_backslash_escape_in_path_is_reported(key, path):
    assert "write paths with /" in get_load_error("quick", {key: path})


def test_plugin_names_are_case_insensitive():
    uppercased = re.sub(r'type = (".*")', lambda match: f"type = {match[1].upper()}", MINIMAL)
    assert '"ZERO_SHOT"' in uppercased
    assert mb.Recipe.load(write_file("a.toml", uppercased)) == mb.Recipe.load(
        write_file("b.toml", MINIMAL)
    )


def test_bundled_recipes_match_checkout():
    assert set(list_bundled_recipes().values()) == set((ROOT / "recipes").rglob("*.toml"))
    assert "Did you mean 'quick'?" in get_load_error("quik")


@pytest.fixture(scope="module")
def schema_validator():
    schema = build_recipe_schema(REGISTRY)
    validator_class = jsonschema.validators.validator_for(schema)
    validator_class.check_schema(schema)
    return validator_class(schema)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.openal] if x in ("doom_sound", "doom_best") else [])
        for x in RECIPES
    ],
)
def test_schema_accepts_bundled_recipe_with_and_without_defaults(name, schema_validator):
    schema_validator.validate(tomllib.loads(list_bundled_recipes()[name].read_text()))
    with_defaults = mb.Recipe.load(name).to_dict()
    schema_validator.validate(with_defaults)
    with_defaults["protocol"]["latnet_dim"] = 3
    with pytest.raises(jsonschema.ValidationError, match="latnet_dim"):
        schema_validator.validate(with_defaults)


def iter_dotted_keys(table, prefix=""):
    for name, value in table.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from iter_dotted_keys(value, f"{prefix}{name}.")


KEYS = list(iter_dotted_keys(mb.Recipe.load("quick").to_dict()))
KEYS += ["data.path", "data.probe", "encoder.from", "memory.type", "modalities.image.slice"]
KEYS += ["tasks.a", "tasks.a.reference", "only_tasks", "fallback.safe_action"]
EDGE_CASE_STRINGS = [
    "",
    "~no one",
    "\ud800",
    "a" * 5000,
    "a" * 5000 + ".py:A",
    "\0.py:A",
    "0:2",
    "pbl",
    "direct",
]
WORDS = st.sampled_from(
    ["image", "sound", "state", "vector", "type", "HWC", "kind", "dead", *EDGE_CASE_STRINGS]
)
WORDS |= st.text(max_size=5)
VALUES = st.recursive(
    st.integers() | st.just(10**400) | st.floats() | st.booleans() | st.dates() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=500)
@given(st.dictionaries(st.sampled_from(KEYS) | WORDS, VALUES, min_size=1, max_size=2))
def test_fuzzed_overrides_round_trip_or_raise_recipe_error(overrides):
    try:
        recipe = mb.Recipe.load("quick", overrides, registry=REGISTRY)
    except mb.RecipeError as error:
        assert re.match(r".*(quick|hyperhot_avae_dqn)\.toml", str(error))  # noqa: PT017
    else:
        assert mb.Recipe.from_dict(tomllib.loads(recipe.to_toml()), registry=REGISTRY) == recipe


TOML_TOKENS = st.sampled_from(
    [*"\n\r\"'[]{}=.,#\\ 0", "[[faults]]\n", "extends", "type", "\ufeff", ""]
)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, len(MINIMAL)), st.integers(0, 9), TOML_TOKENS), max_size=3)
)
def test_fuzzed_typos_yield_recipe_or_error_naming_the_file(edits):
    text = MINIMAL
    for offset, delete_count, inserted in edits:
        text = text[:offset] + inserted + text[offset + delete_count :]
    try:
        recipe = mb.Recipe.load(write_file("mine.toml", text), registry=REGISTRY)
    except mb.RecipeError as error:
        assert str(error).startswith("mine.toml: ")  # noqa: PT017
    else:
        assert recipe.method == "avae+dqn"
