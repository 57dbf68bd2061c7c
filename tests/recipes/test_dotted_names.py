"""Sensor and modality names with dots, as in LeRobot."""

import pytest

from modalbridge.recipes.files import split_key


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("agent.steps", ["agent", "steps"]),
        ("modalities.observation.state.stack", ["modalities", "observation.state", "stack"]),
        ('modalities."a.b".stack', ["modalities", "a.b", "stack"]),
        ("data.tolerance_of.'a.b'", ["data", "tolerance_of", "a.b"]),
        ("modalities.observation.stack", ["modalities", "observation", "stack"]),
        ('a.."b', ["a", "", '"b']),
    ],
)
def test_override_key_keeps_quoted_and_existing_names_whole(key, expected):
    assert split_key(key, {"modalities": {"observation.state": {}, "observation": {}}}) == expected
