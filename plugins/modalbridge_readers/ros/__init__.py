"""The `ros` reader."""

from pathlib import Path

from pydantic import Field

import modalbridge as mb

BAG_SUFFIXES = (".bag", ".db3", ".mcap")
METADATA_FILE = "metadata.yaml"


class RosConfig(mb.ReaderConfig):
    """ROS 1 bags, ROS 2 bags and MCAP files, one per episode. A sensor is `TOPIC[.FIELD]`."""

    # A bag next to NumPy files is more likely their source than a further episode.
    priority = -1
    groups_files = True

    actions: str | list[str] | None = Field(
        default=None,
        description="The topic or field that holds the actions, or several fields of one topic. "
        "Default: the topic that ends in /cmd_vel, if there is exactly one.",
    )
    header_stamps: bool = Field(
        default=True,
        description="Take times from each valid `header.stamp`. If false, use the recording times.",
    )

    def detect_format(self, path: Path) -> bool:
        """Return whether `path` is a bag file or a ROS 2 bag directory."""
        return is_bag_directory(path) or (path.suffix in BAG_SUFFIXES and not path.is_dir())


def is_bag_directory(path: Path) -> bool:
    """Return whether `path` contains the metadata file of a ROS 2 bag."""
    metadata = path / METADATA_FILE
    return metadata.is_file() and b"rosbag2_bagfile_information" in metadata.read_bytes()


@mb.hookimpl
def register_readers(register: mb.Register) -> None:
    """Register the `ros` reader."""
    register("ros", RosConfig, "modalbridge_readers.ros.reader:RosReader")
