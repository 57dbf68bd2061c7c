"""The code blocks of the released docs still work."""

import re
import shutil
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest

import modalbridge as mb

from .constants import FROZEN, TOY_OVERRIDES

DOCS = FROZEN / "docs"


def load_at_toy_size(load, name, overrides=None, **options):
    return load(name, (overrides or {}) | TOY_OVERRIDES, **options)


@pytest.mark.parametrize("page", sorted({path.parent.name for path in DOCS.glob("*/*.py")}))
def test_python_examples_run(page, monkeypatch, tmp_path):
    for loadable in (mb.Recipe, mb.Study):
        monkeypatch.setattr(loadable, "load", partial(load_at_toy_size, loadable.load))
    sys.path.insert(0, str(tmp_path))
    namespace = {"__name__": "__main__"}
    for path in sorted((DOCS / page).glob("*.py")):
        source = path.read_text()
        if file_name := re.match(r"# (\w+\.py)\n", source):
            Path(file_name[1]).write_text(source)
        else:
            exec(compile(source, path, "exec", dont_inherit=True), namespace)
    assert "mb" in namespace
    if page == "studies":
        assert not namespace["result"].failures()


@pytest.mark.parametrize(
    "path", sorted(DOCS.glob("*/*.toml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_toml_examples_are_valid(path):
    tables = tomllib.loads(path.read_text())
    loadable = mb.Study if tables.keys() & {"variations", "published"} else mb.Recipe
    loadable.load(shutil.copy(path, "example.toml"))
