"""report.html holds no absolute path and no `world.kwargs` value."""

import html
from pathlib import Path

import pytest

import modalbridge as mb
from modalbridge.artifacts.results import WarningRecord
from modalbridge.artifacts.study_results import StudyResult
from modalbridge.reporting.media import MEDIA_FILE, Media
from modalbridge.reporting.redaction import shorten_paths
from tests.support.results import make_result, make_rows

RECIPE = """
description = "Uses hunter2." # Or hunter3.
data.path = "/home/alice/a name with many words/logs"
modalities.image.type = "image"
slurm.setup = ["source /home/alice/bin/activate", "export TOKEN=hunter2"]
tasks.a.kwargs.key = "task-secret"

[world]
id = "../../../home/alice/env.py:Env"
kwargs = { token = "hunter2", mode = "image", pin = 73, hosts = [{ port = 918273 }] }
"""
MESSAGE = "Failed in /home/alice/env.py with hunter2, task-secret, {'pin': 73}, 918273: image is 0."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot open '/home/José Smith/a.npz'.", "Cannot open '…/a.npz'."),
        ("PATH=/usr/bin:/opt/bin", "PATH=…/bin:…/bin"),
        ("(/data/env.py:Env)", "(…/env.py:Env)"),
        (r"C:\Users\alice\a.py and \\server\share\b", "…/a.py and …/b"),
        ("file:///home/alice/a, ~/data/b", "…/a, …/b"),
        *((text, text) for text in ("loss/image", "1 / 2", "https://a.invalid/b/c", "runs/a/b")),
    ],
)
def test_absolute_paths_are_shortened(text, expected):
    assert shorten_paths(text) == expected


def test_page_holds_no_path_or_kwargs_value(tmp_path):
    runs = []
    for directory in (tmp_path / "x/run", tmp_path / "y/run"):
        (directory / "seed-0").mkdir(parents=True)
        (directory / "recipe.toml").write_text(RECIPE)
        (directory / "seed-0" / MEDIA_FILE).write_text(Media(problems=[MESSAGE]).model_dump_json())
        rows = make_rows([1], "/home/alice/plugin.py:Agent", test=["image"])
        fields = {"warnings": [WarningRecord(0, "data", MESSAGE)]}
        runs.append(make_result(rows, directory, environment={"x": ["/home/alice/y"]}, **fields))
    failed = {"run": {1: MESSAGE}, "new": {0: "ValueError: not-in-the-saved-recipe"}}
    study = StudyResult(tmp_path, {"run": runs[0], "new": make_result([], "new")}, failed=failed)
    mb.write_report([study, runs[1]], "out")

    page = html.unescape(Path("out/report.html").read_text())
    secrets = "alice hunter task-secret 918273 not-in-the-saved"
    secrets = [*secrets.split(), str(tmp_path), "many words", "pin = 73", "'pin': 73"]
    assert [secret for secret in secrets if secret in page] == []
    for expected in ("x/run", "…/env.py:Env", 'mode = "[redacted]"', "image is 0.", "ValueError"):
        assert expected in page
    assert (runs[0].folder / "recipe.toml").read_text() == RECIPE
