"""Living beside `torch.compile`, whose front end is called Dynamo, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch._C._dynamo import eval_frame

from .undo import Undo

_F = TypeVar("_F", bound=Callable[..., Any])


def module_call_changed() -> None:
    """Dynamo takes a slower route through modules unless it recognises `Module._call_impl`."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        if name in sys.modules:
            vars(sys.modules[name])["unpatched_nn_module_call_impl"] = nn.Module._call_impl


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper. Asking `isinstance` would import Dynamo."""
    return module.__dict__["_modules"]["_orig_mod"] if "dynamo_ctx" in module.__dict__ else module


def in_compiled_region() -> bool:
    """Whether Dynamo would compile the next frame. `is_compiling` is true only while it traces."""
    return eval_frame.get_eval_frame_callback() is not None


def never_compile(function: _F, recursive: bool = True) -> _F:
    """Keeps Dynamo from compiling a function's frames, and if `recursive` those that it calls.

    `torch.compiler.disable` imports Dynamo, which takes over a second, and adds a wrapper.
    """
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(
        action.SKIP, action.SKIP if recursive else action.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


# Our wrappers call these two while Dynamo is looking for frames to compile.
never_compile(uncompiled)
never_compile(in_compiled_region, recursive=False)


def eager(function: _F) -> _F:
    """As `never_compile`, and Dynamo won't inline it either: it must really run each time."""
    vars(function)["_torchdynamo_disable"] = True
    return never_compile(function)


def turn_compilation_off(model: nn.Module, undo: Undo) -> None:
    """Has the model's compiled modules run as written."""
    for module in model.modules():
        attributes = vars(module)
        if (compiled := attributes.get("_compiled_call_impl")) is not None:
            undo.add(attributes.__setitem__, "_compiled_call_impl", compiled)
            del attributes["_compiled_call_impl"]
        if (inner := uncompiled(module)) is not module:
            undo.add(attributes.pop, "_call_impl", None)
            attributes["_call_impl"] = inner
    if "torch._dynamo" in sys.modules:
        undo.enter(torch.compiler.set_stance("force_eager"))
