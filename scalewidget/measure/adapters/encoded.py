"""Plain tensors that hold codes for other numbers, and whose gradients do too.

Nothing about such a tensor tells it from any other. So its adapter declares it when it is first
seen, and it is decoded when it is measured. While none is known, that costs one dict lookup.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Protocol

from torch import Tensor

from ...torch_api.unseen import plain_ops


class Encoding(Protocol):
    @property
    def dtype(self) -> str: ...

    def decode(self, codes: Tensor) -> Tensor: ...

    def encode(self, values: Tensor) -> Tensor: ...


#: By the id of each live tensor of codes: what removes the entry when it dies, and its encoding.
known: dict[int, tuple[weakref.ref[Tensor], Encoding]] = {}


def declare(tensor: Tensor, encoding: Encoding | None) -> Tensor:
    if encoding is not None and id(tensor) not in known:
        known[id(tensor)] = weakref.ref(tensor, partial(known.pop, id(tensor))), encoding
    return tensor


def encoding_of(tensor: Tensor | None) -> Encoding | None:
    entry = known.get(id(tensor))
    return None if entry is None else entry[1]


def real(tensor: Tensor, encoding: Encoding | None = None) -> Tensor:
    """The numbers that a tensor stands for, by default in its declared encoding."""
    if (encoding := encoding or encoding_of(tensor)) is None:
        return tensor
    with plain_ops():
        return encoding.decode(tensor)


def encoded_like(values: Tensor, like: Tensor) -> Tensor:
    if (encoding := encoding_of(like)) is None:
        return values
    with plain_ops():
        return encoding.encode(values)
