"""`modalbridge inspect`: the listing, and a starting recipe that runs."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile
from typer.testing import CliRunner

import modalbridge as mb
from modalbridge.cli import app
from tests.support.bags import make_imu_messages, make_twist_messages, write_bag
from tests.support.recordings import CAMERA, STATE, get_sample, write_lerobot
from tests.support.toys import run_python

RNG = np.random.default_rng(0)


def run_inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout


def write_arrays(path="log.npz", **arrays):
    np.savez(path, **{"joints": RNG.normal(size=(60, 3))} | arrays)


def run_briefly(path):
    steps = {"encoder.steps": 1, "encoder.batch_size": 8}
    steps |= {"agent.steps": 1} if "[agent]" in Path(path).read_text() else {}
    return mb.run(mb.Recipe.load(path, steps), progress=False)


def test_listing_has_shapes_rates_masks_episodes_and_gaps():
    times = np.delete(np.arange(62), [10, 11]) / 20
    write_arrays(
        joints_time=times,
        joints_present=np.arange(60) >= 4,
        episode=np.arange(60) // 40,
        time=times,
        camera=np.zeros((30, 8, 8), np.uint8),
        camera_timestamp=np.arange(30) / 10,
        action=np.zeros((60, 2), np.float32),
    )
    result = json.loads(run_inspect("log.npz", "--json", "--no-recipe"))
    keys = "shape", "dtype", "row_count", "masked_count", "rate", "gap_count", "longest_gap"
    assert {name: [x[key] for key in keys] for name, x in result["sensors"].items()} == {
        "joints": [[3], "float64", 60, 4, 20, 1, 0.15],
        "camera": [[8, 8], "uint8", 30, 0, 10, 0, None],
    }
    assert (result["episode_lengths"], result["actions"]["shape"]) == ([40, 20], [2])
    assert (result["readers"], result["recipe_file"]) == (["numpy"], None)
    assert not list(Path().glob("*.toml"))


def test_times_that_restart_in_each_episode_keep_their_rate():
    write_arrays(
        episode=np.arange(60) // 20, time=np.arange(60) % 20 / 10 + np.arange(60) // 20 / 99
    )
    sensor = mb.inspect_logs("log.npz").sensors["joints"]
    assert (sensor.rate, sensor.gap_count) == (pytest.approx(10), 0)


def test_recipe_uses_only_sensors_that_can_be_aligned_and_deployed():
    write_arrays(
        depth=RNG.random((60, 1, 8, 8), np.float32),
        next_joints=np.zeros((60, 3)),
        rewards=np.zeros(60),
        notes=np.array(["ok"] * 60),
        calibration=np.zeros((50, 2)),
        rare=np.zeros((60, 2)),
        rare_present=np.arange(60) < 5,
    )
    assert "modalbridge run log.toml" in run_inspect("log.npz")
    recipe = tomllib.loads(Path("log.toml").read_text())
    assert recipe["modalities"] == {
        "depth": {"type": "image", "layout": "CHW", "size": 32},
        "joints": {"type": "vector"},
    }
    assert recipe["protocol"]["type"] == "pretrain"
    assert run_briefly("log.toml").logs.frames == 60


def test_slow_sensor_does_not_define_the_steps_and_audio_gets_a_window():
    slow = [
        (topic, kind, 10 * time, {})
        for topic, kind, time, _ in make_twist_messages(range(40), "/gps")
    ]
    write_bag("log.bag", make_imu_messages(range(400)) + slow)
    assert mb.inspect_logs("log.bag").recipe["data"]["clock"] == "/imu"
    Path("files").mkdir()
    wavfile.write("files/mic.wav", 16_000, RNG.normal(0, 0.1, 16_000).astype(np.float32))
    Path("files/imu.csv").write_text("t,x\n" + "".join(f"{i / 50},{i}\n" for i in range(50)))
    result = mb.inspect_logs("files")
    assert result.recipe["data"]["window"] == {"mic": 1024}
    # The first window is complete at 64 ms.
    assert run_briefly(result.write_recipe()).logs.masked == {"imu": 0, "mic": 4}


def test_recipe_clones_the_actions_of_several_episodes():
    write_lerobot("robot", lengths=(25, 25, 5))
    max(Path("robot").rglob("*.mp4")).unlink()  # The episode that is held out by default.
    path = mb.inspect_logs("robot").write_recipe()
    assert mb.Recipe.load(path).protocol.config.held_out_episodes == [1]
    policy = mb.Policy.load(run_briefly(path).folder / "seed-0/policy")
    assert policy.act({STATE: [3, -3]}).shape == (1,)


def test_existing_files_are_never_overwritten():
    write_arrays()
    Path("log.toml").write_text("mine")
    for _ in range(2):
        assert json.loads(run_inspect("log.npz", "--json"))["recipe_file"] == "log-2.toml"
    with pytest.raises(mb.InputError, match=r"log\.toml already exists"):
        run_inspect("log.npz", "--out=log.toml")
    assert Path("log.toml").read_text() == "mine"


def test_names_stay_text_in_toml_and_in_the_terminal():
    names = ['a"]\n[world]\ntype="x', "[red]\x1b[2Jb", "9", "温度", "A", "a"]
    np.savez("log", **{name: RNG.normal(size=(60, 2)) for name in names})
    output = run_inspect("log.npz")
    assert "[red]\\x1b[2Jb" in output
    assert "\x1b" not in output
    assert sorted(mb.Recipe.load("log.toml").sensors) == sorted(names)


def test_problem_names_a_setting_that_set_accepts():
    write_arrays(time=np.arange(60) * 50)
    assert "Set data.time_unit" in run_inspect("log.npz")
    result = json.loads(run_inspect("log.npz", "--json", "--set=data.time_unit=ms"))
    assert (result["sensors"]["joints"]["rate"], result["recipe"]["data"]["time_unit"]) == (
        20,
        "ms",
    )
    write_bag("log.bag", make_imu_messages(range(50)) + make_twist_messages(range(50), "/drive"))
    result = json.loads(run_inspect("log.bag", "--json", "--set=reader.actions=/drive"))
    assert result["recipe"]["reader"] == {"type": "ros", "actions": "/drive"}
    assert (list(result["sensors"]), result["actions"]["shape"]) == (["/imu"], [6])


def test_unreadable_sensor_is_an_error_after_the_others_are_listed():
    video = next(write_lerobot("robot", lengths=(30, 30)).rglob("*.mp4"))
    video.write_text("version https://git-lfs.github.com/spec/v1\n")
    result = mb.inspect_logs("robot")
    assert (STATE in result.sensors, list(result.errors)) == (True, [CAMERA])
    with pytest.raises(mb.InputError, match=f"{video.name} is a Git LFS pointer"):
        run_inspect("robot")


def test_inspection_does_not_import_torch():
    write_arrays()
    code = "import sys, modalbridge as mb; result = mb.inspect_logs('log.npz')"
    assert run_python(f"{code}; print(bool(result.recipe), 'torch' in sys.modules)") == "True False"


@pytest.mark.parametrize(
    ("name", "protocol", "modality_count"),
    [("lerobot_v20_gr00t_sim", "imitation", 2), ("robomimic/lift_image.hdf5", "pretrain", 6)],
)
def test_sample_gets_a_valid_recipe(name, protocol, modality_count):
    recipe = mb.inspect_logs(get_sample(name)).recipe
    assert (recipe["protocol"]["type"], len(recipe["modalities"])) == (protocol, modality_count)


def test_sample_without_usable_sensors_gets_a_message():
    assert "nothing to train on" in run_inspect(get_sample("ros2_talker"))
    assert not list(Path().glob("*.toml"))


def test_topic_whose_fields_are_the_actions_is_not_a_sensor():
    write_bag("log.bag", make_imu_messages(range(50)) + make_twist_messages(range(50), "/drive"))
    result = mb.inspect_logs("log.bag", reader={"actions": ["/drive.linear.x", "/drive.angular.z"]})
    assert list(result.sensors) == ["/imu"]
