"""Records as the flat dictionaries that logging tools take."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import compress
from typing import Any

from ..data.records import Histogram, Scalar, Vector
from ..data.run_data import Record
from ..data.totals import with_totals


class KeyedSink(ABC):
    """A `Sink` for a tool that takes named values, a step at a time."""

    @abstractmethod
    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """A value is a number, or a histogram: an object with `counts` and `edges`."""

    def add(self, records: tuple[Record, ...]) -> None:
        steps: dict[int, dict[str, Any]] = {}
        for record in records:
            if isinstance(record, Scalar | Vector | Histogram):
                steps.setdefault(record.step, {}).update(_keyed(record))
        for step, values in steps.items():
            self.write(step, values)


def key_of(metric: str, name: str) -> str:
    """`metric` for the whole model, and `metric/name` for a parameter or a module."""
    return f"{metric}/{name}" if name else metric


def _keyed(record: Scalar | Vector | Histogram) -> dict[str, Any]:
    if isinstance(record, Scalar):
        return {record.metric: record.value}
    if isinstance(record, Histogram):
        return {record.name: record}
    names, values, held = with_totals(record.metric, record.layout, *Vector.stacked([record]))
    pairs = compress(zip(names, values[0].tolist(), strict=True), held[0])
    return {key_of(record.metric, name): value for name, value in pairs}
