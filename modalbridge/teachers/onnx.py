"""An ONNX model as a teacher. Only `load_teacher` imports this module."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime
import torch
from pydantic import TypeAdapter
from torch import Tensor

from ..config.action_spaces import ActionSpace, ArraySpace
from ..config.specs import ActionSpec, SensorSpec, WorldSpec
from ..config.teacher import TeacherConfig
from ..data.actions import create_zero_actions
from ..inference.env_states import EnvStates
from ..interfaces.world import Rows
from ..rollout.loop import Observations
from ..utils.errors import InputError, suggest_name
from .base import Labels, LazyActor, Teacher, TeacherActor
from .inputs import build_input, check_input_dtype, match_inputs
from .outputs import OutputConverter
from .policy import check_action_repeat, check_trained_specs


def load_onnx_teacher(config: TeacherConfig, spec: WorldSpec, action_repeat: int) -> Teacher:
    """Load `config.path`: a model of `export_onnx`, or a graph from observations to actions."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(config.path, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions have no narrower base class.
        raise InputError(f"Cannot load {config.path} as an ONNX model: {error}") from error
    if metadata := session.get_modelmeta().custom_metadata_map.get("modalbridge"):
        return ExportedTeacher(session, json.loads(metadata), config, spec, action_repeat)
    return GraphTeacher(session, config, spec)


def _get_dtype(node: Any) -> str:
    name = node.type.removeprefix("tensor(").removesuffix(")")
    return str({"float": "float32", "double": "float64"}.get(name, name))


def _run_session(session: Any, outputs: list[str], inputs: Mapping[str, np.ndarray]) -> Any:
    try:
        return session.run(outputs, inputs)
    except Exception as error:
        raise InputError(f"The ONNX teacher failed: {error}") from error


class GraphTeacher(Teacher):
    """A stateless graph whose inputs are batches of observations."""

    def __init__(self, session: Any, config: TeacherConfig, spec: WorldSpec) -> None:
        self._session, nodes = session, session.get_inputs()
        self._shapes = {node.name: tuple(node.shape[1:]) for node in nodes}
        self._dtypes = {node.name: _get_dtype(node) for node in nodes}
        for node in nodes:
            has_batch = node.shape and (node.shape[0] == 1 or not isinstance(node.shape[0], int))
            if not (has_batch and all(isinstance(size, int) for size in node.shape[1:])):
                raise InputError(
                    f"The ONNX input {node.name!r} has the shape {node.shape}. Export it with a "
                    "first axis that is dynamic or 1, and with fixed other axes."
                )
        self._has_fixed_batch = any(node.shape[0] == 1 for node in nodes)
        self._inputs = match_inputs(self._shapes, spec.sensors, config.sensors)
        for name, sensors in self._inputs.items():
            check_input_dtype(name, self._dtypes[name], [spec.sensors[x] for x in sensors])
        super().__init__(spec, (x for sensors in self._inputs.values() for x in sensors))
        outputs = [node.name for node in session.get_outputs()]
        self._output = config.output or outputs[0]
        if self._output not in outputs:
            hint = suggest_name(self._output, outputs)
            raise InputError(f"The ONNX model has no output {self._output!r}. {hint}")
        self._converter = OutputConverter(spec, config.normalized, config.clip)
        if not isinstance(self._converter.space, ArraySpace):
            raise InputError(
                "An ONNX output cannot hold a Dict or Tuple action. Set the teacher's "
                "`normalized` if it is the flat action, or call the model in a teacher `function`."
            )

    def create_actor(self, env_count: int) -> TeacherActor:
        """Return an actor for `env_count` envs."""
        return _GraphActor(self, env_count)

    def compute_labels(self, observations: dict[str, np.ndarray]) -> Labels:
        """Run the graph on the batches `observations`, which are by sensor."""
        inputs = {
            name: build_input([observations[x] for x in sensors], self._shapes[name])
            for name, sensors in self._inputs.items()
        }
        inputs = {name: x.astype(self._dtypes[name]) for name, x in inputs.items()}
        count, batches = len(next(iter(inputs.values()))), [inputs]
        if self._has_fixed_batch:
            batches = [{k: x[i : i + 1] for k, x in inputs.items()} for i in range(count)]
        results = [_run_session(self._session, [self._output], x)[0] for x in batches]
        output = np.concatenate([np.ravel(result) for result in results])
        space, logit_count = self._converter.space, sum(self._converter.value_counts)
        assert isinstance(space, ArraySpace)
        if output.size == count * len(space.low):
            return Labels(self._converter.convert_actions(output.reshape(count, *space.shape)))
        if output.size == count * logit_count and output.dtype.kind == "f":
            scores = torch.from_numpy(output.reshape(count, -1)).float()
            totals = [x.sum(dim=1) for x in scores.split(self._converter.value_counts, dim=1)]
            is_softmax = (scores >= 0).all() and (abs(torch.stack(totals) - 1) < 1e-3).all()
            return self._converter.convert_logits(scores.log() if is_softmax else scores)
        logits = f", or {logit_count} logits" if logit_count else ""
        raise InputError(
            f"The ONNX output {self._output!r} has the shape {list(np.shape(results[0]))}. "
            f"Expected, for each env, an action of shape {list(space.shape)}{logits}. Check the "
            "world's action space and the teacher's `output`."
        )


