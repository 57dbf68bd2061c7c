"""Paths and settings that the compatibility tests share."""

import json
from pathlib import Path

FROZEN = Path(__file__).resolve().parent / "frozen"
STORED = FROZEN.with_name("stored")
TOY_SETTINGS = json.loads((FROZEN / "toy_settings.json").read_text())
# Valid for any recipe that has an encoder and an off-policy agent.
TOY_OVERRIDES = {
    "data.pairs": 300,
    "encoder.steps": 2,
    "encoder.batch_size": 16,
    "agent.steps": 192,
    "agent.worlds": 6,
    "agent.warm_up": 60,
    "agent.batch_size": 32,
    "agent.update_every": 60,
    "protocol.episodes": 1,
    "seeds": [0],
}
