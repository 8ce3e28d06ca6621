"""Floating-point formats, and how much of a tensor would fit in one.

Shares come from the histogram of binary exponents. Rounding puts every limit inside a bin, so a
share is an estimate between two bounds, and really casting the tensor always falls within them.

The browser repeats `fit` and `loss_scales` in `js/state/fit.ts`, since a format can be chosen while
the kernel is busy. `tests/views/test_agreement.py` holds the two to the same answers.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

from .stats import Stats, merge
from .words import suggestion

#: A loss scale fits if nothing overflows, and at most this share of non-zero values is flushed.
TOLERATED_FLUSH = 0.01


class Format(NamedTuple):
    name: str
    #: Its name on screen.
    label: str
    max: float
    #: The exponent of the smallest normal number.
    min_exponent: int
    mantissa_bits: int

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest_subnormal(self) -> float:
        return 2.0 ** (self.min_exponent - self.mantissa_bits)

    @property
    def roundoff(self) -> float:
        """A change smaller than this share of a value may be rounded away."""
        return 2.0 ** -(self.mantissa_bits + 1)

    @property
    def overflows_at(self) -> float:
        """Half a step past the largest value: beyond it, rounding leaves the format."""
        return self.max + math.ldexp(self.roundoff, math.frexp(self.max)[1] - 1)


#: By torch's names for them, widest first. The browser is sent this table.
FORMATS = {
    fmt.name: fmt
    for fmt in (
        Format("float64", "float64", sys.float_info.max, -1022, 52),
        Format("float32", "float32", (2 - 2**-23) * 2.0**127, -126, 23),
        Format("bfloat16", "bfloat16", (2 - 2**-7) * 2.0**127, -126, 7),
        Format("float16", "float16", 65504, -14, 10),
        Format("float8_e5m2", "FP8 E5M2", 57344, -14, 2),
        Format("float8_e5m2fnuz", "FP8 E5M2 fnuz", 57344, -15, 2),
        Format("float8_e4m3fn", "FP8 E4M3", 448, -6, 3),
        Format("float8_e4m3fnuz", "FP8 E4M3 fnuz", 240, -7, 3),
        Format("float4_e2m1fn", "FP4 E2M1", 6, 0, 1),
    )
}
_ALIASES = {
    **{"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"},
    **dict.fromkeys(("e5m2", "fp8_e5m2"), "float8_e5m2"),
    **dict.fromkeys(("e4m3", "fp8_e4m3", "float8_e4m3"), "float8_e4m3fn"),
    **dict.fromkeys(("fp4", "e2m1", "float4", "float4_e2m1fn_x2"), "float4_e2m1fn"),
}


def format_named(fmt: object) -> Format:
    """Takes a name or a torch dtype."""
    name = str(fmt).lower().removeprefix("torch.")
    if found := FORMATS.get(_ALIASES.get(name, name)):
        return found
    raise ValueError(
        f"{fmt!r:.60} is not a known number format.{suggestion(name[:60], FORMATS)} "
        f"The formats are {', '.join(FORMATS)}."
    )


class Share(NamedTuple):
    """Of all a tensor's elements. The estimate takes values as evenly spread within a bin."""

    estimate: float
    low: float
    high: float


class Fit(NamedTuple):
    """What a cast would do to the finite, non-zero elements."""

    overflow: Share
    subnormal: Share
    flush: Share


def fit(stats: Stats, fmt: Format, scale: float = 1.0) -> Fit:
    """How the tensor would fare after multiplying it by `scale`."""
    held = stats.divided_by(1 / scale) if 0 < scale < math.inf else stats
    nonzero = stats.finite - stats.zeros
    flushed = _below(held, fmt.smallest_subnormal / 2)
    small = _below(held, fmt.smallest_normal - fmt.smallest_subnormal / 2)
    inside = _below(held, fmt.overflows_at)

    def share(estimate: float, low: float, high: float) -> Share:
        return Share(*(max(count, 0) / (stats.numel or 1) for count in (estimate, low, high)))

    return Fit(
        share(nonzero - inside.estimate, nonzero - inside.high, nonzero - inside.low),
        share(
            small.estimate - flushed.estimate, small.low - flushed.high, small.high - flushed.low
        ),
        share(*flushed),
    )


def _below(stats: Stats, limit: float) -> Share:
    """Counts the non-zero magnitudes below the limit. One that equals it may go either way."""
    counts, least, most = stats.exp_counts, stats.abs_min_nonzero, stats.abs_max
    if not len(counts) or least > limit:
        return Share(0, 0, 0)
    exponent = math.frexp(limit)[1] - 1
    at = max(exponent - stats.exp_low, 0)
    if most < limit or at >= len(counts):
        return Share(*[int(counts.sum())] * 3)
    under, within = int(counts[:at].sum()), int(counts[at])
    start, end = max(2.0**exponent, least), min(2.0 ** (exponent + 1), most)
    # The extremes are known to lie on their sides of the limit.
    low, high = max(under, least < limit), min(under + within, int(counts.sum()) - (most > limit))
    part = (limit - start) / (end - start) if end > start else 1
    return Share(min(max(under + within * part, low), high), low, high)


def loss_scales(gradients: Iterable[Stats], fmt: Format) -> tuple[float, float] | None:
    """The least and greatest power of two that fit these unscaled gradients into the format.

    The least is above the greatest if no scale fits. None if there is no non-zero gradient.
    """
    total = merge(gradients)
    if not len(total.exp_counts):
        return None
    counts = total.exp_counts.cumsum()
    first_kept = total.exp_low + int((counts <= TOLERATED_FLUSH * counts[-1]).sum())
    least = fmt.min_exponent - fmt.mantissa_bits - first_kept
    greatest = math.floor(math.log2(fmt.max) - math.log2(total.abs_max))
    return 2.0 ** min(least, 1023), 2.0 ** min(greatest, 1023)
