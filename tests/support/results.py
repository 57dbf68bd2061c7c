"""Factories of result records, for tests of reports."""

from dataclasses import replace
from pathlib import Path

import modalbridge as mb
from modalbridge.artifacts.results import StageRecord


def make_rows(wins, method="m", train=("a",), test=("b",), world="w", **fields):
    labels = {"world": world, "protocol": "p", "method": method, "fault": None, "discount": 1}
    labels |= {"train": list(train), "test": list(test), "episodes": 10, "return": 0}
    labels |= {"discounted_return": 0, "reward_per_step": 0}
    return [{**labels, "seed": seed, "win_rate": win, **fields} for seed, win in enumerate(wins)]


def make_random_rows(wins, **fields):
    return make_rows(wins, "random", (), (), **fields)


def make_result(rows, directory="run", stage="agent", **fields):
    seeds = sorted({row["seed"] for row in rows})
    stages = [StageRecord(seed, stage, 1, False) for seed in seeds]
    return replace(mb.Result(Path(directory), "", "", seeds, {}, rows, stages), **fields)
