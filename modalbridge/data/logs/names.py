"""The names of metadata arrays in NumPy, D4RL, Minari, LeRobot and RLDS logs."""

import re
from collections.abc import Collection, Iterable

TIME, EPISODE, STEP, ACTIONS = "time", "episode", "frame_index", "actions"
STARTS, ENDS = "episode_starts", "done"

# The aliases of each role, in order of priority.
_ALIASES = {
    TIME: ("time", "timestamp", "timestamps"),
    EPISODE: ("episode", "episode_index", "episode_id", "episode_ids", "episode_idx"),
    STEP: ("frame_index", "step_index"),
    ACTIONS: ("actions", "action"),
    STARTS: ("episode_starts", "episode_start", "is_first"),
    ENDS: (
        *("done", "dones", "terminated", "truncated", "terminal", "terminals", "timeout"),
        *("timeouts", "termination", "terminations", "truncation", "truncations", "is_last"),
        *("is_terminal", "next.done", "next.terminated", "next.truncated"),
    ),
}


def _normalize_name(name: str) -> str:
    """Remove letter case, separators and the `steps/` prefix of flattened RLDS data from `name`."""
    return re.sub(r"^steps[./]|[\W_]", "", name.casefold())


def is_episode_marker(name: str) -> bool:
    """Return whether `name` is a standard name of episode IDs, step indices or boundary flags."""
    aliases = (alias for role in (EPISODE, STEP, STARTS, ENDS) for alias in _ALIASES[role])
    return _normalize_name(name) in map(_normalize_name, aliases)


class ArrayNames:
    """Maps logged array names to roles: those above, `SENSOR_time` and `SENSOR_present`.

    Args:
        sensors: The sensors' names, which match exactly and never have a role.
        clock: A further name that may have timestamps.
        actions: Whether actions are read.
    """

    def __init__(self, sensors: Collection[str], clock: str | None, actions: bool) -> None:
        self.sensors, self.clock = sensors, clock
        aliases = {role: x for role, x in _ALIASES.items() if actions or role != ACTIONS}
        timestamped = sorted({*sensors, *filter(None, [clock])})
        stems: dict[str, tuple[str, ...]] = {name: (name,) for name in timestamped}
        stems |= {ACTIONS: _ALIASES[ACTIONS]} if actions else {}
        for stem, names in stems.items():
            aliases[f"{stem}_time"] = tuple(f"{x}_{time}" for time in _ALIASES[TIME] for x in names)
            if stem in sensors or stem == ACTIONS:
                aliases[f"{stem}_present"] = tuple(f"{x}_present" for x in names)
        pairs = [(name, role) for role, names in aliases.items() for name in names]
        self._exact = {name: (role, rank) for rank, (name, role) in enumerate(pairs)}
        self._normalized = {_normalize_name(name): x for name, x in self._exact.items()}

    def _match_name(self, name: str) -> tuple[str, int] | None:
        """Return the role and priority of `name`, or None if it is not metadata."""
        if name in self.sensors:
            return None
        return self._exact.get(name) or self._normalized.get(_normalize_name(name))

    def group_by_role(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return the `names` to read for each role: all flags, and otherwise the first alias."""
        groups: dict[str, list[str]] = {}
        matches = [
            (match, x not in self._exact, x) for x in names if (match := self._match_name(x))
        ]
        for (role, _), _, name in sorted(matches):
            if role in (STARTS, ENDS) or role not in groups:
                groups.setdefault(role, []).append(name)
        return groups

    def select_names(self, names: Collection[str]) -> list[str]:
        """Return the sensors and metadata arrays to read among one recording's `names`, sorted."""
        metadata = [name for group in self.group_by_role(names).values() for name in group]
        return sorted([*metadata, *(name for name in names if name in self.sensors)])
