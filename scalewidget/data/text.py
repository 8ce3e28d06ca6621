"""Keeps lone surrogates out of a run.

Python puts them in a string that it makes from an undecodable file name. UTF-8 has no such
characters, so Arrow, pandas, JSON readers and TensorBoard all refuse them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from .layout import Layout
from .records import Scalar, Vector
from .trace import Trace

_T = TypeVar("_T")

#: Encoding is a quick way to look at every string in a record. It passes over arrays.
_encode = msgspec.msgpack.Encoder(
    enc_hook=lambda v: dict(v) if isinstance(v, Mapping) else 0
).encode


def printable(value: _T) -> _T:
    r"""A record or a string, with each lone surrogate in it spelt out, as in `caf\udce9`."""
    if isinstance(value, Scalar) and value.metric.isascii():  # these two come at every step
        return value
    if isinstance(value, Vector) and value.metric.isascii() and value.layout.is_ascii:
        return value
    try:
        _encode(dataclasses.replace(value, fwd=(), bwd=()) if isinstance(value, Trace) else value)
    except (UnicodeEncodeError, OverflowError):
        return _spelt_out(value)
    return value


@functools.lru_cache(maxsize=16)
def _spelt_out_layout(layout: Layout) -> Layout:
    """The same object at every step, so that it works out its modules once."""
    return Layout(_spelt_out(layout.names), _spelt_out(layout.aliases))


def _spelt_out(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, Layout):
        return _spelt_out_layout(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_spelt_out, value))
    if isinstance(value, Mapping):
        return {_spelt_out(key): _spelt_out(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        fields = {f.name: _spelt_out(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)  # type: ignore[type-var]
    return value
