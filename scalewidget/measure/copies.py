"""Keeps the weights from before an optimizer step, to measure how far the step moved them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..data.records import ABSENT
from .meter import Meter, Norms
from .results import Pending
from .torch_private import plain_ops


class WeightCopies:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._copies: dict[int, Tensor] = {}
        self.partial = False

    def take(self, params: Sequence[Tensor | None]) -> None:
        with plain_ops():
            self._copies = {i: p.clone() for i, p in enumerate(params) if p is not None}

    def distances(self, params: Sequence[Tensor | None]) -> Pending[Norms]:
        values = np.full(len(params), ABSENT)
        copies, self._copies = self._copies, {}
        with plain_ops():
            pairs = [
                (i, p, copies[i]) for i, p in enumerate(params) if p is not None and i in copies
            ]
            values[[i for i, _, _ in pairs]] = 0
            return self._meter.distances(values, pairs)

    def close(self) -> None:
        self._copies = {}
