"""The layout of a full exponent histogram, which both measuring paths count into.

Bin 0 is for zeros. Then comes one bin for each binary exponent, from that of the smallest
subnormal up, then one for infinities and one for NaNs.
"""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    """An IEEE 754 binary format."""

    bits: int
    mantissa: int

    @property
    def bias(self) -> int:
        return (1 << (self.bits - self.mantissa - 2)) - 1

    @property
    def magnitude_mask(self) -> int:
        return (1 << (self.bits - 1)) - 1

    @property
    def infinity(self) -> int:
        """Its bit pattern. Finite magnitudes are below it, and NaNs above."""
        return (2 * self.bias + 1) << self.mantissa

    @property
    def bins(self) -> int:
        return self.mantissa + 2 * self.bias + 3

    def exponent_of(self, bin: int) -> int:
        return bin - self.mantissa - self.bias


SINGLE = Format(32, 23)
DOUBLE = Format(64, 52)
