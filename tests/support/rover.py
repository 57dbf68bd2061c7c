"""A rover on a plane, with a third-party camera, odometry and a goal that is fixed per episode."""

import numpy as np
from torch import nn

import modalbridge as mb
from modalbridge_agents.ddpg import DDPGConfig
from modalbridge_agents.ddpg.agent import DDPG
from modalbridge_encoders.avae import AVAEConfig
from modalbridge_encoders.avae.encoder import AVAE
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector

GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 8)] * 2), axis=-1)


def observe_rover(position, goal=0.5, light=1.0):
    camera = light * np.exp(-((GRID - position) ** 2).sum(axis=-1) / 0.2)
    values = {"camera": camera, "odometry": position, "goal": [goal]}
    return {name: np.asarray(value, np.float32) for name, value in values.items()}


class RoverConfig(mb.WorldConfig):
    light: float = 1

    def spec(self):
        sensors = {
            "camera": mb.SensorSpec(shape=(8, 8), dtype="float32", low=0, high=1),
            "odometry": mb.SensorSpec(shape=(2,), dtype="float32"),
            "goal": mb.SensorSpec(shape=(1,), dtype="float32"),
        }
        actions = mb.ContinuousActions(low=(-1, -1), high=(1, 1))
        return mb.WorldSpec(sensors=sensors, actions=actions)


class RoverWorld(mb.World):
    def __init__(self, config, count):
        super().__init__(config, count)
        self.states, self.steps = np.zeros((count, 3)), np.zeros(count, int)

    def reset(self, rows, seeds):
        self.states[rows] = [np.random.default_rng(seed).uniform(-0.9, 0.9, 3) for seed in seeds]
        self.steps[rows] = 0

    def step(self, rows, actions):
        self.states[rows, :2] = (self.states[rows, :2] + 0.1 * actions).clip(-1, 1)
        self.steps[rows] += 1
        return mb.Outcome(np.zeros(len(rows)), np.zeros(len(rows), bool), self.steps[rows] >= 30)

    def read(self, sensor, rows):
        states, light = self.states[rows], self.config.light
        return np.stack([observe_rover(x[:2], x[2], light)[sensor] for x in states])


class Camera(mb.Modality):
    """Implements only the interface's required methods, and `check`."""

    def check(self, raw):
        if raw.max() > 1:
            raise mb.InputError("A pixel exceeds 1.")

    def features(self, raw):
        return raw.flatten(1)

    def fit(self, features):
        pass

    def scale(self, frames):
        return 4 * frames

    def trunk(self):
        return self.dense_trunk(64 * self.config.stack)

    def decoder(self, latent_dim):
        return nn.Linear(latent_dim, 64 * self.config.stack)

    def error(self, prediction, frames):
        return (prediction - frames.flatten(1)).square().sum(dim=1)

    def expected(self, prediction):
        return prediction.unflatten(1, (self.config.stack, 64))


def make_rover_policy(pair_count=4000):
    """Return a policy with untrained networks and a fitted health model."""
    world = RoverWorld(RoverConfig(), 8)
    config, sensors = VectorConfig(stack=2, hidden=[8], decoder_hidden=[8]), world.spec.sensors
    modalities = {name: Vector(config, sensors[name]) for name in ("odometry", "goal")}
    modalities["camera"] = Camera(config, sensors["camera"])
    pairs = mb.collect_pairs(world, modalities, mb.DataConfig(pairs=pair_count))
    mb.fit_scaling(modalities, pairs)
    perception = mb.Perception(AVAE(AVAEConfig(latent_dim=3), modalities))
    mb.fit_health_model(perception, pairs)
    agent = DDPG(DDPGConfig(hidden=[8]), perception.inputs, world.spec.actions)
    return mb.Policy(perception, agent, world.spec)


def make_corruptions():
    """Return (sensor, name, statuses, function of the current and the frozen observation)."""
    rng = np.random.default_rng(0)

    def add(sensor, name, statuses, corrupt):
        cases.append((sensor, name, statuses, lambda *x: np.float32(corrupt(*x))))

    cases = []
    add("camera", "black", "blank", lambda x, frozen: 0 * x)
    add("camera", "dark with noise", "blank", lambda x, frozen: 0.02 * rng.random(x.shape))
    add("camera", "other units", "blank", lambda x, frozen: x / 255)
    add("camera", "white", "saturated", lambda x, frozen: 0 * x + 1)
    add("camera", "noise", "noise|out of range", lambda x, frozen: rng.random(x.shape))
    add("camera", "frozen", "stuck", lambda x, frozen: frozen)
    add("odometry", "zero", "blank", lambda x, frozen: 0 * x)
    add("odometry", "millimeters", "out of range", lambda x, frozen: 1000 * x)
    add("odometry", "kilometers", "blank", lambda x, frozen: x / 1000)
    add("odometry", "sentinel", "out of range", lambda x, frozen: 0 * x - 9999)
    add("odometry", "noise", "noise|inconsistent", lambda x, frozen: rng.uniform(-1, 1, 2))
    add("odometry", "frozen", "stuck", lambda x, frozen: frozen)
    return cases
