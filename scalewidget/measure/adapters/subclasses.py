"""Subclasses that define their own ops, such as jagged tensors and torchao's quantised weights.

Each is measured as the real numbers that it stands for. Only it knows its encoding, so it is
decoded whole.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...torch_api.tensors import overrides_dispatch
from ...torch_api.unseen import subclass_ops
from ..memory import PLAIN, is_backed
from ..results import Unmeasured
from .parts import FREED, Elements


def elements(tensor: Tensor) -> Elements | Unmeasured | None:
    if not overrides_dispatch(tensor):
        return None
    if not all(map(is_backed, inner_tensors(tensor))):
        return FREED
    with subclass_ops():
        parts = _jagged_parts(tensor) if tensor.is_nested else _decoded(tensor)
    if parts is None or any(part.is_meta for part in parts):
        return Unmeasured(f"{type(tensor).__name__} does not give up its values.")
    return Elements(parts)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors in which it keeps its values."""
    found = []
    for held in getattr(tensor, "__dict__", {}).values():
        if type(held) in PLAIN and held.layout == torch.strided and not held.is_nested:
            found.append(held)
        elif isinstance(held, Tensor) and held is not tensor and overrides_dispatch(held):
            found += inner_tensors(held)
    return found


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
    return None if overrides_dispatch(plain) else [plain]
