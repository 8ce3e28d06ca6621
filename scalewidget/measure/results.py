"""What a measurement gives back: a value now or later, or the reason why there is none."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..data.records import Mark

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Unmeasured:
    """A tensor whose values can't be read."""

    #: A short sentence, shown on the tensor's row.
    reason: str
    #: Whether it does have values, so that a total without them would be wrong.
    exists: bool = True

    @classmethod
    def after(cls, error: RuntimeError) -> Unmeasured:
        """For when no memory is left, or the dtype or the device lacks an op."""
        cause = str(error).partition("\n")[0].partition(". ")[0]
        return cls(f"torch could not read it: {cause[:120]}.")


@dataclass(slots=True)
class Norms:
    """One L2 norm for each tensor of a list. As an item, a norm that is missing is None."""

    #: 0 where there is no norm.
    values: NDArray[np.float64]
    #: A `Mark` for each, or None if all are held.
    marks: NDArray[np.uint8] | None = None
    #: Why the first of the unknown ones is.
    reason: str = ""

    @property
    def finite(self) -> bool:
        # On every step, numpy's reductions cost more to start than this does to run.
        return math.isfinite(sum(self.values.tolist())) or bool(np.isfinite(self.values).all())

    def __getitem__(self, index: int) -> float | None:
        held = self.marks is None or self.marks[index] == Mark.HELD
        return float(self.values[index]) if held else None

    def tolist(self) -> list[float | None]:
        return [self[index] for index in range(len(self.values))]


class Pending(Generic[T]):
    """A result that may still be on a device. `value` exists once `ready` is true."""

    __slots__ = ("ready", "value")
    ready: bool
    value: T

    def __init__(self, value: T | None = None) -> None:
        self.ready = value is not None
        if value is not None:
            self.value = value

    def set(self, value: T) -> None:
        self.value = value
        self.ready = True
