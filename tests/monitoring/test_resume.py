import errno
import json
import random
import resource
import shutil
from abc import ABC
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.monitoring import checkpoints
from modalbridge.nn.state import StateEncoder, StateMismatchError, restore_state
from modalbridge.training import log_reading
from modalbridge_agents.dqn.agent import DQN
from modalbridge_encoders.avae.encoder import AVAE
from tests.support.forking import check_forked_output
from tests.support.resuming import (
    DQN_TABLE,
    FAULTS,
    MEMORY,
    OFF_POLICY,
    PBL,
    PPO_TABLE,
    PROTOCOL,
    FakeClock,
    make_corridor_recipe,
    run_recipe,
    summarize_run,
)
from tests.support.toys import (
    TINY,
    CounterConfig,
    CounterWorld,
    create_registry,
)


def make_pendulum_recipe(agent):
    overrides = {f"agent.{key}": value for key, value in {"type": agent, **OFF_POLICY}.items()}
    overrides |= {"data.pairs": 100, "protocol.test": [["sound"]], "protocol.controls": False}
    overrides |= {f"modalities.{name}.hidden": [8] for name in ("image", "sound")}
    overrides |= {f"modalities.{name}.decoder_hidden": [8] for name in ("image", "sound")}
    overrides |= {"agent.noise_theta": 0.2} if agent == "ddpg" else {}
    return mb.Recipe.load("pendulum_avae_ddpg", TINY | overrides)


def make_log_recipe():
    Path("logs").mkdir()
    for episode, observations in enumerate(np.random.default_rng(0).random((3, 90, 4), np.float32)):
        observations[::7, 0] = np.nan
        np.savez(f"logs/{episode}.npz", view=observations)
    protocol = {"type": "pretrain"}
    return make_corridor_recipe(world={}, agent={}, data={"path": "logs"}, protocol=protocol)


CASES = {
    "faults and audit": lambda: make_corridor_recipe(
        faults=FAULTS,
        fallback={"safe_action": 0},
        protocol={"type": "zero_shot", "test": [["b"]], **PROTOCOL, "audit_episodes": 3},
    ),
    "decoders and refit": lambda: make_corridor_recipe(
        encoder={"type": "contrastive", "steps": 30, "decoder_steps": 30, "batch_size": 8},
        protocol={"type": "calibrate", "test": [["b"]], "pairs": 100, "steps": 20, **PROTOCOL},
    ),
    "dropout on two threads": lambda: make_corridor_recipe(
        threads=2,
        protocol={"type": "sensor_dropout", "test": [["b"]], **PROTOCOL, "train": ["a", "b"]},
    ),
    "frozen memory": lambda: make_corridor_recipe(memory=PBL),
    "joint ppo on two tasks": lambda: make_corridor_recipe(
        tasks={"short": {"length": 3}, "long": {"length": 3}},
        memory=PBL,
        encoder={},
        agent=PPO_TABLE,
        protocol={"type": "joint", **PROTOCOL},
    ),
    "joint dqn": lambda: make_corridor_recipe(
        memory={"type": "gru", **MEMORY}, encoder={}, protocol={"type": "joint", **PROTOCOL}
    ),
    "probe": lambda: mb.Recipe.load(
        "room_probe",
        {"data.pairs": 100, "protocol.pairs": 4000, "protocol.steps": 300, "data.worlds": 8}
        | {f"memory.{key}": value for key, value in MEMORY.items()}
        | {"memory.sampled_times": 2},
    ),
    "logs": make_log_recipe,
    **{agent: lambda agent=agent: make_pendulum_recipe(agent) for agent in ("ddpg", "td3", "sac")},
}


