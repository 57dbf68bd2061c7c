"""The value of `fallback.safe_action`: its parsing, and its conversion to a world action."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from ..utils.errors import InputError, SettingError
from .action_spaces import ActionSpace
from .specs import DiscreteActions, WorldSpec, to_action_space


def _to_builtin_types(value: Any) -> Any:
    """Convert the arrays and tuples in `value` to lists, and reject anything but finite numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin_types(item) for item in value]
    if isinstance(value, int | float) and abs(value) < 2**128:
        return value
    raise ValueError(f"expected finite numbers in lists or tables, got {value!r}")


def _parse_action(value: Any) -> Any:
    value = _to_builtin_types(value)
    return value if isinstance(value, list | dict) else [float(value)]


SafeAction = Annotated[
    Any, BeforeValidator(_parse_action, json_schema_input_type=float | list[Any] | dict[str, Any])
]
"""An env action or a world action. A number is stored as a list of one float."""


def resolve_safe_action(action: Any, world: WorldSpec) -> list[float] | None:
    """Return the `SafeAction` `action` as a flat world action, or None if it is None.

    Raises:
        SettingError: If `action` is neither an env action nor a world action of `world`.
    """
    if action is None:
        return None
    from .action_converter import ActionConverter  # noqa: PLC0415 (it imports NumPy)

    is_index = isinstance(world.actions, DiscreteActions) and isinstance(action, list)
    is_index = is_index and len(action) == 1
    world_action = action[0] if is_index else action
    candidates: list[tuple[ActionSpace, Any]] = [(to_action_space(world.actions), world_action)]
    # For a MultiDiscrete of one element, the number 2 is an index, and [2] is an env action.
    if world.env_actions and not (is_index and isinstance(action[0], float)):
        candidates.insert(0, (world.env_actions, action))
    errors = []
    for space, value in candidates:
        try:
            return list(ActionConverter(space).to_world_actions([value]).ravel().tolist())
        except InputError as error:
            errors.append(error)
    raise SettingError("safe_action", f"the world has no such action: {errors[0]}.")
