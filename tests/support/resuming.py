"""A tiny recipe and a fake clock, for tests that interrupt a run."""

from types import SimpleNamespace

import pytest

import modalbridge as mb
from modalbridge.monitoring import checkpoints
from tests.support.toys import create_registry, hash_weights


class FakeClock:
    """Advances `seconds` per loop iteration, and raises KeyboardInterrupt at iteration `stop`."""

    def __init__(self, monkeypatch, seconds=7):
        self.steps, self.stop = 0, None
        clock = SimpleNamespace(monotonic=lambda: seconds * self.steps)
        monkeypatch.setattr(checkpoints, "time", clock)
        loop = checkpoints.Checkpoints.run_loop

        def run_counted_loop(*arguments):
            for _ in loop(*arguments):
                if self.steps == self.stop:
                    raise KeyboardInterrupt
                yield
                self.steps += 1

        monkeypatch.setattr(checkpoints.Checkpoints, "run_loop", run_counted_loop)

    def interrupt_run(self, recipe, after):
        self.stop = self.steps + after
        with pytest.raises(KeyboardInterrupt):
            run_recipe(recipe)
        self.stop = None


def run_recipe(recipe, out="out", **options):
    return mb.run(recipe, out, progress=False, **options)


def summarize_run(result, registry=None):
    seed = result.folder / "seed-0"
    policy = mb.Policy.load(seed / "policy", registry=registry) if result.rows else None
    files = [(seed / name).read_text() for name in ("metrics.jsonl", "episodes.jsonl")]
    return (
        result.rows,
        result.curves,
        result.logs,
        policy and hash_weights(policy.controller),
        files,
    )


def make_corridor_recipe(**tables):
    modality = {"type": "vector", "hidden": [8], "decoder_hidden": [], "sensor": "view"}
    values = {
        "world": {"type": "corridor"},
        "modalities": {"a": modality, "b": modality | {"slice": "0:2"}},
        "data": {"pairs": 100, "retries": 1, "rewind": 3},
        "encoder": {"type": "avae", "latent_dim": 3, "steps": 30, "batch_size": 8},
        "agent": DQN_TABLE,
        "protocol": {"type": "zero_shot", "test": [["b"]], **PROTOCOL},
    }
    return mb.Recipe.from_dict(values | tables, registry=create_registry())


OFF_POLICY = {"hidden": [8], "steps": 300, "worlds": 4, "warm_up": 40, "update_every": 8}
OFF_POLICY |= {"batch_size": 8, "replay_size": 100}
DQN_TABLE = {"type": "dqn", "target_every": 5, **OFF_POLICY}
PPO_TABLE = {"type": "ppo", "hidden": [8], "steps": 300, "worlds": 4, "horizon": 9, "epochs": 1}
MEMORY = {"size": 8, "length": 4, "steps": 20, "batch_size": 8}
PBL = {"type": "pbl", "horizon": 2, "latent_dim": 4, **MEMORY}
PROTOCOL = {"train": ["a"], "episodes": 3, "audit_episodes": 0}
FAULTS = [
    {"kind": "noisy", "sensor": "view", "severity": [1], "onset": [1, 4]},
    {"kind": "nan", "sensor": "view", "slice": "2:4", "severity": [0.5], "onset": [1, 4]},
]