@pytest.mark.parametrize("case", CASES)
def test_resume_matches_uninterrupted_run_and_loses_under_a_minute(case, monkeypatch):
    monkeypatch.setattr(log_reading, "CHUNK_ELEMENTS", 20)
    recipe, clock = CASES[case](), FakeClock(monkeypatch, seconds=4)
    expected = summarize_run(run_recipe(recipe, "uninterrupted", cache="reference-cache"))
    step_count, clock.steps = clock.steps, 0
    stops = [round(step_count * (x + random.Random(x).random()) / 8) for x in range(8)]
    for after in np.diff([0, *stops]):
        clock.interrupt_run(recipe, after)
    resumed = run_recipe(recipe)
    assert summarize_run(resumed) == expected
    assert not resumed.warnings or resumed.warnings == mb.Result.load("uninterrupted").warnings
    assert 0 < 4 * (clock.steps - step_count) <= 60 * len(stops)


def run_kill_job(job):
    check_forked_output("-m", "tests.support.kill_runner", job)
    return json.loads(Path("result.json").read_text())


@pytest.mark.slow
def test_run_killed_at_random_times_matches_uninterrupted_run():
    result = run_kill_job("kill_at_random_times")
    assert result["kills"] == 20
    assert result["resumed"] == result["uninterrupted"]


def test_kill_at_any_file_operation_leaves_valid_checkpoint_or_stage():
    starts, outputs = zip(*run_kill_job("kill_at_each_file_operation"), strict=True)
    assert all(x == {"first": "20", "second": "210.0"} for x in outputs)
    assert sorted(starts) == list(starts)
    assert set(starts) == {0, 8, 16, 20}


def test_resume_restores_step_count_epsilon_optimizer_and_replay(monkeypatch):
    monkeypatch.setattr("modalbridge.nn.tape.BREAK_EVEN_CALLS", 2)  # Resume from a taped step.
    monkeypatch.setattr("tests.TAPE_SAFE", True, raising=False)  # For `record_learn`.
    snapshots, learn = [], DQN.learn

    def record_learn(self, replay, progress, rng):
        moments = self.learner.algorithm.optim.adam._state
        contents = replay.get_transitions(np.arange(len(replay)), 1, 1)
        tensors = [x for state in (*moments, vars(contents).values()) for x in state]
        snapshots.append(
            (replay.added, self.compute_epsilon(progress), [x.tolist() for x in tensors])
        )
        return learn(self, replay, progress, rng)

    monkeypatch.setattr(DQN, "learn", record_learn)
    recipe = make_corridor_recipe(agent=DQN_TABLE | {"epsilon_share": 1, "epsilon_end": 0})
    run_recipe(make_corridor_recipe(), "first")  # Caches the stages before agent training.
    snapshots.clear()
    FakeClock(monkeypatch, seconds=1).interrupt_run(recipe, after=45)
    before, snapshots[:] = snapshots.copy(), []
    run_recipe(recipe)
    # The checkpoint was saved after 40 agent steps in 4 envs, before the last step's updates.
    assert snapshots[0][:2] == (160, pytest.approx(1 - 156 / 300))
    assert snapshots[:5] == before[39:]
    assert [x[0] for x in snapshots] == list(range(160, 301, 4))


def make_counter_recipe(**tables):
    """Return a recipe whose world does not implement `snapshot`."""
    values = {
        "world": {"type": "counter"},
        "modalities": {"count": {"type": "vector", "hidden": [], "stack": 1}},
        "data": {"pairs": 100},
        "agent": DQN_TABLE | {"worlds": 1, "steps": 60, "n_step": 1},
        "protocol": {"type": "direct", "train": ["count"], "episodes": 1, "controls": False},
    }
    return mb.Recipe.from_dict(values | tables, registry=create_registry())


