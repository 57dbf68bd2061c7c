"""Policy inference as a pure function of observations and state."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from ..config.faults import FallbackConfig
from ..config.safe_action import resolve_safe_action
from ..config.specs import WorldSpec
from ..data.actions import create_zero_actions, to_world_actions
from ..data.batch import where_present
from ..interfaces.agent import Agent
from ..interfaces.memory import Memory
from ..interfaces.student import Student
from ..utils.errors import InputError, NoUsableSensorError
from .arrays import is_surely_all, may_have_any, to_array, to_tensor
from .health import SensorHealthMonitor
from .observation_pipeline import ObservationPipeline, State


class Controller(nn.Module):
    """Maps `(observations, present, state)` to `(action, state)` for a batch of envs.

    Evaluation and `Policy.act` both call it once per env step, so the evaluated policy is the
    deployed one.
    """

    def __init__(
        self,
        perception: ObservationPipeline,
        actor: nn.Module,
        spec: WorldSpec,
        action_repeat: int,
        fallback: FallbackConfig,
        memory: Memory | None = None,
    ) -> None:
        super().__init__()
        fallback.check(perception.modalities.names, spec)
        self._safe_action = resolve_safe_action(fallback.safe_action, spec)
        self.perception, self.memory, self.actor = perception, memory, actor
        self.actions, self.action_repeat, self.fallback = spec.actions, action_repeat, fallback
        self.health = SensorHealthMonitor(perception, fallback, spec.frames_per_second or 1)
        self.eval()

    def create_initial_state(self, batch_size: int, modalities: Collection[str]) -> State:
        """Return the state at the start of an episode, for envs that read `modalities`."""
        if ignored := [name for name in self.perception.ignored if name in modalities]:
            raise InputError(f"This student never trained on {ignored}. Pass its test modalities.")
        state = {
            **self.perception.create_initial_state(batch_size, modalities),
            **self.health.create_initial_state(batch_size, modalities),
            "latent": torch.zeros(batch_size, self.perception.inputs.size),
            "action": create_zero_actions(self.actions, batch_size),
            "phase": torch.zeros(batch_size, dtype=torch.int64),
            "has_input": torch.ones(batch_size, dtype=torch.bool),
        }
        if self.memory is not None:
            state["memory"] = torch.zeros(batch_size, self.memory.size)
            state["has_started"] = torch.zeros(batch_size, dtype=torch.bool)
        return state

    def forward(
        self,
        observations: Mapping[str, Tensor],
        present: Mapping[str, Tensor],
        state: State,
        timestamps: Mapping[str, Tensor] | None = None,
        now: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Advance one env step, and return the world's actions and the next state.

        The arguments are those of `SensorHealthMonitor.observe`. `state["has_input"]` marks the
        envs that have the required inputs and a finite latent. Any other gets the safe action, or
        else an undefined one. `state["latent"]` is the latent of each env's latest agent step.
        """
        state = self.health.observe(observations, present, state, timestamps, now)
        has_input = self.perception.has_required_inputs(state)
        is_agent_step = has_input
        if self.action_repeat > 1:
            phase, mask = to_array(state["phase"]), to_array(has_input)
            is_agent_step = to_tensor(mask & (phase == 0))
            state["phase"] = to_tensor((phase + 1) % self.action_repeat * mask)
        # Skipping is only an optimization, which a traced graph omits: the masks discard the work.
        if may_have_any(is_agent_step):
            latent = self.perception(self.perception.select_sensors(state, observations))
            _update_state(state, "latent", is_agent_step, latent)
            if self.memory is not None:
                latent = self.memory.step(
                    latent, state["action"], ~state["has_started"], state["memory"]
                )
                # A non-finite hidden state must not persist for the rest of the episode.
                accepted = is_agent_step & latent.isfinite().all(dim=1)
                _update_state(state, "memory", accepted, latent)
                state["has_started"] = state["has_started"] | accepted
            _update_state(state, "action", is_agent_step, self.actor(latent))
        if not is_surely_all(is_finite := abs(to_array(state["latent"])) < math.inf):
            has_input = has_input & to_tensor(is_finite.all(1))
        state["has_input"] = has_input
        action = to_world_actions(self.actions, state["action"])
        if self._safe_action is not None and not is_surely_all(has_input):
            action = where_present(has_input, action, action.new_tensor(self._safe_action))
        return action, state

    def require_action(self, state: State) -> None:
        """Raise NoUsableSensorError if an env lacks required inputs and has no safe action."""
        if self.fallback.safe_action is None and not is_surely_all(state["has_input"]):
            env_index = int(state["has_input"].byte().argmin())
            status = self.health.get_status(state, env_index)
            reasons = ", ".join(f"{name} is {reason}" for name, reason in status.items())
            problem = "No sensor is usable"
            if self.perception.has_required_inputs(state)[env_index]:
                problem = "The encoder returned a non-finite latent, so check the units"
            elif "used" in status.values():
                problem = f"This policy requires {self.perception.required_inputs}"
            hint = "Pass valid observations"
            if "repeated" in status.values():
                hint = "Remove it from fallback.repetition if it can be constant"
            elif "out of range" in status.values():
                hint = "Check its units"
            if state["rejected_steps"][env_index]:
                hint += " (if they are valid but unlike the pairs, set fallback.health_model=false)"
            raise NoUsableSensorError(f"{problem}: {reasons}. {hint}, or set fallback.safe_action.")


def predict_chunk(agent: Agent, state: State) -> Tensor:
    """Return the world actions [batch, chunk, ...] that `agent` planned at its latest step."""
    if not isinstance(agent, Student):
        return to_world_actions(agent.actions, state["action"][:, None])
    inputs = state["memory"] if "memory" in state else state["latent"]
    return to_world_actions(agent.actions, agent.predict_chunk(inputs))


def _update_state(state: State, key: str, mask: Tensor, value: Tensor) -> None:
    """Set `state[key]` to `value` in the envs of `mask` [batch]."""
    is_whole = value.dtype == state[key].dtype and is_surely_all(mask)
    state[key] = value if is_whole else where_present(mask, value, state[key])
