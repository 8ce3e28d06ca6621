"""bitsandbytes' 4-bit and 8-bit weights, measured as the values that they stand for."""

from __future__ import annotations

import copy
import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...measure import Unmeasured
from ...measure.adapters import stored
from ...measure.adapters.parts import FREED
from ...measure.memory import is_backed
from ...torch_api.tensors import base_of
from .library import Library, WholeOp

_NO_SCALES = Unmeasured("It is quantised, and the scales that decode it could not be found.")
_PART = Unmeasured("It is a part of a quantised weight, which can only be decoded whole.")


class BitsAndBytes(Library):
    package = "bitsandbytes.nn"
    movers = ("bitsandbytes.functional",)

    def adopt(self, modules: Sequence[nn.Module]) -> bool:
        kinds, found = sys.modules[self.package], False
        for module in modules:
            for weight in module.parameters(recurse=False):
                if isinstance(weight, kinds.Params4bit):
                    stored.declare(weight, _FourBit())
                elif isinstance(weight, kinds.Int8Params):
                    stored.declare(weight, _EightBit(module))
                else:
                    continue
                found = True
        return found

    def whole_ops(self) -> Sequence[WholeOp]:
        package = sys.modules["bitsandbytes"]
        return [
            WholeOp(package, "matmul_4bit", "matmul_4bit", _operands),
            WholeOp(package, "matmul", "matmul_8bit", _operands),
        ]


def _operands(A: Tensor, B: Tensor, *others: Any, bias: Any = None, **options: Any) -> tuple:
    """Older releases pass the weight's transpose."""
    base = base_of(B)
    return A, base if base is not None and stored.storage_of(base) else B, bias


class _FourBit(stored.Storage):
    """Two codes to a byte. A weight holds plain values until it is first moved to a device."""

    def values(self, parameter: Any) -> Tensor | Unmeasured:
        packed, state = parameter.data, parameter.quant_state
        if packed.is_meta:
            return packed
        if not is_backed(packed):
            return FREED
        if state is None:
            plain = packed.is_floating_point() and not parameter.bnb_quantized
            return packed if plain else _NO_SCALES
        if 2 * packed.nbytes < math.prod(state.shape):
            return _PART
        functions = sys.modules["bitsandbytes.functional"]
        if getattr(state, "packing_format_for_cpu", False):  # laid out anew for AVX-512
            state = copy.copy(state)  # which the next call changes
            state.original_nested = False
            packed, state = functions._convert_weight_packed_for_cpu_inverse(packed, state)
            state.absmax = state.absmax.T.flatten().float()
        return functions.dequantize_4bit(packed, state)

    def shape(self, parameter: Any) -> tuple[int, ...]:
        return tuple((parameter if parameter.quant_state is None else parameter.quant_state).shape)

    def dtype(self, parameter: Any) -> str:
        return super().dtype(parameter) if parameter.quant_state is None else parameter.quant_type

    def is_constant(self, parameter: Any) -> bool:
        return parameter.quant_state is not None


class _EightBit(stored.Storage):
    """Each row is scaled so that its largest magnitude is 127."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def values(self, parameter: Any) -> Tensor | Unmeasured:
        codes = parameter.data
        if codes.dtype != torch.int8 or codes.is_meta:
            return codes
        scales = parameter.SCB
        if scales is None:  # the first forward pass moves them to the module
            scales = getattr(getattr(self._module(), "state", None), "SCB", None)
        if scales is None or scales.is_meta:
            return _NO_SCALES
        if not is_backed(codes):
            return FREED
        return codes * (scales.to(codes.device, torch.float32)[:, None] / 127)

    def is_constant(self, parameter: Tensor) -> bool:
        return parameter.dtype == torch.int8
