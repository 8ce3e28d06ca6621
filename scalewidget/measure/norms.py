"""Gathers the norms of a list of tensors from those of their chunks."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import portable
from .adapters import elements
from .cpu import calls
from .results import Pending, Unmeasured
from .spans import address_of, span_of
from .transfers import Parcel, Transfers

#: In place of a norm that is missing. No norm is negative.
ABSENT = -1.0

Norms = NDArray[np.float64]

#: Devices on which torch takes many norms in one launch, converting as it reads.
_BATCHING_DEVICES = ("cuda",)


class NormSums:
    """One result in the making, on top of `values`. Use it under `plain_ops`, and `finish` it."""

    def __init__(self, values: Norms, transfers: Transfers, *, kernels: bool) -> None:
        self._values = values
        self._transfers = transfers
        self._kernels = kernels
        self._parts: list[list[float] | Parcel[list[float]]] = []
        #: For each norm in the parts, its place in `values` and how often its chunk occurs.
        self._places: list[tuple[int, int]] = []
        self._batches: dict[object, dict[int, Tensor]] = defaultdict(dict)

    def add_tensor(self, index: int, tensor: Tensor) -> None:
        if _can_batch(tensor):
            self._batches[tensor.device, tensor.dtype][index] = tensor
            return
        try:
            found = elements(tensor)
            if isinstance(found, Unmeasured):
                self.drop(index)
                return
            for chunk, repeat in found.chunks():
                self.add_chunk(index, chunk, repeat=repeat)
        except RuntimeError:  # no memory left, or an op that the dtype or the device lacks
            self.drop(index)

    def add_chunk(
        self, index: int, chunk: Tensor, minus: Tensor | None = None, *, repeat: int = 1
    ) -> None:
        """Both chunks are flat, and alike in size and dtype."""
        span = span_of(chunk) if self._kernels else None
        norms = span and calls.norms([*span, 0 if minus is None else address_of(minus)])
        self._parts.append(portable.norm(chunk, minus) if norms is None else norms.tolist())
        self._places.append((index, repeat))

    def drop(self, index: int) -> None:
        self._values[index] = ABSENT

    def finish(self) -> Pending[Norms]:
        while self._batches:
            _, batch = self._batches.popitem()
            self._parts.append(portable.batched_norms(list(batch.values())))
            self._places += [(index, 1) for index in batch]
        return self._transfers.combine(self._parts, self._added)

    def _added(self, parts: list[list[float]]) -> Norms:
        totals: list[float] = self._values.tolist()
        for (index, repeat), norm in zip(self._places, chain(*parts), strict=True):
            if totals[index] != ABSENT:
                both = totals[index], norm * math.sqrt(repeat)
                # hypot would let an infinity hide a NaN.
                totals[index] = math.nan if math.isnan(sum(both)) else math.hypot(*both)
        return np.array(totals)


def _can_batch(tensor: Tensor) -> bool:
    return (
        tensor.device.type in _BATCHING_DEVICES
        and tensor.dtype != torch.float64
        and span_of(tensor, any_device=True) is not None
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )
