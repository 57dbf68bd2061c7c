"""Flattening of nested Gymnasium observation spaces into named sensors."""

from typing import Any

from gymnasium import spaces

from ..utils.errors import InputError

Keys = tuple[str | int, ...]


def flatten_space(
    space: spaces.Space[Any], keys: Keys = ()
) -> dict[str, tuple[Keys, spaces.Space[Any]]]:
    """Map the name of each leaf of `space`, such as "arm/angles", to its key path and space.

    `keys` is the key path of `space` itself. A space that is not a Dict or Tuple has the name "".

    Raises:
        InputError: If two leaves have the same name.
    """
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {"/".join(map(str, keys)): (keys, space)}
    parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    leaves: dict[str, tuple[Keys, spaces.Space[Any]]] = {}
    for key, part in parts:
        for name, leaf in flatten_space(part, (*keys, key)).items():
            if name in leaves:
                raise InputError(
                    f"The observation keys {list(leaves[name][0])} and {list(leaf[0])} both "
                    f"flatten to the sensor name {name!r}. Rename one of them."
                )
            leaves[name] = leaf
    return leaves
