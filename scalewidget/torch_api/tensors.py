"""What torch knows about a tensor, but tells only through private names."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

#: The address of a tensor's first element. `data_ptr` would copy a copy-on-write tensor.
address_of = Tensor.const_data_ptr  # type: ignore[attr-defined]


def overrides_dispatch(tensor: Tensor) -> bool:
    """Whether a subclass defines what ops on it mean, so that its storage may mean nothing."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def is_fake_tensor(tensor: Tensor) -> bool:
    """Fake tensors claim a real device, and only this tells them apart."""
    return bool(is_fake(tensor))


def is_transformed(tensor: Tensor) -> bool:
    """Whether this is a wrapper made by vmap, grad, jvp or functionalize. They pass for Tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(
        tensor
    )


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Autograd has all-zero tensors with no memory behind them."""
    return tensor._is_zerotensor()


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that a view was made from, as autograd sees it."""
    return tensor._base


def version_of(tensor: Tensor) -> int | None:
    """Counts in-place writes. Inference tensors don't."""
    return None if tensor.is_inference() else tensor._version


def storage_of(tensor: Tensor) -> tuple[int, int]:
    """A storage's identity and size, or zeros. `data_ptr` would copy a copy-on-write tensor."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return 0, 0
    if is_transformed(tensor):
        return 0, 0
    storage = tensor.untyped_storage()
    return storage._cdata, storage.nbytes()


def norms_in_float64(tensors: list[Tensor]) -> Tensor:
    """L2 norms in one kernel launch. The public `get_total_norm` gives only their total."""
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64))


def native_library_path() -> str:
    """torch's compiled module, through which the OpenMP runtime that it uses can be found."""
    return torch._C.__file__