def test_world_without_snapshot_restarts_episodes_and_warns(monkeypatch, capsys):
    replays = []
    monkeypatch.setattr(DQN, "learn", lambda self, replay, *_: replays.append(replay) or {})
    run_recipe(make_counter_recipe(agent=DQN_TABLE), "first", overwrite=True)
    FakeClock(monkeypatch, seconds=4).interrupt_run(make_counter_recipe(), after=12)
    result = run_recipe(make_counter_recipe())
    [warning] = result.warnings
    assert (warning.stage, warning.text in capsys.readouterr().err) == ("agent", True)
    assert "cannot save its state" in warning.text
    assert run_recipe(make_counter_recipe(), "reused").warnings == [warning]
    # The checkpoint was saved three agent steps into the second episode, which was truncated.
    sequences = replays[-1].sequences(np.arange(20)[None])
    assert np.flatnonzero(sequences.ended[0]).tolist() == [6, 9, 16]
    assert np.flatnonzero(sequences.terminated[0]).tolist() == [6, 16]
    assert replays[-1].added == 60


def test_restarted_evaluation_episode_is_scored_once(monkeypatch):
    monkeypatch.setattr("modalbridge_worlds.gym.world.EnvWorld.snapshot", lambda _: None)
    recipe = make_counter_recipe(
        world={"type": "gymnasium", "id": "CartPole-v1"},
        modalities={"observation": {"type": "vector", "hidden": []}},
        protocol={"type": "direct", "train": ["observation"], "episodes": 40, "controls": False},
        fallback={"safe_action": 0},
        faults=[
            {"kind": "intermittent", "sensor": "observation", "severity": [0.3], "onset": [2, 5]}
        ],
    )
    clock = FakeClock(monkeypatch, seconds=20)
    expected = run_recipe(recipe, "uninterrupted")
    for stage in ("evaluate", "faults"):
        shutil.rmtree(next(Path("cache").glob(f"{stage}-*[0-9a-f]")))
        clock.interrupt_run(recipe, after=5)
        resumed = run_recipe(recipe)
        assert resumed.warnings[-1].stage == stage
        assert resumed.rows == expected.rows


def test_nan_loss_names_its_term_and_keeps_last_good_checkpoint(monkeypatch):
    FakeClock(monkeypatch, seconds=4)
    losses = AVAE.losses

    def compute_nan_losses(self, batch):
        return losses(self, batch) | {"odd": torch.tensor(np.nan if self.progress > 0.8 else 0.0)}

    monkeypatch.setattr(AVAE, "losses", compute_nan_losses)
    with pytest.raises(mb.TrainingError, match="'odd' became nan at step 25") as caught:
        run_recipe(make_corridor_recipe())
    file = Path(str(caught.value).partition("The last good checkpoint is ")[2])
    checkpoint = torch.load(file, weights_only=True)
    assert not checkpoint["finished"]
    monkeypatch.setattr(AVAE, "losses", lambda self, batch: pytest.fail(f"{self.progress:.2f}"))
    with pytest.raises(pytest.fail.Exception, match=r"0\.70"):  # Step 21 of 30.
        run_recipe(make_corridor_recipe())


def test_nan_weights_are_never_saved(tmp_path, monkeypatch):
    monkeypatch.setenv(checkpoints.INTERVAL_ENV_VAR, "0")

    def train_layer(values):
        layer, remaining = torch.nn.Linear(1, 1), list(values)
        monitor = mb.Monitor(checkpoints=checkpoints.Checkpoints(tmp_path, print, print))
        for _ in monitor.resumable(lambda: bool(remaining), made=layer):
            layer.bias.data += remaining.pop(0)
        return layer

    first = torch.nn.Linear(1, 1).bias.item()
    torch.manual_seed(0)
    with pytest.raises(mb.TrainingError, match="NaN"):
        train_layer([1, 2, np.nan])
    assert train_layer([]).bias.item() == pytest.approx(first + 3)


def test_full_disk_preserves_previous_checkpoint(monkeypatch):
    recipe, clock = make_corridor_recipe(), FakeClock(monkeypatch, seconds=4)
    expected, step_count = (
        summarize_run(run_recipe(recipe, "uninterrupted", cache="reference-cache")),
        clock.steps,
    )
    clock.interrupt_run(recipe, after=step_count - 60)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught:
            run_recipe(recipe)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    clock.steps = 0
    assert summarize_run(run_recipe(recipe)) == expected
    assert clock.steps < 70


