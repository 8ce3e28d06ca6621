"""xlnstorch's logarithmic numbers, recognised without importing it.

An `LNSTensor` wraps a float64 tensor of packed codes, and autograd runs on the codes. So capture
follows the codes, like any other tensor, and this module remembers which tensors are codes and in
what base. Measuring decodes those. While none is known, that costs one test of an empty dict.

All that depends on xlnstorch's insides is here: see `totals_aside`.
"""

from __future__ import annotations

import gc
import math
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .torch_private import plain_ops

DTYPE = "lns"
_PACKAGE, _SUFFIX = "xlnstorch", "_lns"
#: The code of zero, with its sign bit set. The code of one is 0.
_ZERO = -(2**53) | 1

_T = TypeVar("_T")
_Tensors = TypeVar("_Tensors", bound=Sequence[Tensor | None])

#: By the id of each live tensor of codes: what removes the entry when it dies, and its base.
known: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}


def is_wrapper(value: object) -> bool:
    return type(value).__name__ == "LNSTensor"


def codes(value: Any) -> Any:
    """An `LNSTensor`'s codes, or else the value itself. Codes are known from here on."""
    if is_wrapper(value):
        return _learn(value.lns, value.base)
    if isinstance(value, Tensor) and (total := _total_of(value)) is not None:
        return _learn(value, total.base)
    return value


def base_of(tensor: Tensor | None) -> Tensor | None:
    entry = known.get(id(tensor))
    return None if entry is None else entry[1]


def decoded(tensor: Tensor, base: Tensor | None) -> Tensor:
    """A code p stands for (−1)^(p & 1) · base^(p >> 1). With no base, these are no codes."""
    if base is None:
        return tensor
    with plain_ops():
        packed = tensor.detach().long()
        values = base.to(packed.device).pow(packed >> 1) * (1 - 2 * (packed & 1))
        return values.masked_fill((packed | 1) == _ZERO, 0)


def real(tensor: _T) -> _T:
    """The numbers that a tensor stands for."""
    return decoded(tensor, base_of(tensor)) if isinstance(tensor, Tensor) else tensor  # type: ignore[return-value]


def encoded_like(values: Tensor, like: Tensor) -> Tensor:
    """For values that are not zero."""
    if (base := base_of(like)) is None:
        return values
    with plain_ops():
        return 2 * (values.abs().log() / math.log(base)).round() + (values < 0)


def gradients_of(tensors: Sequence[Tensor], gradients: _Tensors) -> _Tensors:
    """Returns the gradients. Those of codes are codes too, in the same base."""
    for tensor, gradient in zip(tensors, gradients, strict=True) if known else ():
        if gradient is not None and (base := base_of(tensor)) is not None:
            _learn(gradient, base)
    return gradients


def parameter_name(module: nn.Module, name: str, parameter: Tensor) -> str:
    """`weight` for an `LNSModule`'s `weight_lns`, which is known from here on."""
    short = name.removesuffix(_SUFFIX)
    if short == name or not is_wrapper(vars(module).get(short)):
        return name
    _learn(parameter, vars(module)[short].base)
    return short


def named(tensors: Mapping[Any, Any]) -> dict[Any, Any]:
    """A user's names, for codes rather than wrappers, and without `_lns`."""
    found = ((name, codes(value)) for name, value in tensors.items())
    return {(str(n).removesuffix(_SUFFIX) if id(t) in known else n): t for n, t in found}


def rate_of(group: Mapping[str, Any]) -> Any:
    """A parameter group's `lr`, which an LNS optimizer holds as a code."""
    rate = group.get("lr")
    if known and isinstance(rate, Tensor) and isinstance(group.get("base"), Tensor):
        return decoded(rate, group["base"])
    return rate


def own_copy(value: _T) -> _T:
    """A wrapper with the same values and no history. Anything else is returned as it is."""
    if not is_wrapper(value):
        return value
    given: Any = value
    return type(given)(given.lns.detach().clone(), given.base, True, given.requires_grad)


def is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGE)


def is_internal(types: Iterable[type]) -> bool:
    """Whether the op under way is xlnstorch's own arithmetic on codes, rather than an LNS op."""
    if _PACKAGE not in sys.modules or any(kind.__name__ == "LNSTensor" for kind in types):
        return False
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(("torch.", "scalewidget.")):
        frame = frame.f_back
    return frame is not None and is_library(frame)


def intermediates(nodes: Collection[Any]) -> list[Tensor]:
    """The live codes that these autograd nodes made. Only the garbage collector lists them."""
    if not any(map(_makes_codes, nodes)):
        return []
    among = set(nodes)
    live = (found for found in gc.get_objects() if type(found) is Tensor)
    return [codes(t) for t in live if _total_of(t) is not None and t.grad_fn in among]


def bases_by_node(nodes: Sequence[Any], alive: Iterable[Tensor]) -> dict[Any, Tensor | None]:
    """For nodes in execution order. One whose codes are gone has the base of what read them."""
    bases = {tensor.grad_fn: base_of(tensor) for tensor in alive}
    for node in filter(_makes_codes, reversed(nodes)):
        for before, _ in node.next_functions:
            if _makes_codes(before):
                bases.setdefault(before, bases.get(node))
    return bases


@contextmanager
def totals_aside(
    tensors: Iterable[Tensor], roots: Sequence[Tensor], seeds: Sequence[Tensor | None]
) -> Iterator[list[Tensor | None]]:
    """Lets `autograd.grad` run through codes and leave no trace. Gives the seeds to pass it.

    Autograd's sums of codes mean nothing. So xlnstorch keeps a running total of each tensor's
    gradient, as the `LNSTensor` in its `_lns_grad`, and a hook hands that on instead. The totals
    must start from zero, a root's from its seed, and be put back afterwards.
    """
    packed = [
        torch.zeros_like(root) if seed is None and id(codes(root)) in known else seed
        for root, seed in zip(roots, seeds, strict=True)
    ]
    starts: dict[int, tuple[Any, Tensor | None]] = {}
    for tensor, start in (*((t, None) for t in tensors), *zip(roots, packed, strict=True)):
        if (total := _total_of(codes(tensor))) is not None:
            starts[id(total)] = total, start
    with wrappers_kept(total for total, _ in starts.values()):
        for total, start in starts.values():
            total._lns = torch.full_like(total.lns, _ZERO) if start is None else start
        yield packed


@contextmanager
def wrappers_kept(values: Iterable[Any]) -> Iterator[None]:
    """Undoes in-place ops on the wrappers among the values, such as running statistics."""
    before = [(value, value.lns) for value in values if is_wrapper(value)]
    try:
        for wrapper, held in before:
            if not held.requires_grad and not isinstance(held, nn.Parameter):
                wrapper._lns = held.clone()
        yield
    finally:
        for wrapper, held in before:
            wrapper._lns = held


def _makes_codes(node: Any) -> bool:
    return type(node).__name__.startswith(("LNS", "FloatToLNS"))


def _total_of(tensor: Tensor) -> Any:
    return getattr(tensor, "_lns_grad", None)


def _learn(tensor: Tensor, base: Tensor) -> Tensor:
    if (key := id(tensor)) not in known:
        known[key] = weakref.ref(tensor, lambda _: known.pop(key, None)), base
    return tensor
