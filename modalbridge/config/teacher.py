"""The config of a teacher: an existing policy that labels observations with its actions."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from ..utils.errors import SettingError
from .file_plugins import split_file_type
from .models import Config, Subset
from .object_references import PREFIX, ObjectReference, find_object, register_object
from .references import ConfigSource, RecipePath, StoredCodeName, resolve_code_name, resolve_path
from .tables import parse_table

type TeacherKind = Literal["policy", "function", "sb3", "onnx"]

_CODE_NAME = re.compile(r"(.+\.py|[\w.]{2,}):[\w.]+", re.IGNORECASE)
_KIND_BY_SUFFIX: dict[str, TeacherKind] = {".zip": "sb3", ".onnx": "onnx"}
_KEYS_BY_KIND: dict[TeacherKind, set[str]] = {
    "policy": {"modalities"},
    "function": {"sensors", "batched", "normalized", "clip"},
    "sb3": {"sensors", "normalized", "vec_normalize"},
    "onnx": {"sensors", "normalized", "clip", "output"},
}


class TeacherConfig(Config):
    """A teacher's source and conventions. A string is short for its `path` or `function`."""

    path: RecipePath | None = Field(
        default=None,
        description="A run, seed or policy directory, a Stable-Baselines3 .zip, or a .onnx file.",
    )
    function: StoredCodeName | None = Field(
        default=None,
        description='"file.py:name" or "module:name" of a function from a dict of observations to '
        "an env action, or of a class with one such callable instance per env.",
    )
    modalities: Subset | None = Field(
        default=None,
        description="Modalities that a saved policy acts on. Default: its run's `protocol.train`.",
    )
    sensors: Subset | Annotated[dict[str, str], Field(min_length=1)] | None = Field(
        default=None,
        description="Sensors to pass, or a table from the teacher's input names to sensors. "
        "Default: all for a function; matched by name or shape for a model.",
    )
    batched: bool = Field(
        default=False, description="Pass `function` arrays [batch, ...], for a batch of actions."
    )
    normalized: bool = Field(
        default=False,
        description="The teacher returns indices from 0, or vectors in [-1, 1], not env actions.",
    )
    clip: bool = Field(
        default=False, description="Clip continuous actions to their bounds instead of raising."
    )
    output: str | None = Field(
        default=None, description="ONNX output with the actions or logits. Default: the first."
    )
    vec_normalize: RecipePath | Literal[False] | None = Field(
        default=None, description="File of `VecNormalize.save`, or false to ignore the statistics."
    )

    _reference: ObjectReference | None = PrivateAttr(default=None)

    @model_validator(mode="wrap")
    @classmethod
    def _resolve_source(
        cls, values: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        if isinstance(values, str):
            values = expand_shorthand(values)
        if isinstance(values, dict):
            values = _resolve_references(values, info.context or ConfigSource(), info.field_name)
        config = handler(values)
        if (config.path is None) == (config.function is None):
            raise SettingError("", "set either `path` or `function`.")
        config._reference = config._reference or find_object(config.function or "")
        if config.function is None or config._reference or not config.is_in_memory:
            config._check_keys()
        return config

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Validate `value`, which is anything that `protocol.teacher` accepts."""
        value = to_teacher_value(value)
        return parse_table(cls, value if isinstance(value, Mapping) else expand_shorthand(value))

    def _check_keys(self) -> None:
        valid_keys = _KEYS_BY_KIND[self.kind]
        for key in self.model_dump(exclude_defaults=True, exclude={"path", "function"}):
            if key not in valid_keys:
                hint = f"Remove it. This teacher's keys are {sorted(valid_keys)}."
                raise SettingError(key, f"it does not apply to a {self.kind} teacher. {hint}")

    @property
    def is_in_memory(self) -> bool:
        """Whether the teacher was passed as a Python object."""
        return (self.function or "").startswith(PREFIX)

    @property
    def instance(self) -> Any:
        """The Python object that was passed as the teacher, or None."""
        return self._reference and self._reference.value

    @property
    def kind(self) -> TeacherKind:
        """How the teacher is loaded and called."""
        if self.path:
            return _KIND_BY_SUFFIX.get(Path(self.path).suffix.casefold(), "policy")
        if hasattr(self.instance, "controller"):
            return "policy"
        return "sb3" if hasattr(self.instance, "get_vec_normalize_env") else "function"

    def modules(self) -> Collection[str]:
        """Return the name of the module that defines `function`."""
        if self.function is None or self.kind != "function":
            return []
        if self.is_in_memory:  # The name's hash covers code that is pickled by value.
            module = getattr(self.instance, "__module__", None)
            return [module] if module and module != "__main__" else []
        file = split_file_type(self.function)
        return [file[0].stem if file else self.function.rpartition(":")[0]]


def expand_shorthand(value: Any) -> dict[str, Any]:
    """Return the table that `value`, a path or the name of a function, is short for."""
    is_code = isinstance(value, str) and (value.startswith(PREFIX) or _CODE_NAME.fullmatch(value))
    return {"function" if is_code else "path": value}


def _resolve_references(
    values: dict[str, Any], source: ConfigSource, table: str | None
) -> dict[str, Any]:
    """Make the paths in `values` absolute: field validators do not know their parent `table`."""
    resolved = dict(values)
    for key in ("path", "vec_normalize", "function"):
        if not (isinstance(text := values.get(key), str) and text) or text.startswith(PREFIX):
            continue
        directory = source.get_directory(f"{table}.{key}")
        if key != "function":
            resolved[key] = resolve_path(text, directory)
        elif not _CODE_NAME.fullmatch(text):
            raise SettingError(key, f'{text!r} is invalid. Write "file.py:name" or "module:name".')
        else:
            resolved[key] = resolve_code_name(text, directory)
    return resolved


def to_teacher_value(teacher: Any) -> Any:
    """Return the recipe value for `teacher`, with a name in place of any Python object."""
    if isinstance(teacher, TeacherConfig):
        return teacher.model_dump(exclude_defaults=True)
    if isinstance(teacher, Mapping):
        return {key: to_teacher_value(value) for key, value in teacher.items()}
    if isinstance(teacher, Path):
        return str(teacher)
    is_model = hasattr(teacher, "controller") or hasattr(teacher, "get_vec_normalize_env")
    return register_object(teacher) if is_model or callable(teacher) else teacher


def find_teacher_config(protocol: Config) -> TeacherConfig | None:
    """Return `protocol.teacher`, or None if the protocol has none."""
    teacher = getattr(protocol, "teacher", None)
    return teacher if isinstance(teacher, TeacherConfig) else None
