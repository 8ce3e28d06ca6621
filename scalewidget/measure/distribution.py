"""Equal-width histograms and exact medians, which `Stats` can't give.

Both read the tensors a chunk at a time on the host, so they wait for the device, and cost far more
than `Meter.stats`. They are for explicit logging calls, never for the per-step path.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..data.stats import Stats, merge
from ..torch_api.unseen import plain_ops
from .adapters import elements, is_measurable
from .meter import Meter
from .results import Unmeasured

_MEDIAN_BINS = 4096


class Bins(NamedTuple):
    """As from `numpy.histogram`: one more edge than counts, and the last bin is closed."""

    counts: NDArray[np.int64]
    edges: NDArray[np.float64]


class Distribution:
    """The values of some tensors taken together. What can't be measured is left out."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        with plain_ops():
            self._tensors = [t if is_measurable(t) else t.cpu().double() for t in tensors]
        meter = Meter()
        pending = [meter.stats(tensor) for tensor in self._tensors]
        meter.resolve()
        self.stats = merge(p.value for p in pending if isinstance(p.value, Stats))

    def histogram(self, bins: int) -> Bins:
        """Of the finite values, from the smallest to the largest."""
        low, high = (self.stats.min, self.stats.max) if self.stats.finite else (0.0, 1.0)
        if low == high:
            margin = max(0.5, abs(low) * 2**-20)
            low, high = low - margin, high + margin
        # Halved only where the width would overflow.
        unit = 1 if math.isfinite(high - low) else 2
        edges = np.linspace(low / unit, high / unit, bins + 1) * unit
        counts = np.zeros(bins, np.int64)
        for values, repeat in self._chunks():
            counts += np.histogram(values, edges)[0] * repeat
        return Bins(counts, edges)

    def median(self) -> float:
        """The lower middle of the finite values. Only those in its histogram bin are held."""
        if not self.stats.finite:
            return math.nan
        rank = (self.stats.finite - 1) // 2
        counts, edges = self.histogram(_MEDIAN_BINS)
        at = int(np.searchsorted(counts.cumsum(), rank, side="right"))
        low, high = edges[at : at + 2]
        found = [
            (inside, times * repeat)
            for values, repeat in self._chunks()
            for inside, times in [
                np.unique(values[(values >= low) & (values <= high)], return_counts=True)
            ]
        ]
        candidates, weights = map(np.concatenate, zip(*found, strict=True))
        order = candidates.argsort()
        place = np.searchsorted(weights[order].cumsum(), rank - counts[:at].sum(), side="right")
        return float(candidates[order[place]])

    def _chunks(self) -> Iterator[tuple[NDArray[np.float64], int]]:
        """Each with the number of times that its values occur."""
        for tensor in self._tensors:
            with plain_ops():
                found = elements(tensor)
                if isinstance(found, Unmeasured):
                    continue
                chunks = found.chunks()
            while True:
                with plain_ops():  # which must not stay on while the caller has the chunk
                    if (chunk := next(chunks, None)) is None:
                        break
                    values = chunk[0].cpu().double().numpy()
                yield values, chunk[1]
            if found.implicit_zeros:
                yield np.zeros(1), found.implicit_zeros
