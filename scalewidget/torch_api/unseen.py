"""Using torch without the user's modes, autograd or autocast seeing it or changing its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .undo import Undo, waiting

_T = TypeVar("_T")

#: Hides calls from function modes and from `__torch_function__`. That is all it takes to read a
#: tensor's metadata unseen, which never reaches the dispatcher. No public switch exists.
no_torch_function = torch._C.DisableTorchFunction
#: Undoes it, for a replay, which starts inside one of our handlers and must see every op.
with_torch_function = torch._C._EnableTorchFunction
#: Hides ops on plain tensors from dispatch modes. It is quicker than `unobserved`, for use where
#: `no_torch_function` is already on.
no_dispatch = torch._C._DisableTorchDispatch


def shielded(work: Callable[..., _T], *args: Any) -> _T:
    """Calls our code from the user's, hidden from function modes.

    Wherever in `work` an exception lands, the thread's torch settings end as they began.
    """
    guard, depth = no_torch_function(), len(waiting())
    try:
        with guard:
            return work(*args)
    except BaseException:
        Undo(depth).__exit__()
        guard.__exit__(None, None, None)
        raise


class unobserved(Undo):
    """Hides torch calls from function modes and dispatch modes, on this thread.

    It also turns off `__torch_dispatch__`, so ops on wrapper subclasses need `subclass_ops`.
    """

    __slots__ = ()

    def __enter__(self) -> Undo:
        try:
            self._hide()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _hide(self) -> None:
        self.enter(no_torch_function())
        self.enter(no_dispatch())


class plain_ops(unobserved):
    """Runs ops on plain tensors as written: no modes, autograd, autocast or transforms."""

    __slots__ = ()

    def _hide(self) -> None:
        super()._hide()
        # torch.autocast(enabled=False) covers one device type and can warn. Inside a torch.func
        # transform, even ops on plain tensors would return wrappers.
        self.enter(torch._C._DisableAutocast())
        self.enter(torch._C._DisableFuncTorch())
        set_grad_enabled(False, self)


class subclass_ops(plain_ops):
    """Like `plain_ops` but slower: subclasses keep their own `__torch_dispatch__`."""

    __slots__ = ()

    def _hide(self) -> None:
        super()._hide()
        modes: Any = _disable_current_modes()
        self.add(modes.gen.close)
        modes.__enter__()
        self.enter(torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False))


def set_grad_enabled(enabled: bool, undo: Undo) -> None:
    undo.add(torch._C._set_grad_enabled, torch.is_grad_enabled())
    torch._C._set_grad_enabled(enabled)


def leave_inference_mode(undo: Undo) -> None:
    """This also turns gradients on."""
    undo.enter(torch._C._InferenceMode(False))


def set_autocast(device: str, dtype: torch.dtype | None, undo: Undo) -> None:
    """None turns it off. No cast weight is cached: an open block of the user's would reuse it."""
    undo.add(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
    undo.add(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
    undo.add(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_enabled(device, dtype is not None)
    torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device))
    torch.set_autocast_cache_enabled(False)
