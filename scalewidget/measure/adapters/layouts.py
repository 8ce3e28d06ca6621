"""torch's own odd tensors: sparse, nested, MKL-DNN, quantised, and autograd's symbolic zeros.

Sparse tensors count their implicit zeros. Nested ones have no padding to count.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...torch_api.tensors import is_symbolic_zero
from ..memory import is_backed
from ..results import Unmeasured
from .parts import FREED, Elements


def elements(tensor: Tensor) -> Elements | Unmeasured | None:
    if is_symbolic_zero(tensor):
        return Elements([], tensor.numel())
    if tensor.is_nested:
        return Elements(list(tensor.detach().unbind()))
    if tensor.is_mkldnn:
        return Elements([tensor.to_dense()])
    if tensor.layout != torch.strided:
        values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        return Elements([values], tensor.numel() - values.numel())
    if tensor.is_quantized:
        return Elements([tensor.dequantize()]) if is_backed(tensor) else FREED
    return None


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_nested and tensor.layout == torch.strided:
        return tuple(_regular_size(tensor, dim) for dim in range(tensor.dim()))
    return tuple(size if isinstance(size, int) else -1 for size in tensor.shape)


def _regular_size(nested: Tensor, dim: int) -> int:
    try:
        return nested.size(dim)
    except RuntimeError:
        return -1
