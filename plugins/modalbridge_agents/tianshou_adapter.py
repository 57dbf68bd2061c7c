"""Adapter that runs Tianshou's updates on the core's replay buffer.

Every use of Tianshou's private methods is here, which is why its version is pinned. Tianshou's
buffer is not used because it copies its entire `done` array on every update.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from tianshou.algorithm.modelfree import ddpg, dqn, ppo, reinforce, sac, td3
from tianshou.algorithm.optim import OptimizerFactory
from torch import Tensor, nn
from torch.distributions import Independent, Normal

import modalbridge as mb

_Update = Callable[..., Any]


class ActorAdapter(nn.Module):
    """Expose `forward_fn(actor, latents)` through Tianshou's network interface.

    Autocast to `precision` covers only this forward pass: Tianshou's update cannot run under it.
    """

    def __init__(
        self, actor: nn.Module, forward_fn: Callable[..., Any], precision: mb.Precision
    ) -> None:
        super().__init__()
        self.actor, self.forward_fn, self.precision = actor, forward_fn, precision

    def forward(self, obs: Tensor, state: None = None, info: Any = None) -> tuple[Any, None]:
        """Return the output for the latents in `obs`, and no recurrent state."""
        with mb.autocast(self.precision):
            return self.forward_fn(self.actor, torch.as_tensor(getattr(obs, "latent", obs))), None


class CriticAdapter(nn.Module):
    """Expose `critic(latents, tasks)` through Tianshou's state-value interface."""

    def __init__(self, critic: nn.Module) -> None:
        super().__init__()
        self.critic = critic

    def forward(self, obs: Any) -> Any:
        """Return the values [batch] of `obs.latent` for `obs.task`."""
        return self.critic(obs.latent, obs.task)


class _QOutput:
    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    @property
    def act(self) -> Tensor:
        return self.logits.argmax(dim=1)


class _NoCompileMixin:
    @staticmethod
    def _compile() -> None:
        """Skip several seconds of compilation of numba kernels that are never called."""


class QPolicy(_NoCompileMixin, dqn.DiscreteQLearningPolicy):
    """DQN's policy, without `Batch` construction or NumPy conversion."""

    def forward(self, batch: Any, model: Any = None) -> Any:
        """Return the Q-values of `batch.obs` from `model`, by default `self.model`."""
        return _QOutput((model or self.model)(batch.obs)[0])


class DeterministicPolicy(_NoCompileMixin, ddpg.ContinuousDeterministicPolicy):
    """The policy of DDPG and TD3, without `Batch` construction."""

    def forward(self, batch: Any, model: Any = None, **_: Any) -> Any:
        """Return the actions for `batch.obs` from `model`, by default `self.actor`."""
        return SimpleNamespace(act=(model or self.actor)(batch.obs)[0])


class StochasticPolicy(_NoCompileMixin, reinforce.ProbabilisticActorPolicy):
    """PPO's policy, without the sample that its update does not use."""

    def forward(self, batch: Any) -> Any:
        """Return the action distribution for `batch.obs`."""
        return SimpleNamespace(dist=self.dist_fn(self.actor(batch.obs)[0]))


class SACPolicy(_NoCompileMixin, sac.SACPolicy):
    """SAC's policy, without argument validation, whose data-dependent branch prevents tracing."""

    def forward(self, batch: Any) -> Any:
        """Return tanh-squashed samples for `batch.obs`, and their log-probabilities [batch, 1]."""
        (mean, std), _ = self.actor(batch.obs)
        gaussian = Independent(Normal(mean, std, validate_args=False), 1)
        log_prob = gaussian.log_prob(sample := gaussian.rsample()).unsqueeze(-1)
        log_prob = sac.correct_log_prob_gaussian_tanh(log_prob, actions := sample.tanh())
        return SimpleNamespace(act=actions, log_prob=log_prob)


class AutoAlpha(sac.AutoAlpha):
    """SAC's learned entropy coefficient, divided by `reward_unit`."""

    def __init__(self, target_entropy: float, log_alpha: float, factory: AdamFactory) -> None:
        super().__init__(target_entropy, log_alpha, factory)
        self.reward_unit, self._initial_lr = torch.ones(()), factory.learning_rate

    def scale_learning_rate(self, factor: float) -> None:
        """Set the learning rate to `factor` times its initial value."""
        self._optim.rate = self._initial_lr * factor  # type: ignore[attr-defined]

    @property
    def value(self) -> Any:
        """The coefficient as a tensor, because a trace would freeze a float."""
        return self._log_alpha.detach().exp() / self.reward_unit


