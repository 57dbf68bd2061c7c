"""Loads a teacher from any source, and checks it in a world."""

import os
from contextlib import closing
from itertools import islice
from typing import Any

from ..config.models import WorldConfig
from ..config.registry import ConfiguredPlugin, Registry
from ..config.specs import WorldSpec
from ..config.teacher import TeacherConfig
from ..inference.policy import Policy
from ..recipes.teacher_checks import (
    check_teacher,
    import_teacher_function,
    list_teacher_files,
    read_training_modalities,
)
from ..rollout.loop import Rollout
from .base import Teacher
from .function import FunctionTeacher
from .policy import PolicyTeacher

CHECK_STEP_COUNT = 16


def load_teacher(
    source: Any,
    spec: WorldSpec,
    *,
    action_repeat: int = 1,
    seed: int = 0,
    registry: Registry | None = None,
) -> Teacher:
    """Return a teacher for a world with `spec` and `action_repeat`.

    Args:
        source: A `TeacherConfig`, or any value of `protocol.teacher`: a path, "file.py:name", a
            `Policy`, a callable, a Stable-Baselines3 model, or a dict of the config's keys.
        seed: Selects the policy in a run with several seeds.
        registry: The plugins of a saved policy. Default: those installed.

    Raises:
        InputError: If it cannot be loaded, or its inputs or actions do not match `spec`.
    """
    config = source if isinstance(source, TeacherConfig) else TeacherConfig.from_value(source)
    check_teacher(config, spec, [seed])
    if config.kind == "function":
        return FunctionTeacher(import_teacher_function(config), config, spec)
    if config.kind == "sb3":
        from .sb3 import Sb3Teacher  # noqa: PLC0415

        return Sb3Teacher(config, spec)
    if config.kind == "onnx":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this at import time.
        from .onnx import load_onnx_teacher  # noqa: PLC0415

        return load_onnx_teacher(config, spec, action_repeat)
    policy, modalities = config.instance, config.modalities
    if config.path:
        [file] = list_teacher_files(config, [seed])
        policy = Policy.load(file.parent, registry=registry)
        train = read_training_modalities(file) or []
        # In a distilled run, `protocol.train` is the teacher's, and the student may not read it.
        modalities = modalities or (train if set(train) <= set(policy.modalities) else None)
    return PolicyTeacher(policy, modalities or policy.modalities.names, spec, action_repeat)


def check_teacher_rollout(
    teacher: Teacher, world: ConfiguredPlugin[WorldConfig], seeds: range
) -> None:
    """Let `teacher` play a few steps in `world`, so that an invalid one fails before training."""
    with closing(world.build(2)) as envs:
        actor, repeat = teacher.create_actor(envs.count), world.config.action_repeat
        rollout = Rollout(envs, actor, teacher.sensors, seeds, action_repeat=repeat)
        for _ in islice(rollout, CHECK_STEP_COUNT):
            pass
