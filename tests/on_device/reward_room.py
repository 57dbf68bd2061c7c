"""A world in its own file, because each stage rechecks every file that a plugin's module read."""

import numpy as np

import modalbridge as mb
from modalbridge_worlds.room import RoomConfig
from modalbridge_worlds.room.world import Room


class RewardRoomConfig(RoomConfig):
    continuous: bool = False

    def spec(self):
        spec, box = super().spec(), mb.ContinuousActions(low=(0,), high=(3,))
        return spec.model_copy(update={"actions": box}) if self.continuous else spec


class RewardRoom(Room):
    """Short episodes with images, discrete or continuous actions, and a dense reward."""

    def step(self, rows, actions):
        outcome = super().step(rows, actions.ravel().astype(np.int64))
        return mb.Outcome(actions.ravel() - 1.0, outcome.terminated, outcome.truncated)
