"""Measures chunks with ordinary torch ops, on any device, without waiting for it.

Each method reduces a flat chunk to a `Parcel`: a few words that stay on the device, and the
function that reads them once they are on the host. Nothing here needs float64 unless the
chunk is float64: values are divided by a power of two near their largest, so squares can neither
overflow nor vanish, and the spread is summed about the mean, so it can't cancel.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...data.stats import Stats
from ..bins import DOUBLE, SINGLE, Format
from ..transfers import Parcel
from .protocol import Backend

_TYPES = {SINGLE: (torch.float32, torch.int32), DOUBLE: (torch.float64, torch.int64)}
#: Separate histograms for one chunk. With one, a GPU's threads would queue for a few counters.
_DEVICE_LANES = 256
_CPU_LANES = 1


class Portable(Backend):
    reads_whole = False

    def stats(self, chunk: Tensor) -> Parcel[Stats]:
        form, x = _working_copy(chunk)
        real, integer = _TYPES[form]
        magnitude = x.view(integer) & form.magnitude_mask
        counts = _count_bins(magnitude, form)
        finite = magnitude < form.infinity
        low = x.where(finite, math.inf).amin()
        high = x.where(finite, -math.inf).amax()
        least = magnitude.where(magnitude > 0, form.infinity).amin().view(real)
        unit = _unit(torch.maximum(low.abs(), high.abs()), form)
        scaled = x.where(finite, 0).div_(unit)
        pivot = (scaled.sum() / counts[:-2].sum()).clamp(low / unit, high / unit)
        abs_sum = scaled.abs().sum()
        offsets = scaled.sub_(pivot).where(finite, 0)
        sums = (abs_sum, offsets.sum(), offsets.square_().sum())
        moments = torch.stack([low, high, least, unit, pivot, *sums])
        return Parcel(torch.cat([counts, moments.view(torch.int32)]), partial(_read_stats, form))

    def norm(self, chunk: Tensor, minus: Tensor | None = None) -> Parcel[list[float]]:
        form, x = _working_copy(chunk)
        if minus is not None:
            x = x - minus
        unit = _unit(x.abs().amax(), form)
        words = torch.stack([unit, (x / unit).square_().sum()]).view(torch.int32)
        return Parcel(words, partial(_read_norm, form))

    def scalar(self, chunk: Tensor) -> Parcel[float]:
        form, x = _working_copy(chunk)
        words = x.clone(memory_format=torch.contiguous_format).view(torch.int32)
        return Parcel(words, lambda words: reals(form, words)[0])


def _count_bins(magnitude: Tensor, form: Format) -> Tensor:
    real, integer = _TYPES[form]
    field = magnitude >> form.mantissa
    # A subnormal's bits, converted as an integer, have the exponent of its leading one.
    leading = (magnitude.to(real).view(integer) >> form.mantissa).sub_(form.bias - 1).clamp_(min=0)
    bins = (field + form.mantissa).where(field > 0, leading).add_(magnitude > form.infinity).long()
    lanes = _CPU_LANES if bins.is_cpu else _DEVICE_LANES
    whole = len(bins) - len(bins) % lanes
    counts = bins.new_zeros((lanes, form.bins), dtype=torch.int32)
    one = counts.new_ones(())
    for part in bins[:whole].view(lanes, whole // lanes), bins[whole:].unsqueeze(0):
        if part.numel():
            counts.scatter_add_(1, part, one.expand(part.shape))
    return counts.sum(0, dtype=torch.int32)


def _read_stats(form: Format, words: NDArray[np.int32]) -> Stats:
    counts = words[: form.bins].astype(np.int64)
    zeros, infs, nans = counts[[0, -2, -1]].tolist()
    numel = int(counts.sum())
    n = numel - infs - nans
    if not n:
        return Stats(numel, zeros, nans, infs)
    if n == zeros:
        return Stats(numel, zeros, nans, infs, 0.0, 0.0, 0.0, 0.0, 0.0)
    low, high, least, unit, pivot, abs_sum, offset, squares = reals(form, words[form.bins :])
    first, last = (np.flatnonzero(counts[1:-2])[[0, -1]] + 1).tolist()
    largest = max(-low, high)
    return Stats(
        numel,
        zeros,
        nans,
        infs,
        mean=min(max((pivot + offset / n) * unit, low), high),
        mean_abs=min(abs_sum / n * unit, largest),
        spread=min(math.sqrt(max(squares / n - (offset / n) ** 2, 0.0)) * unit, largest),
        min=low,
        max=high,
        abs_min_nonzero=least,
        exp_low=form.exponent_of(first),
        exp_counts=counts[first : last + 1].copy(),
    )


def _read_norm(form: Format, words: NDArray[np.int32]) -> list[float]:
    unit, squares = reals(form, words)
    return [unit * math.sqrt(squares)]


def _working_copy(chunk: Tensor) -> tuple[Format, Tensor]:
    return (DOUBLE, chunk) if chunk.dtype == torch.float64 else (SINGLE, chunk.float())


def _unit(largest: Tensor, form: Format) -> Tensor:
    """The power of two at or below `largest`, kept normal and with a normal reciprocal."""
    real, integer = _TYPES[form]
    power = largest.view(integer) & form.infinity
    return power.clamp(1 << form.mantissa, form.infinity - (2 << form.mantissa)).view(real)


def reals(form: Format, words: NDArray[np.int32]) -> list[float]:
    return words.view(f"f{form.bits // 8}").tolist()
