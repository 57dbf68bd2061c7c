"""A modalbridge policy as a teacher."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ..config.action_spaces import ActionSpace
from ..config.specs import ActionSpec, DiscreteActions, SensorSpec, WorldSpec
from ..inference.controller import Controller
from ..inference.env_states import EnvStates, create_full_masks
from ..inference.policy import Policy
from ..interfaces.world import Rows
from ..rollout.loop import Observations
from ..utils.errors import InputError
from .base import Labels, Teacher, TeacherActor


class PolicyTeacher(Teacher):
    """`policy`, acting on `modalities` in a world with `spec` and `action_repeat`."""

    def __init__(
        self, policy: Policy, modalities: Collection[str], spec: WorldSpec, action_repeat: int
    ) -> None:
        source = policy.controller
        super().__init__(spec, source.perception.get_sensor_names(modalities).values())
        sensors = {name: policy.spec.sensors[name] for name in self.sensors}
        check_trained_specs(sensors, policy.spec.actions, policy.spec.env_actions, spec)
        check_action_repeat(source.action_repeat, action_repeat, source.memory is not None)
        # A student visits states that the teacher never did, and those need labels most.
        fallback = source.fallback.model_copy(update={"repetition": [], "health_model": False})
        arguments = source.perception, source.actor, policy.spec, action_repeat, fallback
        self.controller = Controller(*arguments, source.memory)
        self.policy, self.modalities = policy, sorted(modalities)

    def create_actor(self, env_count: int) -> TeacherActor:
        """Return an actor with the frame stacks and memory of `env_count` envs."""
        return _PolicyTeacherActor(self, env_count)


class _PolicyTeacherActor(TeacherActor):
    state_attributes = ("_states",)

    def __init__(self, teacher: PolicyTeacher, env_count: int) -> None:
        super().__init__(teacher)
        self._controller, self._agent = teacher.controller, teacher.policy.agent
        specs = teacher.policy.spec.sensors
        self._dtypes = {name: getattr(torch, specs[name].dtype) for name in teacher.sensors}
        self._states = EnvStates(
            self._controller.create_initial_state(env_count, teacher.modalities)
        )

    @torch.no_grad()
    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        inputs = {name: observations[name].to(dtype) for name, dtype in self._dtypes.items()}
        previous = self._states.get(env_indices, first)
        _, state = self._controller(inputs, create_full_masks(inputs), previous)
        self._states.set(env_indices, state)

    @torch.no_grad()
    def label(self, env_indices: Rows) -> Labels:
        state = self._states.get(env_indices)
        if not state["has_input"].all():
            status = self._controller.health.get_status(
                state, int(state["has_input"].int().argmin())
            )
            raise InputError(
                f"The teacher cannot act on its modalities, whose status is {status}. Check the "
                "teacher's `modalities`, and that the world has the units that it was trained on."
            )
        if not isinstance(self._spec.actions, DiscreteActions):
            if not state["action"].isfinite().all():
                raise InputError("The teacher returned NaN or infinity. Check its training run.")
            return Labels(state["action"].clamp(-1, 1))
        inputs, agent = state.get("memory", state["latent"]), self._agent
        return Labels(
            state["action"], agent.action_probabilities(inputs), agent.action_values(inputs)
        )

    def override_actions(self, env_indices: Rows, agent_actions: Tensor) -> None:
        if self._controller.memory is not None:
            self._states.set(env_indices, {"action": agent_actions})


def check_trained_specs(
    sensors: Mapping[str, SensorSpec],
    actions: ActionSpec,
    env_actions: ActionSpace | None,
    world: WorldSpec,
) -> None:
    """Raise InputError unless `world` has the `sensors` and actions that a teacher trained with."""
    for name, trained in sensors.items():
        if (actual := world.sensors.get(name)) is None:
            raise InputError(
                f"The teacher reads the sensor {name!r}, but the world has only "
                f"{sorted(world.sensors)}. Add it to the world, or select the teacher's others."
            )
        if not trained.can_read(actual):
            raise InputError(
                f"The teacher reads {name!r} as {trained.describe()}, but the world provides "
                f"{actual.describe()}. Use the world settings that it was trained with."
            )
    spaces = [env_actions, world.env_actions]
    shapes = [getattr(space, "value_counts", None) for space in spaces]
    is_reordered = isinstance(actions, DiscreteActions) and all(shapes) and shapes[0] != shapes[1]
    if actions != world.actions or is_reordered:
        expected, received = spaces if is_reordered else (actions, world.actions)
        raise InputError(
            f"The teacher's actions are {expected!r}, but the world's are {received!r}. Use the "
            "world settings that it was trained with."
        )


def check_action_repeat(trained: int, actual: int, has_memory: bool) -> None:
    """Raise InputError if a memory would advance at another rate than it was `trained` at."""
    if has_memory and trained != actual:
        raise InputError(
            f"The teacher's memory was trained with world.action_repeat = {trained}, but the "
            f"world has {actual}. Set it to {trained}."
        )
