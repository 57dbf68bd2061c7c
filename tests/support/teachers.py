"""Specs and a driver for the tests of teachers."""

import numpy as np
import torch

import modalbridge as mb

OFFSET = mb.ArraySpace(kind="discrete", shape=(), dtype="int64", low=(-1,), high=(1,))
MULTI_DISCRETE = mb.ArraySpace(
    kind="multi_discrete", shape=(2,), dtype="int64", low=(5, 0), high=(7, 3)
)
BOX = mb.ArraySpace(kind="box", shape=(2,), dtype="float32", low=(0, -1), high=(4, 3))


def make_spec(space, **sensors):
    sensors = sensors or {"state": mb.SensorSpec(shape=(2,), dtype="float32")}
    return mb.WorldSpec(sensors=sensors, actions=mb.flatten_action_space(space), env_actions=space)


def label_steps(teacher, *steps):
    """Return the labels of one episode per env. Each of `steps` has batches by sensor."""
    indices = np.arange(len(next(iter(steps[0].values()))))
    actor, labels = teacher.create_actor(len(indices)), []
    for index, step in enumerate(steps):
        actor.observe(indices, {k: torch.from_numpy(x) for k, x in step.items()}, index == 0)
        labels.append(actor.label(indices))
    return labels
