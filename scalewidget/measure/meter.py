"""Chooses how to measure each tensor, and puts the pieces back together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..data.records import ABSENT
from ..data.stats import Stats, merge
from . import chunks, portable
from .adapters import Elements, elements
from .results import Pending, Unmeasured
from .torch_private import plain_ops
from .transfers import Transfers

Norms = NDArray[np.float64]


class Meter:
    """Measures tensors as they are now. Results on a device become ready at `resolve()`."""

    def __init__(self, *, portable: bool = False) -> None:
        self._transfers = Transfers()

    def stats(self, tensor: Tensor) -> Pending[Stats | Unmeasured]:
        with plain_ops():
            found = elements(tensor)
            if isinstance(found, Unmeasured):
                return Pending[Any]().set(found)
            parts, repeats = [], []
            for chunk, repeat in self._chunks(found):
                parts.append(portable.stats(chunk))
                repeats.append(repeat)
        return self._transfers.combine(parts, partial(_merged, repeats, found.implicit_zeros))

    def norms(self, tensors: Sequence[Tensor | None]) -> Pending[Norms]:
        values = np.full(len(tensors), ABSENT)
        parts, places = [], []
        with plain_ops():
            for index, tensor in enumerate(tensors):
                found = None if tensor is None else elements(tensor)
                if isinstance(found, Elements):
                    values[index] = 0
                    for chunk, repeat in self._chunks(found):
                        parts.append(portable.norm(chunk))
                        places.append((index, repeat))
        return self._transfers.combine(parts, partial(_added, values, places))

    def distances(
        self, values: Norms, pairs: Iterable[tuple[int, Tensor, Tensor]]
    ) -> Pending[Norms]:
        parts, places = [], []
        for index, a, b in pairs:
            parts.append(portable.norm(a, b))
            places.append((index, 1))
        return self._transfers.combine(parts, partial(_added, values, places))

    def scalar(self, tensor: Tensor) -> Pending[float]:
        with plain_ops():
            found = elements(tensor)
            if isinstance(found, Unmeasured):
                return Pending[Any]().set(math.nan)
            parts = [portable.scalar(chunk) for chunk, _ in self._chunks(found)]
        return self._transfers.combine(parts, math.fsum)

    def resolve(self) -> None:
        self._transfers.resolve()

    def _chunks(self, found: Elements) -> Iterator[tuple[Tensor, int]]:
        for part in found.parts:
            view, repeat = chunks.distinct(part)
            for chunk in chunks.split(view):
                yield chunks.flattened(chunk), repeat


def _merged(repeats: list[int], zeros: int, parts: list[Stats]) -> Stats:
    parts = [_repeated(part, n) for part, n in zip(parts, repeats, strict=True)]
    if zeros:
        parts.append(Stats(zeros, zeros, mean=0.0, mean_abs=0.0, spread=0.0, min=0.0, max=0.0))
    return merge(parts)


def _repeated(stats: Stats, times: int) -> Stats:
    if times == 1:
        return stats
    counts = ("numel", "zeros", "nans", "infs", "exp_counts")
    return replace(stats, **{name: getattr(stats, name) * times for name in counts})


def _added(values: Norms, places: list[tuple[int, int]], norms: list[float]) -> Norms:
    for (index, repeat), norm in zip(places, norms, strict=True):
        both = values[index].item(), norm * math.sqrt(repeat)
        values[index] = math.nan if any(map(math.isnan, both)) else math.hypot(*both)
    return values
