"""Reduces every kind of tensor to plain strided ones, or says why it has no values to read.

- Sparse tensors count their implicit zeros; nested ones have no padding to count.
- A DTensor is its local shard: measuring never starts a collective.
- Quantised tensors and other wrapper subclasses are the real numbers they stand for. Only they
  know their encoding, so these few kinds are decoded whole.
- Complex tensors stay complex here. Their statistics are those of the magnitudes |z|.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from . import lns, torch_private
from .chunks import distinct, flattened, split
from .results import Unmeasured


class Elements(NamedTuple):
    """A tensor's values, in no particular order."""

    parts: list[Tensor]
    implicit_zeros: int = 0

    def chunks(self) -> Iterator[tuple[Tensor, int]]:
        """Flat chunks, each with the number of times that its values occur."""
        for part in self.parts:
            view, repeat = distinct(part)
            for chunk in split(view):
                yield flattened(chunk), repeat


_QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def is_measurable(tensor: Tensor) -> bool:
    """Whether the tensor holds real or complex numbers, as opposed to indices or flags."""
    with torch_private.no_torch_function():
        dtype = tensor.dtype
    return dtype.is_floating_point or dtype.is_complex or dtype in _QUANTISED


def describe(tensor: Tensor) -> tuple[tuple[int, ...], str]:
    """The shape and the dtype's name. A ragged or symbolic dimension is -1."""
    with torch_private.no_torch_function():
        dtype = lns.DTYPE if id(tensor) in lns.known else str(tensor.dtype).removeprefix("torch.")
        try:
            if type(tensor) in (Tensor, Parameter) and not tensor.is_nested:
                return tuple(tensor.shape), dtype
            with torch_private.unobserved():  # a subclass may dispatch even for its shape
                return _odd_shape(tensor), dtype
        except Exception:
            return (), dtype


def _odd_shape(tensor: Tensor) -> tuple[int, ...]:
    if is_lazy(tensor):
        return ()
    if tensor.is_nested and tensor.layout == torch.strided:
        return tuple(_regular_size(tensor, dim) for dim in range(tensor.dim()))
    return tuple(size if isinstance(size, int) else -1 for size in tensor.shape)


def _regular_size(nested: Tensor, dim: int) -> int:
    try:
        return nested.size(dim)
    except RuntimeError:
        return -1


def elements(tensor: Tensor, *, any_dtype: bool = False) -> Elements | Unmeasured:
    """Call this under `plain_ops`. The parts are detached, and share memory where they can."""
    if not (any_dtype or is_measurable(tensor)):
        return Unmeasured("It holds no floating-point values.")
    if is_lazy(tensor):
        return Unmeasured("Not initialised yet.")
    if torch_private.is_transformed(tensor):
        return Unmeasured("Inside a torch.func transform, where values can't be read.")
    if torch_private.overrides_dispatch(tensor):
        return _of_subclass(tensor, any_dtype)
    if tensor.is_meta:
        return Unmeasured("A meta tensor has no values.")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return Unmeasured("A CUDA graph is being recorded, so there are no values yet.")
    if torch_private.is_symbolic_zero(tensor):
        return Elements([], tensor.numel())
    tensor = tensor.detach()
    if tensor.is_nested:
        return Elements(list(tensor.unbind()))
    if tensor.is_mkldnn:
        return Elements([tensor.to_dense()])
    if tensor.layout != torch.strided:
        values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        return Elements([values], tensor.numel() - values.numel())
    if not _is_backed(tensor):
        return Unmeasured("Its memory has been freed.")
    return Elements([tensor.dequantize() if tensor.is_quantized else tensor])


def _is_backed(tensor: Tensor) -> bool:
    """Sharded training shrinks a tensor's storage and leaves its shape alone."""
    if not tensor.numel():
        return True
    held = tensor.untyped_storage().nbytes()
    if tensor.is_quantized:  # some pack several elements into a byte
        return held > 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    return bool(last * tensor.element_size() < held)


def _of_subclass(tensor: Tensor, any_dtype: bool) -> Elements | Unmeasured:
    if torch_private.is_fake_tensor(tensor):
        return Unmeasured("A fake tensor has no values.")
    shard = torch_private.local_shard(tensor)
    if shard is not None:
        return elements(shard, any_dtype=any_dtype)
    with torch_private.subclass_ops():
        parts = _jagged_parts(tensor) if tensor.is_nested else _decoded(tensor)
    if parts is None or any(part.is_meta for part in parts):
        return Unmeasured(f"{type(tensor).__name__} does not give up its values.")
    return Elements([part.detach() for part in parts])


def _jagged_parts(tensor: Tensor) -> list[Tensor]:
    has_holes = tensor.lengths() is not None  # type: ignore[attr-defined]
    return list(tensor.unbind()) if has_holes else [tensor.values()]


def _decoded(tensor: Tensor) -> list[Tensor] | None:
    def copied() -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    own_method = type(tensor).dequantize is not Tensor.dequantize
    try:
        plain = tensor.dequantize() if own_method else copied()
    except Exception:  # a subclass may refuse any op, in any way
        return None
    return None if torch_private.overrides_dispatch(plain) else [plain]
