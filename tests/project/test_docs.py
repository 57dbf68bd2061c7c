import ast
import re
import shlex
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

import modalbridge as mb
from docs.generate_reference import OUTPUT_DIRECTORY, RENDERERS
from docs.generate_reference.cli import ENVIRONMENT_VARIABLES
from modalbridge.recipes.study import load_recipe_or_study
from tests.support.markdown import find_code_blocks
from tests.support.toys import MINIMAL, ROOT, run_cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_FILES = sorted([*ROOT.glob("modalbridge/**/*.py"), *ROOT.glob("plugins/**/*.py")])


def get_relative_path(path):
    return path.relative_to(ROOT).as_posix()


def parametrize_pages(language):
    pages = [page for page in PAGES if find_code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=get_relative_path)


@parametrize_pages("python")
def test_python_examples_run(page, monkeypatch, tmp_path):
    def load_tiny_recipe(load, name, overrides=None, **options):
        return load(
            name, (overrides or {}) | MINIMAL | {"seeds": [0], "encoder.steps": 10}, **options
        )

    for cls in (mb.Recipe, mb.Study):
        monkeypatch.setattr(cls, "load", partial(load_tiny_recipe, cls.load))
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in find_code_blocks(page, "python"):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(code, namespace)
    assert "mb" in namespace


@parametrize_pages("toml")
def test_example_recipes_are_valid(page):
    for text in find_code_blocks(page, "toml"):
        if "[project." not in text:
            Path("example.toml").write_text(text)
            assert load_recipe_or_study("example.toml", {}).name == "example"


@parametrize_pages("sh")
def test_example_commands_are_valid(page):
    for arguments in re.findall(
        r"modalbridge (?:run|validate) (.*)", "".join(find_code_blocks(page, "sh"))
    ):
        process = run_cli("validate", *shlex.split(arguments, comments=True), cwd=ROOT)
        assert process.returncode == 0, process.stderr


def read_prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def find_relative_links(page):
    prose = re.sub(r"`[^`\n]*`", "", read_prose(page))
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose)


def find_anchors(page):
    """Return GitHub's anchor for each heading. A repeated heading gets the suffix -1, -2, ..."""
    headings = re.findall(r"^#+ +(.*?) *$", read_prose(page), re.M)
    slugs = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def find_broken_links(page):
    broken_links = []
    for link in find_relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_finds_missing_files_and_anchors(tmp_path):
    valid, broken = ["#a-b", "page.md#a-b-1"], ["other.md", "#a-b-2", "page.md#comment"]
    links = " ".join(f"[text]({link})" for link in valid + broken)
    page = tmp_path / "page.md"
    page.write_text(f"# A `[b]`\n\n## A: b\n\n```sh\n# comment\n```\n\n{links}\n")
    assert find_broken_links(page) == broken


def test_table_of_contents_lists_every_page():
    contents = ROOT / "docs/README.md"
    listed = {contents.parent / link for link in find_relative_links(contents)}
    assert set(PAGES) - listed == {ROOT / "README.md", contents}


@pytest.mark.parametrize("file_name", RENDERERS)
def test_generated_page_is_up_to_date(file_name):
    page = (OUTPUT_DIRECTORY / file_name).read_text()
    assert page == RENDERERS[file_name](), "Run `python -m docs.generate_reference`."


def test_cli_page_lists_every_environment_variable():
    source = "".join(file.read_text() for file in SOURCE_FILES)
    assert set(re.findall(r'"(MODALBRIDGE_\w+)"', source)) <= set(ENVIRONMENT_VARIABLES)


def find_undocumented_names(scope):
    """Yield the public functions, classes and methods in the AST `scope` with no docstring."""
    for node in scope.body:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
            continue
        decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
        if not ast.get_docstring(node) and not {"overload", f"{node.name}.setter"} & {*decorators}:
            yield node.name
        if isinstance(node, ast.ClassDef):
            yield from (f"{node.name}.{name}" for name in find_undocumented_names(node))


def test_public_functions_and_classes_have_docstrings():
    undocumented = [
        f"{get_relative_path(file)}: {name}"
        for file in SOURCE_FILES
        for name in find_undocumented_names(ast.parse(file.read_text()))
    ]
    assert undocumented == []
