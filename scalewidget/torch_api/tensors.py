"""What torch knows about a tensor, but tells only through private names."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .features import Loss, find, need

_storage_address = find("_C._data_address")
_is_fake = need("_subclasses.fake_tensor.is_fake", Loss.ODD_TENSORS, lambda tensor: False)
_is_zero = need("Tensor._is_zerotensor", Loss.ODD_TENSORS)
_is_wrapped = need(
    "_C._functorch.is_functorch_wrapped_tensor", Loss.TRANSFORMS, lambda tensor: False
)
_is_functional = need("_is_functional_tensor", Loss.TRANSFORMS, lambda tensor: False)
_has_base = need("Tensor._base", Loss.OPS) is not None
_has_version = None not in [need("Tensor._version", loss) for loss in (Loss.OPS, Loss.WRITES)]
_guessed_versions = itertools.count()
_foreach_norm = find("_foreach_norm")


def _address_in_storage(tensor: Tensor) -> int:
    start = _storage_address(tensor) if tensor.numel() else 0
    return start and start + int(tensor.storage_offset()) * tensor.element_size()


#: The address of a tensor's first element, or 0. `data_ptr` is the last resort, as it gives a
#: copy-on-write tensor memory of its own.
address_of: Callable[[Tensor], int] = find("Tensor.const_data_ptr") or (
    _address_in_storage if _storage_address else Tensor.data_ptr
)


def overrides_dispatch(tensor: Tensor) -> bool:
    """Whether a subclass defines what ops on it mean, so that its storage may mean nothing."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_fake_tensor(tensor: Tensor) -> bool:
    """Fake tensors claim a real device, and only this tells them apart."""
    return bool(_is_fake(tensor))


def is_transformed(tensor: Tensor) -> bool:
    """Whether this is a wrapper made by vmap, grad, jvp or functionalize. They pass for Tensor."""
    return _is_wrapped(tensor) or _is_functional(tensor)


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Autograd has all-zero tensors with no memory behind them."""
    return _is_zero is not None and _is_zero(tensor)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that a view was made from, as autograd sees it."""
    return tensor._base if _has_base else None


def version_of(tensor: Tensor) -> int | None:
    """Counts in-place writes. Inference tensors don't. With no count, a tensor always seems new."""
    if not _has_version:
        return next(_guessed_versions)
    return None if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[Any]) -> Iterator[Any]:
    """As `version_of`, with no Python call for each. For gradients, which always count."""
    return map(attrgetter("_version") if _has_version else version_of, tensors)


def gradient_hook_tables(tensor: Tensor) -> list[Any]:
    """Each is None until a hook is registered. Nothing public lists a tensor's hooks."""
    return [getattr(tensor, n, None) for n in ("_backward_hooks", "_post_accumulate_grad_hooks")]


def storage_of(tensor: Tensor) -> tuple[int, int]:
    """A storage's identity and size, or zeros. `data_ptr` would copy a copy-on-write tensor."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return 0, 0
    if tensor.is_nested or is_transformed(tensor):
        return 0, 0
    storage = tensor.untyped_storage()
    return getattr(storage, "_cdata", None) or storage.data_ptr(), storage.nbytes()


def norms_in_float64(tensors: list[Tensor]) -> Tensor:
    """L2 norms in one kernel launch. The public `get_total_norm` gives only their total."""
    if _foreach_norm is None:
        return torch.stack([torch.linalg.vector_norm(t, dtype=torch.float64) for t in tensors])
    return torch.stack(_foreach_norm(tensors, 2, dtype=torch.float64))


def native_library_path() -> str:
    """torch's compiled module, through which the OpenMP runtime that it uses can be found."""
    return find("_C.__file__") or ""
