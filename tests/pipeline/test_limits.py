"""Input over a documented limit is rejected quickly, in a process with a low memory limit."""

import io
import json
import re
import struct
import sys
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pytest
from gymnasium import Env, spaces
from numpy.lib import format as npy

import modalbridge as mb
from modalbridge.artifacts.stage_cache import UNFINISHED, StageCache
from modalbridge.config.specs import MAX_ACTIONS, MAX_OBSERVATION_NDIM, MAX_OBSERVATION_SIZE
from modalbridge.data.logs import arrays
from modalbridge.nn.parameter_count import MAX_WEIGHTS, count_weights
from modalbridge.pipeline.pair_stages import CollectionStage
from modalbridge.pipeline.size_checks import check_sizes
from modalbridge.recipes import files, toml_parsing
from modalbridge.recipes.builders import ModalityInputs
from modalbridge.recipes.study import MAX_STUDY_SEEDS
from modalbridge_worlds.gym.inspection import MAX_SENSORS
from tests.support.toys import (
    ROOT,
    create_registry,
    make_signpost_recipe,
    make_vector_avae,
    run_python,
)

HEADROOM_BYTES = 500_000_000
# The script measures CPU time, which is independent of machine load.
MEMORY_LIMITED_SCRIPT = f"""
import json, os, resource, time, psutil, gymnasium
import modalbridge.execution.runner, modalbridge.data.logs.dataset
from modalbridge import InputError
from modalbridge.recipes.study import load_recipe_or_study

modalbridge.execution.seed_runner.create_result(load_recipe_or_study("quick", {{}}))
psutil.virtual_memory = lambda real=psutil.virtual_memory(): real._replace(total=8 * 10**9)
cap = psutil.Process().memory_info().vms + {HEADROOM_BYTES}
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
errors = {{}}
for name in sorted(os.listdir("cases")):
    os.chdir(f"cases/{{name}}")
    started = time.process_time()
    try:
        modalbridge.execution.runner.run(load_recipe_or_study("recipe.toml", {{}}), progress=False)
    except Exception as error:
        seconds = time.process_time() - started
        errors[name] = isinstance(error, InputError), str(error)[:500], seconds
    os.chdir("../..")
print(json.dumps(errors))
"""
QUICK = 'extends = "quick"\n'
FROM_LOGS = """
data.path = "logs"
modalities.a.type = "vector"
encoder.type = "avae"
protocol.type = "pretrain"
"""
WORLD_SOURCE = """
import modalbridge as mb

class StubConfig(mb.WorldConfig):
    def spec(self):
        sensors = dict.fromkeys(["image", "sound"], mb.SensorSpec(shape={}, dtype="uint8"))
        return mb.WorldSpec(sensors=sensors, actions=mb.DiscreteActions(count={}))

class StubWorld(mb.World):
    config: StubConfig
"""


def repeat_line(line, count):
    return "".join(line.format(index) + "\n" for index in range(count))


def make_extends_chain(length, padding=""):
    recipes = {f"{n}.toml": f'extends = "{n + 1}.toml"\n{padding}' for n in range(length)}
    return {"recipe.toml": 'extends = "0.toml"', **recipes, f"{length}.toml": QUICK}


def make_world_files(name, shape, actions=2):
    tables = f'world.type = "{name}.py:StubWorld"\n'
    tables += 'modalities.image.type = "vector"\nmodalities.sound.type = "vector"\n'
    return {"recipe.toml": QUICK + tables, f"{name}.py": WORLD_SOURCE.format(shape, actions)}


def make_npy_header(shape, dtype="<f4"):
    file = io.BytesIO()
    npy.write_array_header_1_0(file, {"shape": shape, "fortran_order": False, "descr": dtype})
    return file.getvalue()


