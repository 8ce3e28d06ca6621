"""What an optimizer is given, and what it does to the weights."""

from __future__ import annotations

import weakref
from collections.abc import Sequence, Set

from torch import Tensor
from torch.optim import Optimizer

from ..data.records import OptimizerInfo
from ..measure import Meter, Pending, WeightCopies, lns
from .steps import Scaled, Step

Groups = list[tuple[list[int], dict]]


def groups_of(optimizer: Optimizer, parameters: Sequence[Tensor], untracked: Set[int]) -> Groups:
    """Each parameter group that holds any of the model's, with the indices of the tracked ones."""
    index = {id(parameter): i for i, parameter in enumerate(parameters)}
    groups = []
    for group in optimizer.param_groups:
        keys = list(map(id, group["params"]))
        indices = [index[key] for key in keys if key in index]
        if indices or not untracked.isdisjoint(keys):
            groups.append((indices, group))
    return groups


def as_pending(meter: Meter, value: Tensor | float) -> Pending[float]:
    return meter.scalar(value) if isinstance(value, Tensor) else Pending(float(value))


class Updates:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._copies = WeightCopies(meter)
        self._copied: list[int] | None = None
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._names: dict[str, None] = {}
        self._eps: float | None = None
        self._held: set[str] = set()

    @property
    def partial(self) -> bool:
        return self._copies.partial

    @property
    def saw_optimizer(self) -> bool:
        return bool(self._names)

    def receive(
        self, step: Step, optimizer: Optimizer, groups: Groups, parameters: Sequence[Tensor]
    ) -> None:
        """Measures the gradients and rates that an optimizer is about to use."""
        gradients: list[Tensor | None] = [None] * len(parameters)
        for indices, group in groups:
            for i in indices:
                gradients[i] = parameters[i].grad
            if (rate := lns.rate_of(group)) is not None:
                step.rates.append((indices, as_pending(self._meter, rate)))
        # A scaler hands a fused optimizer these two, and leaves the unscaling and skipping to it.
        scale, found_inf = vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")
        unscale = None if scale is None else as_pending(self._meter, scale)
        step.gradients.append(
            Scaled(self._meter.norms(lns.gradients_of(parameters, gradients)), unscale)
        )
        if found_inf is not None:
            step.skips.append(as_pending(self._meter, found_inf))

    def copy_weights(self, indices: list[int], parameters: Sequence[Tensor]) -> None:
        self._copied = [i for i in indices if parameters[i].grad is not None]
        self._copies.take(self._chosen(parameters))

    def measure_weights(self, step: Step, parameters: Sequence[Tensor]) -> None:
        if self._copied is not None:
            step.distances.append((self._copied, self._copies.distances(self._chosen(parameters))))
            self._copied = None
        step.weights = self._meter.norms(parameters)

    def info(self, step: Step, parameters: Sequence[Tensor]) -> OptimizerInfo:
        named = zip(step.layout.names, parameters, strict=True)
        unheld = tuple(name for name, p in named if p.requires_grad and name not in self._held)
        return OptimizerInfo(step.number, tuple(self._names), self._eps, unheld)

    def is_new(self, optimizer: Optimizer) -> bool:
        return optimizer not in self._known

    def learn(self, step: Step, optimizer: Optimizer, groups: Groups) -> None:
        self._known.add(optimizer)
        self._names[type(optimizer).__name__] = None
        for indices, group in groups:
            self._held.update(step.layout.names[i] for i in indices)
            if isinstance(eps := group.get("eps"), float):
                self._eps = eps if self._eps is None else min(self._eps, eps)

    def close(self) -> None:
        if self._copied is not None:
            self._copied = None
            self._copies.close()

    def _chosen(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        copied = set(self._copied or ())
        return [p if i in copied else None for i, p in enumerate(parameters)]