class FixedAlpha(sac.FixedAlpha):
    """SAC's constant entropy coefficient, divided by `reward_unit`."""

    def __init__(self, alpha: float) -> None:
        super().__init__(alpha)
        self.reward_unit = torch.ones(())

    @property
    def value(self) -> Any:
        """The coefficient as a tensor, because a trace would freeze a float."""
        return self._value / self.reward_unit


class AdamFactory(OptimizerFactory):
    """A Tianshou optimizer factory that creates `mb.Adam` with `learning_rate`."""

    def __init__(self, learning_rate: float) -> None:
        super().__init__()
        self.learning_rate = learning_rate

    def build_adam(
        self, parameters: Iterable[Tensor], max_gradient: float | None = None
    ) -> mb.Adam:
        """Build an Adam for `parameters` that clips the gradient norm to `max_gradient`."""
        return mb.Adam(parameters, self.learning_rate, max_gradient=max_gradient)

    _create_optimizer_for_params: Any = build_adam


class _Optimizer:
    def __init__(self, module: nn.Module, factory: AdamFactory, max_gradient: float | None) -> None:
        self.adam = factory.build_adam(module.parameters(), max_gradient)
        self.initial_lr = factory.learning_rate
        self.restrict_backward = False

    def step(self, loss: Tensor) -> None:
        self.adam.zero_grad()
        inputs = [x for x in self.adam.parameters if x.requires_grad and self.restrict_backward]
        torch.autograd.backward(loss, inputs=inputs or None)
        self.adam.step()


def _list_weights(network: nn.Module) -> list[Tensor]:
    """Return the parameters of `network`, and its running statistics, which Tianshou omits."""
    buffers = network.named_buffers()
    statistics = [x for name, x in buffers if name.endswith(("running_mean", "running_var"))]
    return [*network.parameters(), *statistics]


class _FastUpdateMixin:
    """Replace Tianshou's optimizer and target network code, whose module traversal is slow."""

    _optimizers: list[_Optimizer]
    _target_pairs: tuple[list[Tensor], list[Tensor]] | None = None

    def _create_optimizer(
        self, module: nn.Module, factory: AdamFactory, max_grad_norm: float | None = None
    ) -> _Optimizer:
        self._optimizers.append(optimizer := _Optimizer(module, factory, max_grad_norm))
        return optimizer

    def _add_lagged_network(self, source: nn.Module) -> nn.Module:
        target = deepcopy(source).eval().requires_grad_(False)
        lagged, online = self._target_pairs or ([], [])
        self._target_pairs = lagged + _list_weights(target), online + _list_weights(source)
        return target

    @torch.no_grad()
    def _update_lagged_network_weights(self) -> None:
        if self._target_pairs:
            torch.foreach.lerp_(*self._target_pairs, getattr(self, "tau", 1.0))


class DQN(_FastUpdateMixin, dqn.DQN):
    """Tianshou's DQN losses, with `mb.Adam` and fused target updates."""


class DDPG(_FastUpdateMixin, ddpg.DDPG):
    """Tianshou's DDPG losses, with `mb.Adam` and fused target updates."""


class TD3(_FastUpdateMixin, td3.TD3):
    """Tianshou's TD3 losses, with `mb.Adam` and fused target updates."""


class SAC(_FastUpdateMixin, sac.SAC):
    """Tianshou's SAC losses, with `mb.Adam` and fused target updates."""


class PPO(_FastUpdateMixin, ppo.PPO):
    """Tianshou's PPO losses, with `mb.Adam`."""


class _Batch(SimpleNamespace):
    """A replacement for Tianshou's `Batch` that skips its inspection of every value."""

    info = None

    def pop(self, key: str, default: Any) -> Any:
        return vars(self).pop(key, default)

    def split(self, *_: Any, **__: Any) -> list[_Batch]:
        """Return one minibatch. Tianshou's shuffle uses NumPy's global RNG and changes rounding."""
        return [self]

    def __getitem__(self, indices: object) -> _Batch:
        """Act as a buffer: `_target_q` reads only `buffer[indices].obs_next`."""
        return self


