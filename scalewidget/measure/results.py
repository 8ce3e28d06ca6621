"""What a measurement gives back: a value now or later, or the reason why there is none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Unmeasured:
    """A tensor whose values can't be read."""

    #: A short sentence, shown on the tensor's row.
    reason: str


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
