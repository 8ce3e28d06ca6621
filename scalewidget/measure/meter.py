"""Chooses how to measure each tensor, and puts the pieces back together.

An ordinary CPU tensor goes straight to a kernel. Any other is reduced to plain tensors and cut
into chunks, and each chunk goes to a kernel if it is on the CPU, and to torch ops if not.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.stats import Stats, merge
from . import lns, portable
from .adapters import elements
from .chunks import NATIVE
from .cpu import calls
from .norms import ABSENT, Norms, NormSums
from .results import Pending, Unmeasured
from .spans import span_of, whole_spans
from .torch_private import no_torch_function, plain_ops
from .transfers import Transfers

_C_TYPES = {
    NATIVE.index(torch.float32): ctypes.c_float,
    NATIVE.index(torch.float64): ctypes.c_double,
}


class Meter:
    """Measures tensors as they are now. Results on a device become ready at `resolve()`.

    It keeps no tensor alive, and any thread may call it. `portable` makes it treat the CPU as it
    does every other device.
    """

    def __init__(self, *, portable: bool = False) -> None:
        self._kernels = not portable
        self._transfers = Transfers()
        self._spare: dict[str, calls.RepeatedNorms] = {}

    def stats(self, tensor: Tensor) -> Pending[Stats | Unmeasured]:
        if lns.known:
            tensor = lns.real(tensor)
        stats = self._kernel_stats(tensor)
        if stats is not None:
            return Pending(stats)
        parts, repeats = [], []
        with plain_ops():
            try:
                found = elements(tensor)
                if isinstance(found, Unmeasured):
                    return Pending(found)
                for chunk, repeat in found.chunks():
                    parts.append(self._kernel_stats(chunk) or portable.stats(chunk))
                    repeats.append(repeat)
            except RuntimeError as error:  # no memory left, or an op the dtype or device lacks
                cause = str(error).partition("\n")[0].partition(". ")[0]
                return Pending(Unmeasured(f"torch could not read it: {cause[:120]}."))
        return self._transfers.combine(parts, partial(_merged, repeats, found.implicit_zeros))

    def norms(self, tensors: Sequence[Tensor | None]) -> Pending[Norms]:
        """The L2 norm of each. `ABSENT` stands for None, and for what can't be measured."""
        if lns.known:
            tensors = list(map(lns.real, tensors))
        if self._kernels and (values := self._usual_norms(tensors)) is not None:
            return Pending(values)
        values, others = self._kernel_norms(tensors)
        odd = []
        for index in others:
            tensor = tensors[index]
            if tensor is None:
                values[index] = ABSENT
            else:
                odd.append((index, tensor))
        if not odd:
            return Pending(values)
        sums = self.norm_sums(values)
        with plain_ops():
            for index, tensor in odd:
                sums.add_tensor(index, tensor)
            return sums.finish()

    def norm_sums(self, values: Norms) -> NormSums:
        """For norms that come chunk by chunk."""
        return NormSums(values, self._transfers, kernels=self._kernels)

    def scalar(self, tensor: Tensor) -> Pending[float]:
        """The value of a one-element tensor, or NaN if it can't be read."""
        tensor = lns.real(lns.codes(tensor))
        with no_torch_function():
            span = span_of(tensor) if self._kernels else None
        if span is not None and span[1] == 1 and span[2] in _C_TYPES:
            return Pending(_C_TYPES[span[2]].from_address(span[0]).value)
        with plain_ops():
            if tensor.numel() != 1:
                raise ValueError(f"Expected a tensor with one element, not {tensor.numel()}.")
            found = elements(tensor, any_dtype=True)
            if isinstance(found, Unmeasured):
                return Pending(math.nan)
            parts = [
                chunk.item() if self._kernels and chunk.is_cpu else portable.scalar(chunk)
                for chunk, _ in found.chunks()
            ]
        return self._transfers.combine(parts, math.fsum)

    def resolve(self) -> None:
        """Makes every outstanding result ready, with one copy to the host for each device."""
        self._transfers.resolve()

    def _kernel_stats(self, tensor: Tensor) -> Stats | None:
        with no_torch_function():
            span = span_of(tensor) if self._kernels else None
        return None if span is None else calls.stats(span)

    def _usual_norms(self, tensors: Sequence[Tensor | None]) -> Norms | None:
        with no_torch_function():
            columns = whole_spans(tensors)
        if columns is None:
            return None
        job = self._spare.pop("job", None)  # so that no other thread can use it meanwhile
        if job is None or job.shape != columns[1:]:
            job = calls.RepeatedNorms(*columns[1:])
        values = job(columns[0])
        self._spare["job"] = job
        return values

    def _kernel_norms(self, tensors: Sequence[Tensor | None]) -> tuple[Norms, Sequence[int]]:
        """All the ordinary CPU tensors' norms in one call, and the indices of the others."""
        if self._kernels:
            entries: list[int] = []
            others = []
            with no_torch_function():
                for index, tensor in enumerate(tensors):
                    span = None if tensor is None else span_of(tensor)
                    if span is None:
                        others.append(index)
                    entries += calls.EMPTY_ENTRY if span is None else (*span, 0)
            values = calls.norms(entries) if len(others) < len(tensors) else None
            if values is not None:
                return values, others
        return np.zeros(len(tensors)), range(len(tensors))


def _merged(repeats: list[int], zeros: int, parts: list[Stats]) -> Stats | Unmeasured:
    parts = [_repeated(part, times) for part, times in zip(parts, repeats, strict=True)]
    if zeros:
        parts.append(Stats(zeros, zeros, mean=0.0, mean_abs=0.0, spread=0.0, min=0.0, max=0.0))
    return merge(parts)


def _repeated(stats: Stats, times: int) -> Stats:
    if times == 1:
        return stats
    counts = ("numel", "zeros", "nans", "infs", "exp_counts")
    return replace(stats, **{name: getattr(stats, name) * times for name in counts})
