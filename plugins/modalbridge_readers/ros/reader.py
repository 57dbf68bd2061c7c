"""The reader class, which imports `rosbags` only when it lists recordings."""

from collections.abc import Collection

import modalbridge as mb

from . import RosConfig


class RosReader(mb.DatasetReader):
    """Lists one recording per bag."""

    config: RosConfig

    def list_recordings(self, sensors: Collection[str]) -> list[mb.Recording]:
        """Return the bags in natural order of their paths, after checking their message counts."""
        mb.require_extra("ros", "rosbags")
        from .bags import find_bags  # noqa: PLC0415 (needs the extra)
        from .streams import StreamFactory  # noqa: PLC0415

        factory = StreamFactory(self.config, sensors)
        recordings = [factory.create_recording(bag) for bag in find_bags(self.path)]
        self.skipped = sorted(factory.skipped)
        return recordings
