"""Script that runs jobs in forked children and sends them SIGKILL before they finish.

Forking avoids repeating the imports. It is safe here, because torch uses one thread.
"""

import json
import os
import random
import shutil
import signal
import sys
import threading
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import modalbridge as mb
from modalbridge.artifacts.stage_cache import StageCache
from modalbridge.monitoring import checkpoints
from tests.support.toys import TINY, hash_weights

KILL_COUNT = 20


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def run_in_child(job):
    """Run `job` in a forked child, and return whether SIGKILL ended it."""
    if not (child := os.fork()):
        job()
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def install_fake_clock(on_tick=lambda tick: None):
    """Advance five seconds per clock read, so that checkpoints are saved every few steps."""
    ticks = count()

    def monotonic():
        on_tick(tick := next(ticks))
        return 5 * tick

    checkpoints.time = SimpleNamespace(monotonic=monotonic)
    return ticks


def summarize_run(result):
    seed_directory = result.folder / "seed-0"
    files = [(seed_directory / name).read_text() for name in ("metrics.jsonl", "episodes.jsonl")]
    return [result.rows, hash_weights(mb.Policy.load(seed_directory / "policy").controller), files]


def kill_at_random_times():
    overrides = {
        "data.pairs": 800,
        "encoder.steps": 150,
        "agent.steps": 6000,
        "protocol.episodes": 4,
    }
    overrides |= {"protocol.test": [["sound"]], "protocol.controls": False, "agent.hidden": [32]}
    overrides |= {f"modalities.{name}.hidden": [16] for name in ("image", "sound")}
    overrides |= {f"modalities.{name}.decoder_hidden": [] for name in ("image", "sound")}
    recipe, ticks = mb.Recipe.load("quick", TINY | overrides), install_fake_clock()
    uninterrupted = mb.run(recipe, "uninterrupted", cache="reference-cache", progress=False)
    rng, kills = random.Random(0), 0

    def run_job(steps, delay):
        install_fake_clock(
            lambda tick: tick == steps and threading.Timer(delay, kill_process).start()
        )
        mb.run(recipe, "killed", progress=False)

    for steps in np.diff([0, *sorted(rng.sample(range(next(ticks) * 9 // 10), KILL_COUNT))]):
        kills += run_in_child(lambda: run_job(steps, rng.uniform(0, 0.001)))  # noqa: B023
    resumed = mb.run(recipe, "killed", progress=False)
    return {
        "kills": kills,
        "uninterrupted": summarize_run(uninterrupted),
        "resumed": summarize_run(resumed),
    }


def kill_at_each_file_operation():
    """Return, for each kill, the step that the stage resumed from and its output files."""

    def build_stage(directory):
        state = SimpleNamespace(steps=0, history=np.zeros(20))
        stage = checkpoints.Checkpoints(directory, print, on_warning=sys.exit)
        for _ in mb.Monitor(checkpoints=stage).resumable(lambda: state.steps < 20, made=state):
            starts.append(state.steps)
            state.steps += 1
            state.history[state.steps - 1] = state.steps
        (directory / "first").write_text(str(state.steps))
        (directory / "second").write_text(str(state.history.sum()))

    def run_job(event):
        events = count()
        file_events = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}
        sys.addaudithook(
            lambda name, _: name in file_events and next(events) == event and kill_process()
        )
        write = checkpoints._write_checkpoint

        def write_truncated(content, file):
            write(content, file)
            if next(events) == event:
                file.truncate(file.tell() // 2)
                kill_process()

        checkpoints._write_checkpoint = write_truncated
        StageCache().get_or_build("stage", 1, build_stage)

    install_fake_clock()
    results, starts = [], []
    StageCache("warm").get_or_build(
        "stage", 1, build_stage
    )  # Triggers lazy imports before forking.
    for event in count():
        shutil.rmtree(StageCache().root)
        if not run_in_child(lambda: run_job(event)):  # noqa: B023
            return results
        starts.clear()
        directory, _ = StageCache().get_or_build("stage", 1, build_stage)
        outputs = {path.name: path.read_text() for path in directory.iterdir() if not path.suffix}
        results.append([starts[0] if starts else 20, outputs])


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps(globals()[sys.argv[1]]()))
