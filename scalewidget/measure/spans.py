"""Recognises the ordinary tensor, whose values simply fill a stretch of memory, in a microsecond.

Memory is reached by address, because `.numpy()` would fix the size of a tensor's storage for good.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .chunks import NATIVE

#: Address, numel, and the dtype's index in `NATIVE`. It is valid only while its tensor lives.
Span = tuple[int, int, int]

_KINDS = {dtype: (kind, dtype.itemsize) for kind, dtype in enumerate(NATIVE)}
_PLAIN = frozenset({Tensor, Parameter})
_on_cpu = attrgetter("is_cpu")
#: The plain `data_ptr` would give a copy-on-write tensor memory of its own.
address_of = Tensor.const_data_ptr  # type: ignore[attr-defined]


def span_of(tensor: Tensor, any_device: bool = False) -> Span | None:
    """None for anything odd or, by default, not on the CPU. `no_torch_function` hides it fully."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        return None
    try:
        if not (tensor.is_cpu or any_device) or tensor.is_nested or tensor.is_neg():
            return None
        kind, size = _KINDS[tensor.dtype]
        address, numel, skipped = address_of(tensor), tensor.numel(), tensor.storage_offset()
        if (
            address > skipped * size
            and (skipped + numel) * size <= tensor.untyped_storage().nbytes()
            and (tensor.is_contiguous() or _is_permuted(tensor))
        ):
            return address, numel, kind
    except (KeyError, RuntimeError):  # another dtype, or a kind of tensor that has no storage
        pass
    return None


def whole_spans(tensors: Sequence[Any]) -> tuple[list[int], list[int], list[int]] | None:
    """The addresses, numels and kinds of a model's usual weights or gradients, else None.

    This runs three times in every step, so it asks each question of all the tensors at once, and
    takes only contiguous tensors that start their storage. Their sign may be wrong.
    """
    try:
        if (
            tensors
            and _PLAIN.issuperset(map(type, tensors))
            and all(map(_on_cpu, tensors))
            and all(map(Tensor.is_contiguous, tensors))
            and not any(map(Tensor.storage_offset, tensors))
            and all(addresses := list(map(address_of, tensors)))  # 0 once a storage is freed
        ):
            kinds = [_KINDS[tensor.dtype][0] for tensor in tensors]
            return addresses, list(map(Tensor.numel, tensors)), kinds
    except (KeyError, RuntimeError):
        pass
    return None


def _is_permuted(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
