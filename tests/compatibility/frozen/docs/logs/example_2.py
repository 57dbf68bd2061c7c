tables = {
    "world": {"type": "pendulum"},
    "encoder": {"from": "runs/encoder"},
    "agent": {"type": "ddpg"},
    "protocol": {"type": "zero_shot", "train": ["state"], "test": [["image"]]},
}
recipe = mb.Recipe.from_dict(tables)