class _GraphActor(LazyActor):
    def __init__(self, teacher: GraphTeacher, env_count: int) -> None:
        super().__init__(teacher, env_count)
        self._teacher = teacher

    def compute_labels(
        self, env_indices: Rows, observations: dict[str, np.ndarray], is_first: np.ndarray
    ) -> Labels:
        return self._teacher.compute_labels(observations)


class ExportedTeacher(Teacher):
    """A model of `export_onnx`, whose `metadata` describes its sensors and actions."""

    def __init__(
        self,
        session: Any,
        metadata: dict[str, Any],
        config: TeacherConfig,
        spec: WorldSpec,
        action_repeat: int,
    ) -> None:
        if "actions" not in metadata:
            raise InputError(f"{config.path} returns no actions. Export a policy, not an encoder.")
        if config.normalized or config.output or isinstance(config.sensors, Mapping):
            raise InputError(
                f"{config.path} describes its own inputs and outputs. Remove the teacher's "
                "`normalized` and `output`, and write `sensors` as a list."
            )
        trained = {name: SensorSpec(**values) for name, values in metadata["sensors"].items()}
        shared = [name for name in trained if name in spec.sensors]
        super().__init__(spec, config.sensors or shared or trained)
        if unknown := [name for name in self.sensors if name not in trained]:
            raise InputError(f"The teacher reads {list(trained)}, not the sensor {unknown[0]!r}.")
        actions: ActionSpec = TypeAdapter(ActionSpec).validate_python(metadata["actions"])
        space: Any = TypeAdapter(ActionSpace | None).validate_python(metadata.get("action_space"))
        space = space if spec.env_actions else None
        check_trained_specs({name: trained[name] for name in self.sensors}, actions, space, spec)
        self.session, self.action_repeat = session, action_repeat
        self.zeros = {
            node.name: np.zeros((1, *node.shape[1:]), _get_dtype(node))
            for node in session.get_inputs()
        }
        check_action_repeat(metadata["action_repeat"], action_repeat, "state/memory" in self.zeros)

    def create_actor(self, env_count: int) -> TeacherActor:
        """Return an actor with the model's state for `env_count` envs."""
        return _ExportedActor(self, env_count)


class _ExportedActor(TeacherActor):
    state_attributes = ("_states", "_step_counts", "_actions")

    def __init__(self, teacher: ExportedTeacher, env_count: int) -> None:
        super().__init__(teacher)
        self._teacher = teacher
        zeros = {k: x for k, x in teacher.zeros.items() if k.startswith("state/")}
        self._outputs = [f"next_{name}" for name in zeros]
        self._states = EnvStates(
            {k: torch.from_numpy(x.repeat(env_count, 0)) for k, x in zeros.items()}
        )
        self._step_counts = np.zeros(env_count, np.int64)
        self._actions = create_zero_actions(teacher.spec.actions, env_count)

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        teacher, count = self._teacher, len(env_indices)
        state = {name: x.numpy() for name, x in self._states.get(env_indices, first).items()}
        inputs = {k: x.repeat(count, 0) for k, x in teacher.zeros.items() if k not in state} | state
        for name, value in inputs.items():
            if name == "now" or name.startswith("timestamp/"):
                value.fill(np.nan)
        for sensor in teacher.sensors:
            inputs[f"reading/{sensor}"][:] = observations[sensor].numpy()
            inputs[f"present/{sensor}"][:] = True
        self._step_counts[env_indices] = 0 if first else self._step_counts[env_indices] + 1
        # The model acts at phase 0, which must be the world's agent steps and not its own.
        inputs["state/phase"][:] = self._step_counts[env_indices] % teacher.action_repeat != 0
        if "state/skip_masking" in inputs:  # As for a policy, unfamiliar states need labels too.
            inputs["state/skip_masking"][:] = True
        outputs = map(torch.from_numpy, _run_session(teacher.session, self._outputs, inputs))
        next_state = dict(zip(state, outputs, strict=True))
        self._states.set(env_indices, next_state)
        self._actions[env_indices] = next_state["state/action"]

    def label(self, env_indices: Rows) -> Labels:
        actions = self._actions[env_indices]
        if not (
            self._states.get(env_indices)["state/has_input"].all() and actions.isfinite().all()
        ):
            raise InputError(
                f"The teacher cannot act on the sensors {self._teacher.sensors}. Check its "
                "`sensors`, and that the world has the units that it was trained on."
            )
        return Labels(actions.clamp(-1, 1) if actions.is_floating_point() else actions)

    def override_actions(self, env_indices: Rows, agent_actions: Tensor) -> None:
        if "state/memory" in self._teacher.zeros:
            self._states.set(env_indices, {"state/action": agent_actions})
