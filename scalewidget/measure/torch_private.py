"""Every use of torch's private API, each with its reason, so that an upgrade breaks here only."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

#: Hides calls from function modes and from `__torch_function__`. That is all it takes to read a
#: tensor's metadata unseen, which never reaches the dispatcher. No public switch exists.
no_torch_function = torch._C.DisableTorchFunction


class unobserved:
    """Hides torch calls from function modes and dispatch modes, on this thread.

    It also turns off `__torch_dispatch__`, so ops on wrapper subclasses need `subclass_ops`.
    """

    __slots__ = ("_dispatch", "_function")

    def __enter__(self) -> None:
        self._function = no_torch_function()
        self._function.__enter__()
        self._dispatch = torch._C._DisableTorchDispatch()
        self._dispatch.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._dispatch.__exit__(*error)
        self._function.__exit__(*error)


@contextmanager
def _literal() -> Iterator[None]:
    # torch.autocast(enabled=False) covers one device type and can warn. Inside a torch.func
    # transform, even ops on plain tensors would return wrappers.
    with torch._C._DisableAutocast(), torch._C._DisableFuncTorch(), torch.no_grad():
        yield


@contextmanager
def plain_ops() -> Iterator[None]:
    """Runs ops on plain tensors as written: no modes, autograd, autocast or transforms."""
    with unobserved(), _literal():
        yield


@contextmanager
def subclass_ops() -> Iterator[None]:
    """Like `plain_ops` but slower: subclasses keep their own `__torch_dispatch__`."""
    with no_torch_function(), _disable_current_modes(), _python_dispatch(), _literal():
        yield


def _python_dispatch() -> AbstractContextManager[Any]:
    # Undoes an enclosing `unobserved`.
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False)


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


def local_shard(tensor: Tensor) -> Tensor | None:
    """A DTensor's own part, else None. `to_local()` would add a node to the autograd graph."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is not None and isinstance(tensor, getattr(module, "DTensor", ())):
        return tensor._local_tensor  # type: ignore[attr-defined]
    return None


def norms_in_float64(tensors: list[Tensor]) -> Tensor:
    """L2 norms in one kernel launch. The public `get_total_norm` gives only their total."""
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64))


def native_library_path() -> str:
    """torch's compiled module, through which the OpenMP runtime that it uses can be found."""
    return torch._C.__file__