@pytest.mark.parametrize("corrupt_file", ["checkpoints/0.pt", "features-0.npy"])
def test_corrupt_checkpoint_warns_and_restarts_its_loop(corrupt_file, monkeypatch, capsys):
    expected = summarize_run(
        run_recipe(make_corridor_recipe(), "uninterrupted", cache="reference-cache")
    )
    FakeClock(monkeypatch).interrupt_run(make_corridor_recipe(), after=20)
    [file] = Path("cache").glob(f"data-*.partial/{corrupt_file}")
    content = bytearray(file.read_bytes())
    content[200] ^= 1
    file.write_bytes(content) if file.suffix == ".pt" else file.unlink()
    assert summarize_run(run_recipe(make_corridor_recipe())) == expected
    assert "is corrupt" in capsys.readouterr().err


def test_restore_preserves_views_and_aliases_and_splits_diverged_aliases():
    def make_state():
        base, rng = np.zeros((2, 3)), np.random.default_rng(0)
        return SimpleNamespace(base=base, view=base[1], rngs=[rng, rng], later=None)

    source, target = make_state(), make_state()
    source.view += 5
    source.rngs[1] = np.random.default_rng(7)
    source.later = {np.int64(4): (source.base, torch.ones(2))}
    restore_state(target, StateEncoder(source).state)
    target.view += 1
    assert target.base.tolist() == [[0] * 3, [6] * 3]
    assert target.later[4][0] is target.base
    assert [x.random() for x in target.rngs] == [np.random.default_rng(x).random() for x in (0, 7)]
    assert source.base[1, 0] == 5


def test_common_state_types_round_trip_through_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv(checkpoints.INTERVAL_ENV_VAR, "0")
    slotted = make_dataclass("Slotted", ["count"], slots=True)
    slotted.__module__ = __name__

    def iter_draws(stop, name):
        array, dynamic = np.zeros(1, np.float32), type("Dynamic", (ABC,), {})()
        dynamic.count = 0
        objects = [slotted(0), dynamic, array, torch.from_numpy(array)]
        rngs = [torch.Generator(), random.Random(0), np.random.RandomState(0)]
        rngs.append(np.random.Generator(np.random.MT19937(0)))
        stage = checkpoints.Checkpoints(tmp_path / name, print, pytest.fail)
        for _ in mb.Monitor(checkpoints=stage).resumable(lambda: True, working=[objects, rngs]):
            drawn = [torch.rand((), generator=rngs[0]).item(), *(x.random() for x in rngs[1:])]
            stage.log_metrics(np.int64(1), {"loss": np.float64(1)})
            objects[0].count, dynamic.count, array[0] = (
                objects[0].count + 1,
                dynamic.count + 1,
                array[0] + 1,
            )
            yield [objects[0].count, dynamic.count, objects[3].item(), *drawn]
            if dynamic.count == stop:
                return

    expected = list(iter_draws(5, "uninterrupted"))
    list(iter_draws(3, "interrupted"))
    assert list(iter_draws(5, "interrupted")) == expected[2:]


def test_mismatched_state_leaves_target_unchanged():
    source = SimpleNamespace(
        steps=np.ones(1), world=CounterWorld(CounterConfig()), late=torch.nn.ReLU()
    )
    target = SimpleNamespace(steps=np.zeros(1), world=CounterWorld(CounterConfig()))
    with pytest.raises(StateMismatchError, match="late"):
        restore_state(target, StateEncoder(source).state)
    assert target.steps == 0


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_invalid_checkpoint_interval_is_rejected(text, monkeypatch):
    monkeypatch.setenv(checkpoints.INTERVAL_ENV_VAR, text)
    with pytest.raises(mb.InputError, match=checkpoints.INTERVAL_ENV_VAR):
        run_recipe(make_corridor_recipe())
