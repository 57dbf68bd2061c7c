"""A Python callable as a teacher."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from torch import Tensor

from ..config.specs import WorldSpec
from ..config.teacher import TeacherConfig
from ..interfaces.world import Rows
from ..utils.errors import InputError
from .base import Labels, LazyActor, Teacher, TeacherActor
from .outputs import OutputConverter


class FunctionTeacher(Teacher):
    """Calls `function` once per agent step.

    If it is a class or has a `reset` method, each env gets its own instance, which is reset or
    else replaced at the start of an episode.
    """

    def __init__(
        self, function: Callable[..., Any], config: TeacherConfig, spec: WorldSpec
    ) -> None:
        names = config.sensors or list(spec.sensors)
        self.inputs = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        super().__init__(spec, self.inputs.values())
        self.function, self.is_batched = function, config.batched
        self.converter = OutputConverter(spec, config.normalized, config.clip)
        self.has_state = inspect.isclass(function) or hasattr(function, "reset")
        if config.batched and self.has_state:
            raise InputError("A stateful teacher has one instance per env. Remove `batched`.")

    def create_actor(self, env_count: int) -> TeacherActor:
        """Return an actor for `env_count` envs."""
        return _FunctionActor(self, env_count)


class _FunctionActor(LazyActor):
    state_attributes = (*LazyActor.state_attributes, "_instances")

    def __init__(self, teacher: FunctionTeacher, env_count: int) -> None:
        super().__init__(teacher, env_count)
        self._teacher = teacher
        self._instances = [self._create_instance() for _ in range(env_count * teacher.has_state)]

    def _create_instance(self) -> Any:
        function = self._teacher.function
        if inspect.isclass(function):
            return self._call_teacher(function)
        return self._call_teacher(deepcopy, function)

    def _reset_instance(self, env_index: int) -> None:
        if hasattr(instance := self._instances[env_index], "reset"):
            self._call_teacher(instance.reset)
        else:
            self._instances[env_index] = self._create_instance()

    def compute_labels(
        self, env_indices: Rows, observations: dict[str, np.ndarray], is_first: np.ndarray
    ) -> Labels:
        teacher = self._teacher
        inputs = {key: self._decode_text(x, observations[x]) for key, x in teacher.inputs.items()}
        if teacher.is_batched:
            actions = self._call_teacher(teacher.function, inputs)
            if not isinstance(actions, list | tuple | np.ndarray) or (
                getattr(actions, "ndim", 1) == 0 or len(actions) != len(env_indices)
            ):
                raise InputError(
                    f"The batched teacher must return {len(env_indices)} actions, one per env, "
                    f"got {actions!r:.80}."
                )
            return Labels(teacher.converter.convert_actions(actions))
        actions = []
        for position, env_index in enumerate(env_indices):
            if self._instances and is_first[position]:
                self._reset_instance(env_index)
            function = self._instances[env_index] if self._instances else teacher.function
            actions.append(
                self._call_teacher(function, {k: x[position] for k, x in inputs.items()})
            )
        return Labels(teacher.converter.convert_actions(actions))

    def _decode_text(self, sensor: str, batch: np.ndarray) -> Any:
        if not self._spec.sensors[sensor].text:
            return batch
        return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in batch]

    def _call_teacher(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = function(*arguments)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"The teacher raised {type(error).__name__}: {error} ({last.filename}, line "
                f"{last.lineno}). It receives a dict with the keys {list(self._teacher.inputs)}."
            ) from error
        # A copy, because the function may reuse one array for every env.
        result = result.numpy(force=True) if isinstance(result, Tensor) else result
        return result.copy() if isinstance(result, np.ndarray) else result
