"""The installed package works without the source checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from modalbridge.utils import extras
from tests.support.forking import check_forked_output
from tests.support.packaging import run_pip
from tests.support.toys import BRIEF_FLAGS, ROOT, run_python


def build_wheel(source):
    run_pip("wheel", "--wheel-dir", "dist", source)
    return str(next(source.parent.glob("dist/*.whl")))


def create_git_repository(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("make_source", [build_wheel, create_git_repository])
def test_quick_and_the_demo_run_from_an_installed_copy(make_source, tmp_path):
    if make_source is create_git_repository and not shutil.which("git"):
        pytest.skip("git is not installed")
    source, site = tmp_path / "source", tmp_path / "site-packages"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "runs")
    shutil.copytree(ROOT, source, ignore=ignore)
    shutil.copy(ROOT / ".gitignore", source)
    run_pip("install", "--no-compile", "--target", site, make_source(source))
    shutil.rmtree(source)

    env = os.environ | {"PYTHONPATH": str(site), "MODALBRIDGE_REPORT": "1"}
    code = """
import modalbridge as mb
from importlib.util import find_spec
from modalbridge.recipes.files import list_bundled_recipes
from modalbridge.reporting.verdict import find_troubleshooting_page
print(list_bundled_recipes()["quick"])
print(find_troubleshooting_page().resolve(strict=True))
for plugin in mb.Registry.installed():
    print(find_spec(plugin.config.__module__).origin)
"""
    paths = run_python(code, env=env).splitlines()
    assert len(paths) >= 8
    assert all(path.startswith(str(site)) for path in paths)
    expected = {x.relative_to(ROOT) for x in (ROOT / "modalbridge").rglob("*.*")}
    assert [x for x in expected if "__pycache__" not in x.parts and not (site / x).exists()] == []
    if make_source is create_git_repository:
        return  # Same build backend, so only missing files could differ.
    # numba validates these compiled kernels against a hash of the installed source.
    for file in (ROOT / "plugins").rglob("*.nb[ic]"):
        (destination := site / file.relative_to(ROOT / "plugins")).parent.mkdir(exist_ok=True)
        shutil.copy(file, destination)
    for arguments in (["run", "quick", *BRIEF_FLAGS], ["play", "--record=demo.gif", "--seconds=1"]):
        check_forked_output(site / "bin" / "modalbridge", *arguments, env=env)
    assert (tmp_path / "runs/quick/seed-0/policy").is_dir()
    assert "data:image/gif" in (tmp_path / "runs/quick/report.html").read_text()
    with Image.open("demo.gif") as animation:
        assert animation.n_frames == 15


def write_distribution(site, origin):
    """Write modalbridge's metadata to `site`, with `origin` as its direct_url.json."""
    (directory := site / "modalbridge-0.1.0.dist-info").mkdir()
    (directory / "METADATA").write_text(
        "Name: modalbridge\nRequires-Dist: torch\nRequires-Dist: pytest; extra == 'dev'\n"
        "Requires-Dist: submitit>=1.5; extra == 'slurm'\n"
    )
    if origin:
        (directory / "direct_url.json").write_text(json.dumps(origin))
    sys.path.insert(0, str(site))


@pytest.mark.parametrize("editable", [True, False])
def test_install_command_names_the_checkout(editable, tmp_path):
    (checkout := tmp_path / "José's checkout").mkdir()
    write_distribution(tmp_path, {"url": checkout.as_uri(), "dir_info": {"editable": editable}})
    expected = [sys.executable, "-m", "pip", "install", *["-e"] * editable, f"{checkout}[slurm]"]
    assert shlex.split(extras.format_install_command("slurm")) == expected


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://user:secret@example.invalid/a.git?token=secret", "https://example.invalid/a.git"),
        ("https://secret@example.invalid:8443/a.git", "https://example.invalid:8443/a.git"),
        ("ssh://git:secret@example.invalid/a.git", "ssh://git@example.invalid/a.git"),
        ("file:///repositories/a", "file:///repositories/a"),
    ],
)
def test_install_command_names_the_git_url_without_credentials(url, expected, tmp_path):
    write_distribution(tmp_path, {"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc"}})
    arguments = shlex.split(extras.format_install_command("slurm"))
    assert arguments[4:] == [f"modalbridge[slurm] @ git+{expected}@abc"]


@pytest.mark.parametrize(
    "origin",
    [None, {"url": "file:///a.whl", "archive_info": {}}, {"url": "file:///gone", "dir_info": {}}],
)
def test_install_command_lists_requirements_without_a_checkout_or_git_url(origin, tmp_path):
    write_distribution(tmp_path, origin)
    assert shlex.split(extras.format_install_command("slurm"))[4:] == ["submitit>=1.5"]


def test_install_command_uses_uv_without_pip(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert extras.format_install_command("slurm").startswith("uv pip install --python ")
