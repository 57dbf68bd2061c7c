"""The state that continues a finished agent's training, and the schedule that protects it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..data.rewards import RewardNormalizer
from ..interfaces.agent import Agent

# As fractions of the longer of the two trainings.
CRITIC_WARM_UP_FRACTION, RAMP_FRACTION = 0.3, 0.1
_REWARD_PREFIX, _AGENT_PREFIX = "rewards.", "agent."


@dataclass
class TrainingState:
    """What training needs beyond a policy. `train_agent` restores it, and then replaces it.

    Attributes:
        tensors: The agent's critics and targets, and the reward statistics. It may be empty.
        source_steps: The agent steps that trained the initial actor: 0 if it learned from labels,
            and None if it is untrained.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    source_steps: int | None = None

    def restore(self, agent: Agent, normalizer: RewardNormalizer | None) -> bool:
        """Load `tensors` after `agent.begin`, and return False if its critics stay untrained."""
        statistics = self._select_tensors(_REWARD_PREFIX)
        if normalizer and statistics:
            normalizer.import_statistics({key: x.numpy() for key, x in statistics.items()})
        saved, current = self._select_tensors(_AGENT_PREFIX), agent.get_training_tensors()
        if any(key not in saved or saved[key].shape != x.shape for key, x in current.items()):
            return False
        with torch.no_grad():
            for key, tensor in current.items():
                tensor.copy_(saved[key])
        return True

    def capture(self, agent: Agent, normalizer: RewardNormalizer | None) -> None:
        """Replace `tensors` with CPU copies of the state of `agent` and `normalizer`."""
        statistics = normalizer.export_statistics() if normalizer else {}
        self.tensors = {_REWARD_PREFIX + key: torch.tensor(x) for key, x in statistics.items()}
        for key, tensor in agent.get_training_tensors().items():
            self.tensors[_AGENT_PREFIX + key] = tensor.detach().cpu().contiguous().clone()

    def _select_tensors(self, prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): x for k, x in self.tensors.items() if k.startswith(prefix)}


@dataclass(frozen=True)
class UpdateRamp:
    """Scales the updates of `parameters` by 0 for `delay` agent steps, and then linearly up to 1.

    A new optimizer's first steps are large and noisy, and a new critic's gradients are arbitrary.
    Scaling the weight change equals scaling the learning rate, but needs no code in any agent.
    """

    parameters: Sequence[Tensor]
    delay: int
    duration: float

    @classmethod
    def create(
        cls, agent: Agent, memory: nn.Module | None, source_steps: int, has_critic: bool
    ) -> UpdateRamp:
        """Return the ramp for the actor of `agent` and for `memory`, if that trains jointly."""
        config, modules = agent.config, nn.ModuleList([agent.actor, *([memory] if memory else [])])
        step_count, delay = max(config.steps, source_steps), config.critic_warm_up
        if delay is None:
            delay = 0 if has_critic else int(CRITIC_WARM_UP_FRACTION * step_count)
        delay += config.first_update_step
        return cls(list(modules.parameters()), delay, RAMP_FRACTION * step_count)

    @contextmanager
    def scale_updates(self, step_count: int) -> Iterator[None]:
        """Scale the weight change inside the context, which follows `step_count` agent steps."""
        if (scale := max(step_count - self.delay, 0) / self.duration) >= 1:
            yield
            return
        previous = [parameter.detach().clone() for parameter in self.parameters]
        yield
        with torch.no_grad():
            for parameter, value in zip(self.parameters, previous, strict=True):
                parameter.copy_(value.lerp_(parameter, scale) if scale else value)
