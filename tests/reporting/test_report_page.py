"""report.html: its content, when it is written, and how Chromium renders it."""

import html
import io
import json
import re
import shutil
import wave
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.artifacts.results import Curve, StageRecord, WarningRecord
from modalbridge.artifacts.scores import SCORES
from modalbridge.artifacts.study_results import StudyResult
from modalbridge.reporting.charts import BOTTOM, LEFT, RIGHT, TOP, build_line_chart
from modalbridge.reporting.contents import ReportContents
from modalbridge.reporting.faults import build_fault_charts
from modalbridge.reporting.grids import build_duration_grid, build_score_grids
from modalbridge.reporting.learning_curves import read_metrics
from modalbridge.reporting.media import MEDIA_FILE, Media, MediaFile
from modalbridge.reporting.media_generation import project_latents
from tests.support.browser import load_page, open_browser
from tests.support.results import make_random_rows, make_result, make_rows
from tests.support.toys import (
    TINY,
    SignpostWorld,
    create_registry,
    make_signpost_recipe,
    make_vector_avae,
    run_cli,
)

SHORT_TRAINING = {"encoder": {"steps": 5}, "agent": {"steps": 200}, "protocol": {"episodes": 6}}
REGISTRY = create_registry()
HTML_INJECTION = (
    """"'></title></svg></pre><script>alert(1)</script><img src=x onerror=alert(1)>{{7*7}}&lt;"""
)


def run_recipe(out="out", report=True, **tables):
    recipe = make_signpost_recipe(REGISTRY, **(SHORT_TRAINING | tables))
    return mb.run(recipe, out, overwrite=True, progress=False, report=report)


def read_page(directory):
    return Path(directory, "report.html").read_text("utf-8")


def read_page_text(directory):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", read_page(directory))).split())


def read_section_ids(directory):
    return set(re.findall(r'<section id="(\w+)"', read_page(directory))) - {"warnings"}


@pytest.mark.parametrize(
    ("result", "phrases"),
    [
        (
            make_result(make_rows([0.9], test="a") + make_rows([0.5]) + make_random_rows([0.1])),
            [
                "Trained on a and tested on b, m won 50.0% of its episodes in w, against 10.0% for",
                "One seed, tested on 10 episodes. The 95% interval over episodes is 23.7 to 76.3",
                "never trained on b",
            ],
        ),
        (
            make_result(make_rows([0.1]) + make_random_rows([0.1])),
            ["no better than a random policy"],
        ),
        (
            make_result(make_rows([0.5, 0.7]) + make_random_rows([0.1, 0.1])),
            ["better than a random policy: the difference is 50.0", "40.0 to 60.0", "too narrow"],
        ),
        (
            make_result(make_rows([0.0, 0.7]) + make_random_rows([0.1, 0.1])),
            ["not significantly different"],
        ),
        (
            make_result(make_rows([0.0, 0.1]) + make_random_rows([0.3, 0.3])),
            ["worse than a random policy"],
        ),
        (
            make_result(make_rows([1], test="a")),
            ["is not transfer", "No random policy was evaluated"],
        ),
        (make_result(make_rows([1], test="ab")), ["tested on a and b", "trained on some of"]),
        (make_result(make_rows([1]), stage="data_in_play"), ["is not zero-shot"]),
        (make_result(make_rows([1]), stages=[]), ["original report says if it is zero-shot"]),
        (make_result(make_rows([1]), seeds=[0, 1, 2]), ["Only 1 of 3 seeds finished"]),
        (
            make_result(make_rows([None], **{"return": 7})),
            ["had a mean return of 7.00", "so there is no confidence interval"],
        ),
    ],
)
def test_summary_states_the_result_and_its_caveats(result, phrases):
    mb.write_report(result)
    assert [phrase for phrase in phrases if phrase not in read_page_text("run")] == []


def extract_cells(grid):
    return {(a.text, b.text): (cell.text, *cell.notes) for (a, b), cell in grid.cells.items()}


def test_score_matrix_has_intervals_and_deduplicates_controls():
    random = make_random_rows([0.1, 0.1])
    one = make_result(make_rows([0.2, 0.4]) + make_rows([1, 1], test="a") + random, "one")
    two = make_result(make_rows([0.6, 0.8], train="b") + random, "two")
    contents = ReportContents([one, two])
    [grid] = build_score_grids(contents.entries, contents.runs)
    assert [row.text for row in grid.rows] == ["one", "two", "random"]
    assert extract_cells(grid) == {
        ("one", "b"): ("30.0", "20.0 to 40.0"),
        ("one", "a"): ("100.0", "100.0 to 100.0"),
        ("two", "b"): ("70.0", "60.0 to 80.0"),
        **{("random", test): ("10.0", "10.0 to 10.0") for test in "ab"},
    }
    assert [cell.is_transfer for cell in grid.cells.values()] == [True] + [False] * 4
    assert grid.format_bar_css(0.2, 0.5) == "left:20.0%;width:30.0%"


