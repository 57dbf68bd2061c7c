"""Reads Minari's files directly.

Minari's own loader reads rewards, loads entire episodes in memory, and may build the env that
the metadata names.
"""

import json
from collections.abc import Collection

import modalbridge as mb


class MinariReader(mb.DatasetReader):
    """Lists one recording per episode."""

    def list_recordings(self, sensors: Collection[str]) -> list[mb.Recording]:
        """Return the episodes in index order."""
        metadata = self.path / "metadata.json"
        with mb.wrap_read_errors(metadata):
            fields = json.loads(metadata.read_bytes())
            kind, episodes = fields["data_format"], range(fields["total_episodes"])
            space = json.loads(fields.get("observation_space") or "{}")
        if kind == "hdf5":
            mb.require_extra("minari", "h5py")
            from . import hdf5  # noqa: PLC0415 (needs the extra)

            return hdf5.list_episodes(metadata, episodes, sensors)
        if kind in ("arrow", "parquet"):
            mb.require_extra("minari", "pyarrow")
            from . import arrow  # noqa: PLC0415 (needs the extra)

            return [arrow.open_episode(metadata, x, kind, space, sensors) for x in episodes]
        raise mb.InputError(
            f'{metadata} has data_format={kind!r}. Save it as "hdf5", "arrow" or "parquet".'
        )
