"""Parameters whose own memory is not their values: packed weights, or stubs whose shard lies
elsewhere.

The file that knows the library declares each such parameter here. While none is declared, this
costs one look at an empty dict.
"""

from __future__ import annotations

import weakref
from functools import partial

import torch
from torch import Tensor

from ...data.records import Shard
from ...torch_api.tensors import address_of, base_of, version_of
from ...torch_api.unseen import plain_ops
from ..results import Unmeasured
from .parts import Elements


class Storage:
    """How one parameter is stored. It must not hold the parameter, which each method is given."""

    _lengths: tuple[object, Tensor] | None = None

    def values(self, parameter: Tensor) -> Tensor | Unmeasured:
        """The values that this process holds, as a plain tensor of any shape."""
        raise NotImplementedError

    def shape(self, parameter: Tensor) -> tuple[int, ...]:
        """That of the whole weight."""
        return tuple(parameter.shape)

    def dtype(self, parameter: Tensor) -> str:
        return str(parameter.dtype).removeprefix("torch.")

    def shard(self, parameter: Tensor) -> Shard:
        return Shard(0, 1)

    def is_constant(self, parameter: Tensor) -> bool:
        """Whether it is packed, and is not trained. Only a write through torch then changes it."""
        return False

    def with_same_norm(self, parameter: Tensor) -> Tensor:
        """A small tensor with the norm of a constant weight, so that no step need decode it."""
        with plain_ops():
            if not self.is_constant(parameter) or parameter.is_meta:
                return parameter
            state = address_of(parameter), version_of(parameter)
            if self._lengths is None or self._lengths[0] != state:
                if isinstance(values := self.values(parameter), Unmeasured):
                    return parameter
                self._lengths = state, torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32)
            return self._lengths[1]


#: By the id of each live parameter: what removes the entry when it dies, and its storage.
known: dict[int, tuple[weakref.ref[Tensor], Storage]] = {}


def declare(parameter: Tensor, storage: Storage) -> None:
    if id(parameter) not in known:
        known[id(parameter)] = weakref.ref(parameter, partial(known.pop, id(parameter))), storage


def storage_of(tensor: Tensor) -> Storage | None:
    entry = known.get(id(tensor))
    return None if entry is None else entry[1]


def holds_numbers(tensor: Tensor) -> bool | None:
    """A declared parameter does, and a view of packed bytes doesn't, whatever their dtypes say."""
    if id(tensor) in known:
        return True
    base = base_of(tensor)
    packed = base is not None and (storage := storage_of(base)) and storage.is_constant(base)
    return False if packed else None


def for_norm(tensor: Tensor) -> Tensor:
    try:
        return tensor if (storage := storage_of(tensor)) is None else storage.with_same_norm(tensor)
    except RuntimeError:  # no memory to decode it in, which measuring it will report
        return tensor


def elements(tensor: Tensor) -> Elements | Unmeasured | None:
    if (storage := storage_of(tensor)) is None:
        return None
    values = storage.values(tensor)
    return values if isinstance(values, Unmeasured) else Elements([values])