def test_suites_are_compared_per_task():
    def make_suite_result(name, *scores):
        tasks = zip(["x", "y", "all tasks"], scores, strict=True)
        rows = [row for task, x in tasks for row in make_rows([0], world=task, normalised=x)]
        return make_result(rows, name)

    contents = ReportContents(
        [make_suite_result("one", 0.2, 0.6, 0.4), make_suite_result("two", 0.5, 0.5, 0.5)]
    )
    overall, tasks, differences = map(
        extract_cells, build_score_grids(contents.entries, contents.runs)
    )
    assert overall == {("one", "b"): ("40.0",), ("two", "b"): ("50.0",)}
    assert (tasks["x", "one"], tasks["x", "two"], len(tasks)) == (("20.0",), ("50.0",), 4)
    assert differences == {("x", "two"): ("30.0",), ("y", "two"): ("-10.0",)}


def test_difference_table_uses_the_primary_score():
    # As in CartPole, where the reward is 1 per step regardless of episode length.
    rows = make_rows([None], reward_per_step=1, **{"return": 200})
    rows += make_random_rows([None], reward_per_step=1, **{"return": 20})
    [table] = [
        x for x in ReportContents(make_result(rows)).build_tables() if "differences" in x.title
    ]
    assert "-180.00" in table.rows[0]


def test_stage_duration_excludes_cached_stages():
    stages = [(0, "data", 0, True), (0, "agent", 10, False), (1, "agent", 0.1, True)]
    grid = build_duration_grid(
        {"run": make_result([], stages=[StageRecord(*fields) for fields in stages])}
    )
    assert extract_cells(grid) == {("data", "run"): ("cached",), ("agent", "run"): ("10.0 s",)}


def test_line_chart_plots_mean_and_min_max_band():
    chart = build_line_chart("t", "x", {"a": {0: [0, 0], 10: [0, 10], 5: [np.nan]}})
    assert chart.traces[0].line == f"M{LEFT},{BOTTOM} {RIGHT},{(TOP + BOTTOM) // 2}"
    assert f"{RIGHT},{BOTTOM} {RIGHT},{TOP}" in chart.traces[0].band
    assert (chart.y_ticks[0], chart.y_ticks[-1]) == ((BOTTOM, "0"), (TOP, "10"))
    assert build_line_chart("t", "x", {"a": {1: []}}) is None


def test_fault_curve_starts_at_fault_free_score_of_same_task():
    fault = mb.Fault(kind="late", sensor="a", severity=4).model_dump()
    faulty = {"test": "ab", "fault": fault, "survivors": ["b"]}
    rows = make_rows([1], test="ab") + make_rows([0.4]) + make_rows([0], test="ab", world="other")
    rows += make_rows([0.6], fallback=True, **faulty) + make_rows([0], fallback=False, **faulty)
    [chart] = build_fault_charts(make_result(rows), "w", SCORES["win_rate"])
    y_by_label = {label: y for y, label in chart.y_ticks}
    assert {trace.name: trace.line for trace in chart.traces} == {
        "fallback on": f"M{LEFT},{y_by_label['100']:g} {RIGHT},{y_by_label['60']:g}",
        "fallback off": f"M{LEFT},{y_by_label['100']:g} {RIGHT},{y_by_label['0']:g}",
    }
    assert chart.reference_lines == [(y_by_label["40"], "b alone")]


def write_metrics(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps({"stage": stage, "step": step, **x}) for stage, step, x in records]
    Path(path).write_text("\n".join(lines))
    return Path(path)


def test_read_metrics_aligns_seeds_and_skips_control_training():
    later_records = [("encoder", 1, {"loss": 1}), ("agent", 1001, {"return": -50})]
    first = write_metrics("first", [("agent", 999, {"return": 1}), *later_records])
    second = write_metrics("second", [("agent", 1000, {"return": 3})])
    assert read_metrics([first, second])["agent", "return"] == {999: [1, 3]}


