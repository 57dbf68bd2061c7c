"""Counts and times the gradient updates of a training run, to compare workloads."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..options import BenchmarkError


class UpdateCounter:
    """Counts updates per optimizer, such as an actor's and a critic's."""

    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()
        self._parameters: set[Tensor] = set()
        self._first = self._last = 0.0

    def record_updates(self, optimizer: object, count: int = 1) -> None:
        """Record that `optimizer`, any hashable key, has just finished `count` more updates."""
        self._last = time.perf_counter()
        self._first = self._first or self._last
        self._counts[optimizer] += count

    def record_parameters(self, parameters: Iterable[Tensor]) -> None:
        """Record the trainable tensors in `parameters`. A repeated tensor counts once."""
        self._parameters.update(p for p in parameters if p.requires_grad)

    @contextmanager
    def watch_optimizers(self) -> Iterator[None]:
        """Record the steps of every `torch.optim` optimizer inside the context."""

        def record_step(optimizer: Optimizer, *_: object) -> None:
            if optimizer not in self._counts:
                for group in optimizer.param_groups:
                    self.record_parameters(p for p in group["params"] if p.grad is not None)
            self.record_updates(optimizer)

        with register_optimizer_step_post_hook(record_step):
            yield

    @property
    def count(self) -> int:
        """The number of updates, which must be equal for all optimizers."""
        if len(counts := set(self._counts.values())) > 1:
            raise BenchmarkError(f"Optimizers have unequal update counts: {sorted(counts)}.")
        return max(counts, default=0)

    @property
    def parameters(self) -> int:
        """The total number of parameters updated."""
        return sum(parameter.numel() for parameter in self._parameters)

    @property
    def seconds(self) -> float:
        """The duration of all updates, extrapolated from the interval between first and last."""
        return (self._last - self._first) * self.count / (self.count - 1)
