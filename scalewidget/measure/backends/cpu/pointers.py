"""Raw memory for numba code. Arrays would cost compile time, and reference counts at run time."""

from __future__ import annotations

from typing import Any

from numba import extending, types
from numba.core import cgutils
from numba.cpython.unsafe import numbers

from .vectors import I64

# numba's own hints for these count the typing context, which callers don't pass.
intrinsic: Any = extending.intrinsic
leading_zeros: Any = numbers.leading_zeros


@intrinsic
def pointer(typing_context: Any, base: Any, offset: Any, element: Any) -> Any:
    """A pointer to `element`s, `offset` of them past `base`: an address or another pointer."""
    result = types.CPointer(element.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = builder.bitcast if isinstance(base, types.CPointer) else builder.inttoptr
        return builder.gep(convert(values[0], context.get_value_type(result)), [values[1]])

    return result(base, types.int64, element), generate


@intrinsic(prefer_literal=True)
def on_stack(typing_context: Any, count: Any, element: Any) -> Any:
    """Uninitialised memory that lasts until the calling function returns."""
    result = types.CPointer(element.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = context.get_data_type(element.dtype)
        memory = cgutils.alloca_once(builder, stored, size=count.literal_value)
        memory.align = 64
        return memory

    return result(count, element), generate


@intrinsic
def fetch_add(typing_context: Any, words: Any, index: Any, amount: Any) -> Any:
    """Adds to `words[index]` atomically, and gives what was there before."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), values[2], "acq_rel")

    return types.int64(words, types.int64, types.int64), generate


@intrinsic
def from_bits(typing_context: Any, bits: Any, real: Any) -> Any:
    """The number of type `real` that has these bits, as a float64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        narrow = builder.trunc(values[0], type(I64)(real.dtype.bitwidth))
        number = builder.bitcast(narrow, context.get_value_type(real.dtype))
        return context.cast(builder, number, real.dtype, types.float64)

    return types.float64(types.int64, real), generate
