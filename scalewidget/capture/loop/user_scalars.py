"""The scalars that the user records: checked, averaged within a step, and never waited for."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ...data.metrics import METRICS
from ...data.records import Notice, Scalar
from ...data.run_data import Record
from ...measure import Pending, Unmeasured
from ...measure.adapters import unwrap
from .instrument import Context

#: Repeats are averaged within this many of the latest (step, name) pairs; older ones are replaced.
_REMEMBERED = 16_384
MAX_NAMES = 10_000


class UserScalars:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._waiting: list[tuple[int, str, Pending[float]]] = []
        self._totals: dict[tuple[int, str], tuple[float, int]] = {}
        self._names: set[str] = set()

    def add(self, values: Mapping[str, Any], step: int) -> None:
        """Takes all the values, or raises and takes none."""
        for name in values:
            _check_name(name)
        if len(self._names) + len(values.keys() - self._names) > MAX_NAMES:
            raise ValueError(
                f"A run holds at most {MAX_NAMES:,} recorded names. Keep the step out of the name."
            )
        for name, read in [(name, self._read(name, value)) for name, value in values.items()]:
            if isinstance(read, Unmeasured):
                text = f"The recorded {name!r} is left out. {read.reason}"
                self._context.add(Notice(f"unmeasured/{name}", text))
            else:
                self._waiting.append((step, name, read))
        self._names.update(values)

    def without_overruled(self, records: list[Record]) -> list[Record]:
        """What the user recorded for a step wins over what we measured."""
        if self._names.isdisjoint(METRICS):
            return records
        return [r for r in records if not isinstance(r, Scalar) or r[:2] not in self._totals]

    def take_ready(self) -> list[Scalar]:
        if not self._waiting:
            return []
        ready = [entry for entry in self._waiting if entry[2].ready]
        self._waiting = [entry for entry in self._waiting if not entry[2].ready]
        scalars = []
        for step, name, value in ready:
            total, count = self._totals.get((step, name), (0.0, 0))
            total, count = self._totals[step, name] = total + value.value, count + 1
            scalars.append(Scalar(step, name, total / count))
        if len(self._totals) > 2 * _REMEMBERED:
            self._totals = dict(list(self._totals.items())[-_REMEMBERED:])
        return scalars

    def _read(self, name: str, value: Any) -> Pending[float] | Unmeasured:
        value = unwrap(value)
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            return self._context.meter.reading(value)
        if isinstance(value, (np.ndarray, np.generic)) and value.size == 1:
            value = value.item()
        if isinstance(value, numbers.Real):
            return Pending(float(value))
        if isinstance(value, (Tensor, np.ndarray)):
            got = f"has shape {list(value.shape)} and dtype {value.dtype}"
            fix = "Reduce it first, as with .mean()."
        else:
            got, fix = f"is a {type(value).__name__}", "Pass a number or a one-element tensor."
        raise TypeError(f"record() takes real scalars, but {name!r} {got}. {fix}")


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"record() takes non-empty strings as names, not {name!r:.60}.")
    if name != "loss" and name in METRICS:
        raise ValueError(
            f"{name!r} is measured by the tracker itself. Record yours under another name, "
            f"such as 'my_{name}'."
        )
