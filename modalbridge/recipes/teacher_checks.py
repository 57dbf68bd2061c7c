"""The checks of a teacher's config that need neither torch nor the teacher's code to run."""

import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ..artifacts.weight_headers import find_policy_files_by_seed
from ..config.references import import_code
from ..config.specs import WorldSpec
from ..config.teacher import TeacherConfig
from ..utils.errors import InputError, SettingError, suggest_name
from ..utils.extras import require_extra


def check_teacher(config: TeacherConfig, spec: WorldSpec, seeds: Collection[int]) -> None:
    """Raise `InputError` if a file, function or sensor that `config` names does not exist."""
    list_teacher_files(config, seeds)
    names = config.sensors or []
    for sensor in names.values() if isinstance(names, Mapping) else names:
        if sensor not in spec.sensors:
            hint = suggest_name(sensor, spec.sensors)
            raise SettingError("sensors", f"the world has no sensor {sensor!r}. {hint}")
    if config.kind == "function":
        import_teacher_function(config)
    elif config.kind == "sb3":
        require_extra("sb3", "stable_baselines3")
    elif config.kind == "onnx":
        require_extra("onnx", "onnxruntime")


def list_teacher_files(config: TeacherConfig, seeds: Collection[int]) -> list[Path]:
    """Return the files that `config` loads for `seeds`, or raise `InputError` if one is missing."""
    files = [Path(config.vec_normalize)] if config.vec_normalize else []
    if config.path and config.kind != "policy":
        files.insert(0, Path(config.path))
    elif config.path and Path(config.path).is_file():
        raise InputError(
            f"{config.path} is not a teacher. Pass a run, seed or policy directory, a "
            'Stable-Baselines3 .zip, a .onnx file, or a function as "file.py:name".'
        )
    elif config.path:
        files += dict.fromkeys(find_policy_files_by_seed(Path(config.path), seeds).values())
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is not a file. Correct the path.")
    return files


def read_training_modalities(policy_file: Path) -> list[str] | None:
    """Return `protocol.train` of the run that contains `policy_file`, or None outside a run."""
    seed_directory = policy_file.parent.parent
    recipe_file = seed_directory.parent / "recipe.toml"
    if not (seed_directory.name.startswith("seed-") and recipe_file.is_file()):
        return None
    try:
        return list(tomllib.loads(recipe_file.read_text("utf-8-sig"))["protocol"]["train"])
    except ValueError, KeyError, TypeError:
        problem = f"{recipe_file} has no valid protocol.train"
        raise InputError(f"{problem}. Restore it, or set the teacher's `modalities`.") from None


def import_teacher_function(config: TeacherConfig) -> Callable[..., Any]:
    """Return the callable that `config.function` names, or raise `InputError`."""
    module, _, name = (config.function or "").rpartition(":")
    function = config.instance
    if config.is_in_memory and function is None:
        raise InputError(f"{name} was a Python object in another process. Pass the object again.")
    if not config.is_in_memory:
        try:
            function = import_code(module)
        except ImportError as error:
            raise InputError(f"Cannot import {module}: {error}. Correct the name.") from error
        for part in name.split("."):
            if not hasattr(function, part):
                hint = suggest_name(part, (x for x in dir(function) if not x.startswith("_")))
                raise InputError(f"{module} has no {name!r}. {hint}")
            function = getattr(function, part)
    if not callable(function):
        raise InputError(f"{name} is a {type(function).__name__}. Name a function or a class.")
    return function  # type: ignore[no-any-return]
