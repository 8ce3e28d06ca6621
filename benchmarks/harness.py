"""Times things against each other on a machine whose speed drifts.

The contenders take turns, in an order that rotates, and a ratio is formed within each round, so
that drift and a busy neighbour hit both sides alike. A figure is the median over the rounds, and
is always shown with its quartiles.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Samples:
    """One value for each round. Divide by other samples for ratios, or scale by a number."""

    values: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def best(self) -> float:
        return min(self.values)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.values) == 1:
            return self.best, self.best
        low, _, high = statistics.quantiles(self.values, n=4, method="inclusive")
        return low, high

    def __truediv__(self, other: Samples) -> Samples:
        return Samples([a / b for a, b in zip(self.values, other.values, strict=True)])

    def __mul__(self, factor: float) -> Samples:
        return Samples([value * factor for value in self.values])


def interleave(
    contenders: Mapping[str, Callable[[], float]], *, rounds: int = 15, warmup: int = 1
) -> dict[str, Samples]:
    """Collects what each contender returns: its own time, say, or its peak memory."""
    names = list(contenders)
    values: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(warmup + rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            values[name].append(contenders[name]())
    return {name: Samples(found[warmup:]) for name, found in values.items()}


def timed(
    work: Callable[[], object], *, calls: int = 1, before: Callable[[], object] | None = None
) -> Callable[[], float]:
    """A contender that returns the seconds per call of `work`. `before` runs first, untimed."""

    def run() -> float:
        if before is not None:
            before()
        start = _clock()
        for _ in range(calls):
            work()
        return (_clock() - start) / calls

    return run


def _clock() -> float:
    """The time, once any GPU has finished what it was given."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class Report:
    """Prints figures as they come. End a benchmark with `sys.exit(report.exit_code)`."""

    def __init__(self) -> None:
        self.exit_code = 0

    def add(
        self, label: str, samples: Samples, unit: str = "×", *, at_most: float | None = None
    ) -> None:
        low, high = samples.quartiles
        spread = f"(quartiles {low:.3g} to {high:.3g}, best {samples.best:.3g})"
        line = f"{label:<56}{samples.median:>8.3g} {unit:<4}{spread}"
        if at_most is not None:
            met = samples.median <= at_most
            line += f"  target {at_most:g}: {'met' if met else 'MISSED'}"
            self.exit_code |= not met
        print(line, flush=True)
