"""The entry point of the `lerobot` reader, which imports pyarrow only for a data set."""

from collections.abc import Collection

import modalbridge as mb


class LeRobotReader(mb.DatasetReader):
    """Lists one recording per episode, with a stream for each feature and for the `task` text."""

    def list_recordings(self, sensors: Collection[str]) -> list[mb.Recording]:
        """Return the episodes in index order."""
        mb.require_extra("lerobot", "pyarrow", "av")
        from .dataset import Dataset  # noqa: PLC0415 (needs the extra)

        dataset = Dataset(self.path)
        self.skipped = dataset.list_unreferenced_tables()
        return [dataset.open_episode(episode) for episode in dataset.metadata.episodes]
