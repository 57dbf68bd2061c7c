"""The bundled demo run."""

from statistics import fmean

import modalbridge as mb
from modalbridge.pipeline.saved_run import DEMO_DIRECTORY, SavedRun


def test_demo_run_is_small_and_matches_bundled_recipe():
    files = ["recipe.toml", "results.json", "seed-0/policy/policy.safetensors"]
    assert sum((DEMO_DIRECTORY / file).stat().st_size for file in files) <= 10_000_000
    assert SavedRun.open(DEMO_DIRECTORY).recipe.to_dict() == mb.Recipe.load("demo").to_dict()


def test_demo_policy_transfers_from_image_to_sound():
    run = SavedRun.open(DEMO_DIRECTORY)
    (row,) = (
        row
        for row in run.result.fault_free_rows
        if (row["method"], row["train"], row["test"]) == ("avae+dqn", ["image"], ["sound"])
    )
    assert row["episodes"] >= 1000
    assert row["win_rate"] >= 0.85
    # These episode seeds are disjoint from those of the stored evaluation.
    episodes = mb.evaluate(
        run.load_policy(0), mb.make_world("hyperhot", 100), ["sound"], range(300)
    )
    assert fmean(episode.won for episode in episodes) >= 0.85
