"""Which readers `data.path` selects, and what a reader's streams can rely on."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities
from modalbridge.testing import check
from tests.plugins.readers.reading import open_logs, read_pairs
from tests.support.recordings import STATE, write_lerobot
from tests.support.toys import run_python

PRETRAIN = {
    "modalities": {"slow": {"type": "vector"}, "fast": {"type": "vector"}},
    "encoder": {"type": "avae", "steps": 1, "batch_size": 4, "latent_dim": 2},
    "protocol": {"type": "pretrain"},
}


class CounterConfig(mb.ReaderConfig):
    offset: int = 0

    def detect_format(self, path):
        return path.suffix == ".counter"


class CounterReader(mb.DatasetReader):
    """`slow` counts at 10 Hz and `fast` at 20 Hz. Reading a row twice, or a masked one, fails."""

    def list_recordings(self, sensors):
        def open_reader(_):
            unread = list(range(80))

            def read_rows(rows):
                assert set(rows) <= set(unread) - {6}
                unread[:] = range(rows[-1] + 1, 80)
                return rows[:, None] + float(self.config.offset)

            return read_rows

        rows = np.arange(80)
        streams = {
            "slow": mb.Stream.from_array(rows[:40, None] / 1, timestamps=rows[:40] / 10),
            "fast": mb.Stream((80, 1), np.dtype(float), open_reader, (), rows / 20, rows != 6),
        }
        return [mb.Recording(str(self.path), streams, [self.path])]


def make_recipe(*names, **tables):
    Path("log.counter").write_text("1")
    registry = mb.Registry.installed()
    for name in names:
        registry.add("reader", name, CounterConfig, CounterReader)
    return mb.Recipe.from_dict(PRETRAIN | {"data": {"path": "."}} | tables, registry=registry)


def test_plugin_streams_are_aligned_by_their_own_timestamps_and_masks(monkeypatch):
    monkeypatch.setattr("modalbridge.training.log_reading.CHUNK_ELEMENTS", 7)
    recipe = make_recipe("counter")
    modalities = build_modalities(recipe, recipe.modalities)
    pairs, summary = mb.read_logs(modalities, recipe.data, readers=recipe.readers)
    assert (summary.clock, summary.masked) == ("slow", {"fast": 1, "slow": 0})
    assert pairs.features["fast"].ravel().tolist() == [0, 2, 4, 0, *range(8, 80, 2)]


def test_ambiguous_format_needs_a_type_and_reader_keys_invalidate_the_cache():
    with pytest.raises(mb.RecipeError, match=r"'one' and 'two'\. Set reader\.type"):
        make_recipe("one", "two")
    cached = []
    for index, offset in enumerate([0, 5, 5]):
        recipe = make_recipe("one", "two", reader={"type": "two", "offset": offset})
        cached.append(mb.run(recipe, f".run{index}", progress=False).stages[0].cached)
    assert cached == [False, False, True]
    assert recipe.to_dict()["reader"] == {"type": "two", "offset": 5}


def test_formats_of_equal_priority_are_combined_and_others_are_listed():
    write_lerobot("logs/robot", lengths=[3])
    np.savez("logs/a.npz", **{STATE: np.zeros((4, 2), np.float32)})
    Path("logs/source.hdf5").write_text("never opened")
    Path("logs/latest").symlink_to("robot")
    _, summary = read_pairs("logs", STATE)
    assert (summary.episodes, summary.frames) == (2, 7)
    assert "source.hdf5" in open_logs("logs", [STATE]).unused
    assert len(open_logs("logs", [STATE], {"type": "lerobot"}).recordings) == 1


def test_stray_file_of_a_higher_priority_does_not_hide_the_data_set():
    np.savez("calibration", matrix=np.eye(3))
    with h5py.File("demos.hdf5", "w") as file:
        file["data/demo_0/obs/joints"] = np.zeros((4, 2))
    assert read_pairs(".", "joints")[1].frames == 4


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_reader_passes_every_rule_on_a_data_set(version):
    report = check("lerobot", data=write_lerobot("set", version))
    assert {verdict.status for verdict in report.verdicts} == {"ok"}


def test_validating_numpy_logs_imports_no_heavy_library():
    np.savez("log", slow=np.zeros((9, 1)), fast=np.zeros((9, 1)))
    code = f"""
import sys, modalbridge as mb
mb.Recipe.from_dict({PRETRAIN | {"data": {"path": "log.npz"}}})
print(sorted({{"torch", "av", "pyarrow", "h5py"}} & set(sys.modules)))
"""
    assert run_python(code) == "[]"