def test_latent_projection_preserves_offset_between_modalities():
    perception = mb.Perception(make_vector_avae())
    perception.examples[:, :, 1] = torch.randn(perception.examples.shape[1])
    perception.examples[0, :, 3] = 6
    latents = project_latents(perception)
    gaps = np.linalg.norm(np.subtract(*latents.points.values()), axis=1)
    assert (gaps, latents.share) == (pytest.approx(6, abs=1e-3), pytest.approx(1))


COMMON_SECTIONS = {"learning", "time", "tables", "recipes"}


@pytest.mark.parametrize(
    ("protocol", "expected", "phrase"),
    [
        ({"type": "pretrain"}, {"latents"}, "by chance"),
        (
            {"type": "direct", "train": ["sign"], "episodes": 6},
            {"scores", "audit"},
            "is not transfer",
        ),
        (
            {"type": "calibrate", "train": ["sign"], "test": [["voice"]], "pairs": 500, "steps": 2},
            {"scores", "audit", "media", "latents"},
            "is not zero-shot",
        ),
    ],
)
def test_page_has_the_sections_for_its_protocol(protocol, expected, phrase):
    values = make_signpost_recipe(**SHORT_TRAINING).to_dict() | {"protocol": protocol}
    mb.run(mb.Recipe.from_dict(values, registry=REGISTRY), "out", progress=False, report=True)
    assert read_section_ids("out") == COMMON_SECTIONS | expected
    assert phrase in read_page_text("out")
    assert "Failed to generate" not in read_page_text("out")


def test_probe_page_shows_loss_curve():
    overrides = {"data.pairs": 1000, "memory.steps": 2, "protocol.pairs": 2000, "protocol.steps": 2}
    result = mb.run(mb.Recipe.load("room_probe", overrides), "out", progress=False, report=True)
    assert read_section_ids("out") == COMMON_SECTIONS | {"curves"}
    assert f"Probe's loss (nats) was {result.curves[0].points[0][1]:.2f} at 0" in read_page_text(
        "out"
    )


def test_suite_page_shows_task_scores_and_training_score():
    overrides = {f"tasks.{name}.reference": {"random": 0, "best": 1} for name in "ab"}
    overrides |= {"agent.steps": 2048, "protocol.episodes": 2, "protocol.controls": True}
    mb.run(mb.Recipe.load("corridor_memory", overrides), "out", progress=False, report=True)
    for phrase in ("had a capped mean score", "Each task: normalised", "score in training"):
        assert phrase in read_page_text("out")


def test_report_can_be_disabled_by_argument_or_environment_variable(monkeypatch):
    run_recipe("by environment", report=None)
    monkeypatch.delenv("MODALBRIDGE_REPORT")
    run_recipe("by argument", report=False)
    run_recipe("default", report=None)
    assert [path.parts[0] for path in Path().glob("*/report.html")] == ["default"]


def test_rerun_loads_media_from_cache_without_building_env(monkeypatch):
    run_recipe("first")
    monkeypatch.delattr(SignpostWorld, "__init__")
    run_recipe("second")
    first, second = (Path(x, "seed-0", MEDIA_FILE).read_text() for x in ("first", "second"))
    assert first == second
    assert Media.model_validate_json(second).samples


@pytest.mark.parametrize("change", [{"encoder": {"steps": 6}}, {"seeds": [1]}, {}])
def test_overwriting_a_run_removes_stale_report_files(change):
    mb.write_report(run_recipe())
    if not change:  # Simulate the same recipe producing different weights on another CPU.
        run_recipe("other", report=False, encoder={"steps": 6})
        shutil.copytree("other/seed-0/policy", "out/seed-0/policy", dirs_exist_ok=True)
    run_recipe(report=False, **change)
    assert list(Path("out").rglob("report*")) == []


def test_user_files_are_not_overwritten(capsys):
    run_recipe()
    user_files = [Path("out", f"report.{kind}") for kind in ("html", "md", "tex", "csv")]
    for file in user_files:
        file.write_text("user content")
    run_recipe(encoder={"steps": 6})
    assert "report.html is not a report, so it was not overwritten" in capsys.readouterr().err
    with pytest.raises(mb.InputError, match=r"report\.html is not a report"):
        mb.write_report("out")
    assert {file.read_text() for file in user_files} == {"user content"}


