"""TorchScript, which torch is removing piece by piece. Once a piece has gone, nothing uses it."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from .features import find

_SCRIPT_MODULE = find("jit.ScriptModule") or ()
is_tracing: Callable[[], bool] = find("jit.is_tracing") or bool


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, _SCRIPT_MODULE)
