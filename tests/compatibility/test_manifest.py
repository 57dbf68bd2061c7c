"""No file in this directory changes without an update of the manifest."""

from .manifest import DIRECTORY, compute_hashes, read_manifest


def test_files_match_the_manifest():
    expected, actual = read_manifest(), compute_hashes(DIRECTORY)
    changed = sorted({name for name, _ in expected.items() ^ actual.items()})
    assert not changed, (
        f"Modified, added or deleted in tests/compatibility: {changed}. These files record "
        "released behaviour: restore them, and fix the library instead. If the change is "
        "deliberate, run `python tests/compatibility/manifest.py` and give the reason in the "
        "commit message."
    )