def make_npz_files(content, declared_size=None):
    file = io.BytesIO()
    with ZipFile(file, "w", ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", content)
        archive.getinfo("a.npy").file_size = declared_size or len(content)
    return {"recipe.toml": FROM_LOGS, "logs/log.npz": file.getvalue()}


def make_sparse_files(extra_toml="", **shapes):
    """Describe a dataset of sparse .npy files, which have the full length but use no disk space."""
    contents = {
        f"logs/{x}.npy": (make_npy_header(shape), 4 * np.prod(shape)) for x, shape in shapes.items()
    }
    return {"recipe.toml": FROM_LOGS + extra_toml, **contents}


CASES = {
    "bytes": ("#" * 1_000_001, "limit of 1,000,000 bytes"),
    "bytes in all": (make_extends_chain(30, "#" * 900_000), "limit of 1,000,000 bytes"),
    "extends": (make_extends_chain(32), "over 32 files deep"),
    "dotted key": ("a." * 400_000 + "a = 1", "nested over 16"),
    "quoted key": ("a = {" + r'"\"" . ' * 100_000 + "a = 1}", "nested over 16"),
    "lists": ("a = " + "[" * 17 + "]" * 17, "nested over 16"),
    "unknown keys": (QUICK + repeat_line("a{} = 1", 20_000), "unknown key"),
    "seeds": (f"{QUICK}seeds = {list(range(10_001))}", "at most 10000"),
    "modalities": (QUICK + repeat_line('modalities.m{}.type = "vector"', 63), "at most 64"),
    "tasks": (QUICK + repeat_line("[tasks.t{}]", 1001), "at most 1000"),
    "faults": (QUICK + repeat_line("[[faults]]", 1001), "at most 1000"),
    "variations": (repeat_line('variations.v{}.recipe = "quick"', 1001), "at most 1000"),
    "study": (
        f"seeds = {list(range(11))}\n" + repeat_line('variations.v{}.recipe = "quick"', 1000),
        "11,000 seeds to run",
    ),
    "image size": (f"{QUICK}modalities.image.size = 4097", "from 1 to 4096"),
    "observation": (make_world_files("large", (10**5, 10**5)), "the maximum is 50,000,000"),
    "axes": (make_world_files("deep", (1,) * 9), "has 9 axes"),
    "actions": (make_world_files("many_actions", (1,), 10**9), "Use 1 to 1,000,000"),
    "weights": (
        f"{QUICK}modalities.image.hidden = {[16_384] * 32}",
        "above the limit of 1,000,000,000",
    ),
    "weights in memory": (f"{QUICK}agent.hidden = {[16_384] * 3}", "weights need about"),
    "batch": (
        f"{QUICK}encoder.batch_size = 65_536\n"
        f"modalities.image = {{stack = 64, size = 80, hidden = [1], decoder_hidden = [1]}}\n"
        "modalities.sound = {stack = 64, hidden = [1], decoder_hidden = [1]}",
        "encoder.batch_size: 65,536 samples",
    ),
    "replay": (f"{QUICK}agent = {{steps = {10**9}, replay_size = {10**9}}}", "agent.replay_size"),
    "claimed shape": (make_npz_files(make_npy_header((10**7, 10**5))), "is truncated"),
    "claimed size": (
        make_npz_files(make_npy_header((10**7, 10**5)), declared_size=10**13),
        "is truncated",
    ),
    "claimed header": (
        make_npz_files(npy.magic(2, 0) + struct.pack("<I", 2**32 - 1)),
        "cannot be read",
    ),
    "empty rows": (make_npz_files(make_npy_header((10**15, 0))), "the limit is 100,000,000"),
    "negative rows": (make_npz_files(make_npy_header((-1, 2))), "-1 rows"),
    "logged rows": (make_sparse_files(a=(10**8 + 1,)), "the limit is 100,000,000"),
    "logged observation": (make_sparse_files(a=(1, 10**8)), "the maximum is 50,000,000"),
    "logged actions": (make_sparse_files(a=(1000,), actions=(1000, 10**6)), "actions is 2 GB"),
    "chunks": (make_sparse_files("data.window.a = 1_000_000", a=(1000, 2)), "500,000,000 chunks"),
}


@pytest.fixture(scope="module")
def rejections(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    for case, (source, _) in CASES.items():
        for name, content in (
            {"recipe.toml": source} if isinstance(source, str) else source
        ).items():
            path = directory / "cases" / case / name
            path.parent.mkdir(parents=True, exist_ok=True)
            prefix, zero_count = content if isinstance(content, tuple) else (content, 0)
            with path.open("wb") as file:
                file.write(prefix.encode() if isinstance(prefix, str) else prefix)
                file.truncate(file.tell() + zero_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODALBRIDGE_CACHE", str(directory / "cache"))
        return json.loads(run_python(MEMORY_LIMITED_SCRIPT, cwd=directory, timeout=300))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
@pytest.mark.parametrize("case", CASES)
def test_input_over_limit_is_rejected_within_two_seconds(rejections, case):
    is_input_error, message, seconds = rejections[case]
    assert (is_input_error, CASES[case][1] in message) == (True, True), message
    assert seconds < 2


@pytest.mark.parametrize(
    ("subject", "limit"),
    [
        ("Bytes of a recipe", files.MAX_BYTES),
        ("`extends`", files.MAX_EXTENDS_DEPTH),
        ("Tables and lists", toml_parsing.MAX_DEPTH),
        ("Variations times seeds", MAX_STUDY_SEEDS),
        ("Sensors", MAX_SENSORS),
        ("Elements in one observation", MAX_OBSERVATION_SIZE),
        ("Actions", MAX_ACTIONS),
        ("Axes", MAX_OBSERVATION_NDIM),
        ("Weights", MAX_WEIGHTS),
        ("Rows", arrays.MAX_ROWS),
        ("Bytes of one array", arrays.MAX_METADATA_BYTES),
    ],
)
def test_documented_limit_matches_constant(subject, limit):
    page = (ROOT / "docs/reference/formats-and-limits.md").read_text()
    assert re.search(rf"^\| {subject}[^|]*\| ([\d,]+)", page, re.M)[1] == f"{limit:,}"


def test_count_weights_matches_torch_parameter_count():
    def build_encoder():
        return make_vector_avae(modality={"hidden": [300, 300]})

    assert count_weights(build_encoder) == sum(
        tensor.numel() for tensor in build_encoder().parameters()
    )


class WideEnv(Env):
    def __init__(self, sensors, buttons):
        self.observation_space = spaces.Tuple([spaces.Discrete(1)] * sensors)
        self.action_space = spaces.MultiBinary(buttons)

    def reset(self, **_):
        return self.observation_space.sample(), {}


@pytest.mark.parametrize(
    ("sensors", "buttons", "message"),
    [(1001, 1, "1,001 sensors"), (1, 10**6, "at most 4,096 combinations")],
)
def test_env_with_too_many_sensors_or_actions_is_rejected(sensors, buttons, message):
    world = {"type": "gymnasium", "id": f"{__name__}:WideEnv"}
    with pytest.raises(mb.RecipeError, match=message):
        make_signpost_recipe(world=world | {"kwargs": {"sensors": sensors, "buttons": buttons}})


def test_disk_check_skips_partially_collected_pairs():
    recipe, cache = make_signpost_recipe(data={"pairs": 10**9}), StageCache()
    modalities = ModalityInputs.from_recipe(recipe, recipe.modalities)
    inputs = CollectionStage(0, modalities, recipe.data, recipe.world).describe_inputs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: type("Disk", (), {"free": 10**6}))
        with pytest.raises(mb.RecipeError, match=r"data\.pairs"):
            check_sizes([recipe], cache)
        Path(f"{cache.get_directory('data', inputs)}{UNFINISHED}").mkdir()
        check_sizes([recipe], cache)


@pytest.mark.parametrize(
    ("protocol", "float_count", "buffer_count"),
    [({}, 8, 1), ({"type": "joint", "train": ["sign"]}, 8 + 4, 2)],
)
def test_replay_estimate_includes_latents_only_for_jointly_trained_memory(
    protocol, float_count, buffer_count
):
    # Floats are stored for both states. Each buffer adds an int64 action, a reward and 2 flags.
    capacity, transition_bytes = 10**9, 2 * 4 * float_count + buffer_count * (8 + 8 + 2)
    recipe = make_signpost_recipe(
        memory={"type": "pbl", "size": 8},
        agent={"steps": capacity, "replay_size": capacity},
        protocol=protocol,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 10**9}))
        with pytest.raises(mb.RecipeError, match=f"need about {transition_bytes}.0 GB"):
            check_sizes([recipe], StageCache())


def test_replay_estimate_without_encoder_counts_frames_and_frame_ids(monkeypatch):
    # One frame of 3 floats, two stacks of one int64 id, an int64 action, a reward and 2 flags.
    capacity, transition_bytes = 10**9, 3 * 4 + 2 * 8 + (8 + 8 + 2)
    values = make_signpost_recipe(agent={"steps": capacity, "replay_size": capacity}).to_dict()
    values["protocol"] = {"type": "direct", "train": ["sign"]}
    recipe = mb.Recipe.from_dict(values, registry=create_registry())
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 10**9}))
    with pytest.raises(mb.RecipeError, match=f"need about {transition_bytes}.0 GB"):
        check_sizes([recipe], StageCache())
