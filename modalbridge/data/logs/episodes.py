"""Episode boundaries of one recording, from its IDs, step indices, and start and end flags."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .arrays import Index, LoggedArray, LoggedRecording
from .dataset import LogDataset
from .names import ENDS, EPISODE, STARTS, STEP

type Mask = NDArray[np.bool_]


def read_flags(array: LoggedArray, scratch_dir: Path | None) -> Mask:
    """Read `array` as one boolean per row."""
    values = array.read_all(scratch_dir).ravel()
    if not np.isin(values, (0, 1)).all():
        raise array.make_error("has values other than 0 and 1. Save one boolean per row.")
    return values.astype(bool)


class EpisodeMarkers:
    """The boundary arrays of `recording`.

    Attributes:
        has_ids: Whether the recording has episode IDs.
        steps: Each row's logged step index, or None.
        episodes: Each row's episode index, from the IDs or else from every marked boundary.
    """

    def __init__(
        self, logs: LogDataset, recording: LoggedRecording, scratch_dir: Path | None
    ) -> None:
        self._scratch_dir, self._count = scratch_dir, len(logs.get_frame_array(recording))
        self._starts = {x.name: self._read_flags(x) for x in logs.list_metadata(recording, STARTS)}
        self._ends = {x.name: self._read_flags(x) for x in logs.list_metadata(recording, ENDS)}
        self.steps: Index | None = None
        if (steps := logs.get_metadata(recording, STEP)) is not None:
            values = steps.read_all(scratch_dir).ravel()
            if not (np.isfinite(values).all() and (values % 1 == 0).all()):
                raise steps.make_error("has non-integer values. Save one step index per row.")
            self._step_name, self.steps = steps.name, values.astype(np.int64)
        ids = logs.get_metadata(recording, EPISODE)
        self.has_ids = ids is not None
        if ids is None:
            starts = self._find_boundaries(np.arange(self._count)).values()
            self.episodes = np.cumsum(np.any([np.zeros(self._count, bool), *starts], axis=0))
        else:
            self.episodes = np.unique(ids.read_all(scratch_dir).ravel(), return_inverse=True)[1]

    def find_conflicts(self, order: Index) -> dict[str, Mask]:
        """Return the boundaries in the sorted rows `order` that another array denies, by array.

        IDs, or else start flags and step indices, mark every boundary. End flags may omit some.
        """
        boundaries = self._find_boundaries(order)
        complete = [x for name, x in boundaries.items() if name not in self._ends and x.any()]
        if self.has_ids:
            complete = [np.diff(self.episodes[order], prepend=-1) != 0]
        if not complete:
            return {}
        agreed = np.all(complete, axis=0)
        return {name: mask & ~agreed for name, mask in boundaries.items() if (mask > agreed).any()}

    def _find_boundaries(self, order: Index) -> dict[str, Mask]:
        """Return the episode starts that each array marks in the rows `order`, but the first."""
        boundaries = {name: flags[order] for name, flags in self._starts.items()}
        if self.steps is not None:
            steps = self.steps[order]
            boundaries[self._step_name] = (steps == 0) | (steps < np.roll(steps, 1))
        # LeRobot and robomimic flag several final rows. Only another array can tell those from
        # one-step episodes.
        merges_ends = self.has_ids or bool(boundaries)
        ended = np.any([np.zeros(self._count, bool), *self._ends.values()], axis=0)[order]
        for name, flags in self._ends.items():
            boundaries[name] = np.roll(flags[order], 1) & ~(ended & merges_ends)
        for mask in boundaries.values():
            mask[:1] = False
        return boundaries

    def _read_flags(self, array: LoggedArray) -> Mask:
        flags = read_flags(array, self._scratch_dir)
        if len(flags) == self._count:
            return flags
        # As in Minari: one flag per transition, and a further row for the final observation.
        if flags[:-1].any():
            raise array.make_error(
                f"has {len(flags):,} rows for {self._count:,} frames, and ends an episode before "
                "its last row. Save one boolean per frame, or one file per episode."
            )
        return np.append(False, flags)