def _run_update(
    update: _Update, latent: Tensor, requires_grad: bool, fields: dict[str, Any]
) -> tuple[dict[str, float], Tensor | None]:
    """Return the losses of `update` by name, and the gradient of `latent` if `requires_grad`."""
    return update(latent.requires_grad_(requires_grad), **fields).get_loss_stats_dict(), latent.grad


class Learner(mb.Stateful):
    """Runs the gradient updates of a Tianshou `algorithm`, taped if `agent` is safe to trace."""

    state_attributes = ("algorithm", "update_count")

    def __init__(self, agent: mb.Agent, algorithm: Any) -> None:
        self.algorithm, self.update_count = algorithm, 0
        # Tianshou reads its losses with `item()` only to return them.
        self._run_update = mb.taped(
            _run_update, watch=[agent, self], ignore=["update_count", "_noise"], returns_items=True
        )
        algorithm.policy.is_within_training_step = True
        # The actor loss backpropagates through the critic, whose parameters need no gradient.
        for optimizer in algorithm._optimizers:
            optimizer.restrict_backward = len(algorithm._optimizers) > 1

    def scale_learning_rates(self, factor: float) -> None:
        """Set each optimizer's learning rate to `factor` times its initial value."""
        for optimizer in self.algorithm._optimizers:
            optimizer.adam.rate = optimizer.initial_lr * factor
        if isinstance(alpha := getattr(self.algorithm, "alpha", None), AutoAlpha):
            alpha.scale_learning_rate(factor)

    def compute_td_targets(self, transitions: mb.Transitions) -> Tensor:
        """Return the n-step TD targets [batch] of `transitions`, without gradients."""
        with torch.no_grad():
            value: Tensor = self.algorithm._target_q(_Batch(obs_next=transitions.next_latent), [0])
        return transitions.reward + transitions.bootstrap * value.flatten()

    def update(self, transitions: mb.Transitions) -> dict[str, float]:
        """Take one gradient step on `transitions` and return the losses by name."""
        settings = vars(self.algorithm)  # DQN's target copy and TD3's actor update are periodic.
        period = settings.get("target_update_freq") or settings.get("update_actor_freq", 1)
        mid_cycle = self.update_count % period > 0
        self.update_count += 1
        return self._apply_update(self._step_off_policy, **vars(transitions), mid_cycle=mid_cycle)

    def update_on_policy(self, latents: Tensor, **targets: Tensor) -> dict[str, float]:
        """Take one gradient step on `latents` with the `targets` of `_step_on_policy`."""
        return self._apply_update(self._step_on_policy, latents, **targets)

    def _step_off_policy(self, latent: Tensor, mid_cycle: bool, **fields: Tensor) -> Any:
        # A replayed trace would not update DQN's and TD3's counters or TD3's cached actor loss.
        vars(self.algorithm).update(_iter=int(mid_cycle), _cnt=int(mid_cycle), _last=None)
        transitions = mb.Transitions(latent, **fields)
        returns = self.compute_td_targets(transitions)
        batch = _Batch(obs=latent, act=transitions.action, returns=returns)
        return self.algorithm._update_with_batch(batch)

    def _step_on_policy(
        self,
        latent: Tensor,
        task: Tensor,
        actions: Tensor,
        log_likelihoods: Tensor,
        advantages: Tensor,
        returns: Tensor,
    ) -> Any:
        """Run Tianshou's PPO update on one minibatch. Only the critic reads `task`."""
        batch = _Batch(act=actions, logp_old=log_likelihoods, adv=advantages, returns=returns)
        batch.obs = _Batch(latent=latent, task=task)
        return self.algorithm._update_with_batch(batch, None, 1)

    def _apply_update(self, update: _Update, latent: Tensor, **fields: Any) -> dict[str, float]:
        losses, gradient = self._run_update(update, latent.detach(), latent.requires_grad, fields)
        if gradient is not None:  # For a memory that trains jointly.
            latent.backward(gradient)
        return {name: float(loss) for name, loss in losses.items()}
