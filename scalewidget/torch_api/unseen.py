"""Using torch without the user's modes, autograd or autocast seeing it or changing its result."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

from .features import Loss, find, need
from .undo import Undo, waiting

_T = TypeVar("_T")

#: Hides calls from function modes and from `__torch_function__`. That is all it takes to read a
#: tensor's metadata unseen, which never reaches the dispatcher. No public switch exists.
no_torch_function = need("_C.DisableTorchFunction", Loss.OPS, nullcontext)
#: Undoes it, for a replay, which starts inside one of our handlers and must see every op.
with_torch_function = need("_C._EnableTorchFunction", Loss.OWN_PASSES, nullcontext)
# Without these, selective checkpointing would count our ops inside a forward pass as the model's.
_DISPATCH = [
    need(path, Loss.OPS)
    for path in (
        "_C._DisableTorchDispatch",
        "utils._python_dispatch._disable_current_modes",
        "_C._SetExcludeDispatchKeyGuard",
        "_C.DispatchKey.Python",
        "_C.DispatchKey.PythonTLSSnapshot",
    )
]
_hides_dispatch = all(found is not None for found in _DISPATCH)
_, _pop_dispatch_modes, _exclude_key, *_PYTHON_KEYS = _DISPATCH
#: Hides ops on plain tensors from dispatch modes. It is quicker than `unobserved`, for use where
#: `no_torch_function` is already on.
no_dispatch = _DISPATCH[0] if _hides_dispatch else nullcontext
_no_autocast = find("_C._DisableAutocast")
_no_transforms = need("_C._DisableFuncTorch", Loss.TRANSFORMS, nullcontext)
# The public forms of these two do the same, in Python, where Ctrl-C can land halfway.
_set_grad_enabled = find("_C._set_grad_enabled") or torch.set_grad_enabled
_inference_mode = find("_C._InferenceMode") or torch.inference_mode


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
        self.enter(no_torch_function)
        self.enter(no_dispatch)


class plain_ops(unobserved):
    """Runs ops on plain tensors as written: no modes, autograd, autocast or transforms."""

    __slots__ = ()

    def _hide(self) -> None:
        super()._hide()
        # torch.autocast(enabled=False) covers one device type and can warn. Inside a torch.func
        # transform, even ops on plain tensors would return wrappers.
        if _no_autocast is not None:
            self.enter(_no_autocast)
        else:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
                set_autocast(device, None, self)
        self.enter(_no_transforms)
        set_grad_enabled(False, self)


class subclass_ops(plain_ops):
    """Like `plain_ops` but slower: subclasses keep their own `__torch_dispatch__`."""

    __slots__ = ()

    def _hide(self) -> None:
        super()._hide()
        if not _hides_dispatch:
            return
        modes = _pop_dispatch_modes()
        self.add(modes.gen.close)
        modes.__enter__()
        for key in _PYTHON_KEYS:
            self.enter(_exclude_key, key, False)


def set_grad_enabled(enabled: bool, undo: Undo) -> None:
    undo.add(_set_grad_enabled, torch.is_grad_enabled())
    _set_grad_enabled(enabled)


def leave_inference_mode(undo: Undo) -> None:
    """This also turns gradients on."""
    undo.enter(_inference_mode, False)


def set_autocast(device: str, dtype: torch.dtype | None, undo: Undo) -> None:
    """None turns it off. No cast weight is cached: an open block of the user's would reuse it."""
    undo.add(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
    undo.add(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
    undo.add(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_enabled(device, dtype is not None)
    torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device))
    torch.set_autocast_cache_enabled(False)
