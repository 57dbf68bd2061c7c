from pathlib import Path

import numpy as np

import modalbridge as mb

env = mb.make_env("pendulum")
Path("logs").mkdir(exist_ok=True)
for episode in range(3):
    frames = [env.reset(seed=episode)[0]]
    frames += [env.step(env.action_space.sample())[0] for _ in range(299)]
    arrays = {name: np.stack([each[name] for each in frames]) for name in ("image", "state")}
    np.savez(f"logs/episode-{episode}.npz", **arrays)

tables = {
    "data": {"path": "logs"},
    "modalities": {"image": {"type": "image"}, "state": {"type": "vector"}},
    "encoder": {"type": "avae", "steps": 20},
    "protocol": {"type": "pretrain"},
}
mb.run(mb.Recipe.from_dict(tables), out="runs/encoder")
perception = mb.load_encoder("runs/encoder")
print(perception.sensor_specs)