def test_failed_clip_only_warns_and_is_retried(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(SignpostWorld, "render", lambda *_: 1 / 0)
        assert run_recipe().rows == mb.Result.load("out").rows
    assert "Failed to generate the clip: ZeroDivisionError" in capsys.readouterr().err
    assert "Failed to generate the clip" in read_page_text("out")
    assert {"latents", "media"} < read_section_ids("out")
    run_recipe()
    assert "Failed to generate" not in read_page_text("out")


@pytest.mark.parametrize("file", ["recipe.toml", "seed-0/metrics.jsonl", f"seed-0/{MEDIA_FILE}"])
def test_corrupt_file_is_reported_and_other_sections_render(file):
    Path("run/seed-0").mkdir(parents=True)
    Path("run", file).write_text("{")
    mb.write_report(make_result(make_rows([1])))
    assert f"{Path(file).name} is corrupt" in read_page_text("run")
    assert "scores" in read_section_ids("run")


def test_report_command_does_not_import_plugin_code():
    Path("custom.py").write_text(
        "from pathlib import Path\n"
        "from modalbridge_modalities.vector import VectorConfig\n"
        "from modalbridge_modalities.vector.modality import Vector\n"
        "Path('ran').touch()\n"
        "class Custom(Vector):\n"
        "    config: VectorConfig\n"
    )
    modalities = {"voice": {"type": "custom.py:Custom", "hidden": [8], "decoder_hidden": [8]}}
    mb.run(
        make_signpost_recipe(**SHORT_TRAINING, modalities=modalities),
        "out",
        progress=False,
        report=True,
    )
    original = read_page("out")
    assert "voice, generated from sign" in original
    Path("ran").unlink()
    shutil.copytree("out", "copy/out", ignore=shutil.ignore_patterns("policy", "report.html"))
    shutil.copy("custom.py", "copy")
    # This run's world is not registered in the subprocess either.
    process = run_cli("report", "copy/out")
    assert f"Open {Path('copy/out/report.html')}" in process.stdout
    assert (read_page("copy/out"), Path("ran").exists()) == (original, False)


def test_results_render_as_html_tables_in_a_notebook():
    result = make_result(make_rows([0.2, 0.4], method="<b>"))
    for source in (result, StudyResult.from_source(result)):
        cells = re.findall(r"<td>(.*?)</td>", source._repr_html_())
        assert {"&lt;b&gt;", "30.0 ± 14.1"} < set(cells)
    assert "No seed has finished" in make_result([])._repr_html_()


@pytest.fixture(scope="module")
def hyperhot(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hyperhot")
    faults = [{"kind": "noisy", "sensor": "sound", "severity": 1}]
    overrides = TINY | {"protocol.episodes": 2, "protocol.test": [["sound"]], "faults": faults}
    recipe = mb.Recipe.load("quick", overrides)
    return mb.run(recipe, directory / "run", cache=directory / "cache", progress=False, report=True)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as driver:
        yield driver


LAYOUT_SCRIPT = """
document.querySelectorAll("details").forEach(element => element.open = true);
const getFontSize = x => parseFloat(getComputedStyle(x).fontSize) * (x.getScreenCTM?.().a ?? 1);
const queryAll = selector => [...document.querySelectorAll(selector)];
return {
  width: document.documentElement.scrollWidth,
  small: queryAll("p, td, small, figcaption, pre, text").filter(x => getFontSize(x) < 10).length,
  blank: queryAll("svg[role=img]").filter(x => !x.querySelector("g path").getBBox().x).length,
};
"""
MEDIA_SCRIPT = """
const queryAll = selector => [...document.querySelectorAll(selector)];
const widths = queryAll("img").map(x => x.decode().then(() => x.naturalWidth));
const durations = queryAll("audio").map(x => x.play().then(() => (x.pause(), x.duration)));
return Promise.all([Promise.all(widths), Promise.all(durations)]);
"""


def assert_page_renders(browser, directory, width):
    assert load_page(browser, Path(directory, "report.html"), width) == ([], [])
    assert browser.execute_script(LAYOUT_SCRIPT) == {"width": width, "small": 0, "blank": 0}


def query_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
    return browser.execute_script(script, selector)


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.chromium
def test_browser_renders_every_figure_offline(browser, hyperhot, width):
    assert_page_renders(browser, hyperhot.folder, width)
    assert set(query_texts(browser, "figure h3")) > {
        "hyperhot: wins (%)",
        "Policy rollout",
        "image, generated from sound",
        "sound, generated from image",
        "PCA of the latents",
        "hyperhot: return in training",
        "encoder: loss",
        "sound noisy from frame 0-19: wins (%)",
        "Time per stage",
    }
    assert query_texts(browser, "#recipes pre") == [(hyperhot.folder / "recipe.toml").read_text()]
    image_widths, audio_durations = browser.execute_script(MEDIA_SCRIPT)
    assert (len(image_widths), min(image_widths) >= 80) == (1 + 2 * 6, True)
    media = Media.model_validate_json((hyperhot.folder / "seed-0" / MEDIA_FILE).read_text())
    assert audio_durations == pytest.approx([len(media.samples[1].frames) / 30] * 2, rel=0.05)
    assert browser.get_log("browser") == []


def test_ground_truth_audio_matches_raw_waveform(hyperhot):
    media = Media.model_validate_json((hyperhot.folder / "seed-0" / MEDIA_FILE).read_text())
    with wave.open(io.BytesIO(media.samples[1].true[0].content)) as sound:
        samples = np.frombuffer(sound.readframes(-1), "<i2").reshape(-1, sound.getnchannels())
    policy = mb.Policy.load(hyperhot.folder / "seed-0/policy")
    env = mb.make_env("hyperhot")
    observations, _ = env.reset(seed=mb.evaluation_seeds(0, 1)[0])
    frames = []
    for _ in range(3):
        frames.append(observations["sound"].copy())
        observations, *_ = env.step(policy.act({"sound": observations["sound"]}))
    expected = np.hstack(frames).T
    assert np.corrcoef(samples[: len(expected)].ravel(), expected.ravel())[0, 1] > 0.999
    assert "the sensor's raw waveform" in read_page_text(hyperhot.folder)


def test_evaluate_run_writes_a_report_page(hyperhot):
    overrides = {"protocol.episodes": 1}
    faults = [{"kind": "dead", "sensor": "image"}]
    mb.evaluate_run(hyperhot.folder, faults=faults, overrides=overrides, out="out", report=True)
    assert read_section_ids("out") == {"scores", "faults", "tables", "recipes"}


@pytest.mark.chromium
def test_names_are_escaped_in_browser(browser, hyperhot):
    name = HTML_INJECTION + "x" * 200
    media = Media.model_validate_json((hyperhot.folder / "seed-0" / MEDIA_FILE).read_text())
    media.latents.points = {name: media.latents.points["image"]}
    lines = [MediaFile(kind="text/plain", content=name.encode())]
    media.samples.append(media.samples[0].model_copy(update={"true": lines, "generated": lines}))
    for sample in media.samples:
        sample.target, sample.given = name, [name]
    write_metrics("run/seed-0/metrics.jsonl", [(name, 1, {name: 1}), ("agent", 1, {"return": 1})])
    Path("run/seed-0", MEDIA_FILE).write_text(media.model_dump_json())
    Path("run/recipe.toml").write_text(f"description = '''{name}'''")
    rows = make_rows([1], name, [name], [name], name, protocol=name)
    notes = {"warnings": [WarningRecord(0, name, name)], "environment": {name: name}}
    result = make_result(rows, stage=name, curves=[Curve(0, name, name, [(1, 1)])], **notes)
    for runs in ({name: result}, {name: result, "other": result}):
        mb.write_report(StudyResult(Path("out"), runs, failed={name: {1: name}}))
        assert_page_renders(browser, "out", 360)
        assert query_texts(browser, "script, [onerror]") == []
        for selector in (
            ".headline",
            ".grid th",
            "svg title",
            ".legend li",
            "pre",
            ".data-table td",
        ):
            assert any(name in text for text in query_texts(browser, selector)), selector
        assert name in browser.execute_script("return document.querySelector('audio').ariaLabel")


@pytest.mark.chromium
def test_large_study_page_is_small_and_readable(browser, hyperhot):
    def repeat_for_seeds(records, copy):
        return [copy(record, seed=seed) for seed in range(10) for record in records]

    shutil.copytree(hyperhot.folder, "run", ignore=shutil.ignore_patterns("policy"))
    records = [("agent", step, {"return": step % 7, "loss": 1}) for step in range(1, 101)]
    for seed in range(10):
        write_metrics(f"run/seed-{seed}/metrics.jsonl", records)
    fields = {
        "rows": repeat_for_seeds(hyperhot.rows, dict),
        "stages": repeat_for_seeds(hyperhot.stages, replace),
    }
    result = replace(hyperhot, folder=Path("run"), seeds=list(range(10)), **fields)
    mb.write_report(StudyResult(Path("out"), {f"variation_{n}": result for n in range(20)}))
    assert Path("out/report.html").stat().st_size < 5e6
    assert_page_renders(browser, "out", 360)
    assert len(query_texts(browser, ".scatter")) == 20
    assert "see the run's own report.html" in read_page_text("out")
