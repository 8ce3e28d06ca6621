"""Living beside `torch.compile`, whose front end is called Dynamo, without importing it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .features import Loss, find, lose, need
from .undo import Undo

_F = TypeVar("_F", bound=Callable[..., Any])

_FRAMES = "_C._dynamo.eval_frame"
#: Sets what Dynamo does with each new frame, and returns what it did before. The plain getter is
#: not safe: in torch 2.6 each call drops a reference, until the process crashes.
_set_callback = need(f"{_FRAMES}.set_eval_frame", Loss.COMPILE, lambda callback: None)
_action = find(f"{_FRAMES}._FrameAction")
_strategy = find(f"{_FRAMES}._FrameExecStrategy")
_set_strategy = find(f"{_FRAMES}.set_code_exec_strategy")
_has_strategies = None not in (_action, _strategy, _set_strategy)
if not _has_strategies:
    _skip_code = need(f"{_FRAMES}.skip_code", Loss.COMPILE, lambda code: None)
#: The attribute in which `Module.compile()` keeps its result.
COMPILED_CALL = "_compiled_call_impl"
if not hasattr(nn.Module, COMPILED_CALL):
    lose(Loss.COMPILE, f"torch.nn.Module.{COMPILED_CALL}")
#: What to wrap so as to hear of module calls. Dynamo guards on `__call__`, so that replacing it
#: compiles every model again. It guards on `_call_impl` only in the newest releases, and there
#: only for a module that overrides `__call__`.
MODULE_CALL = "_call_impl" if need("nn.Module._call_impl", Loss.COMPILE) else "__call__"


def module_call_changed() -> None:
    """Dynamo takes a slower route through modules unless it recognises `Module._call_impl`."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        if name in sys.modules:
            call = getattr(nn.Module, MODULE_CALL)
            vars(sys.modules[name])[f"unpatched_nn_module_{MODULE_CALL.strip('_')}"] = call


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper. Asking `isinstance` would import Dynamo."""
    own = module.__dict__
    return own.get("_modules", own).get("_orig_mod", module) if "dynamo_ctx" in own else module


def in_compiled_region() -> bool:
    """Whether Dynamo would compile the next frame. `is_compiling` is true only while it traces."""
    if (callback := _set_callback(None)) is not None:
        _set_callback(callback)
    return callback is not None


def never_compile(function: _F, recursive: bool = True) -> _F:
    """Keeps Dynamo from compiling a function's frames, and if `recursive` those that it calls.

    `torch.compiler.disable` imports Dynamo, which takes over a second, and adds a wrapper.
    Call what this returns: it is the function itself only where torch has strategies for frames.
    """
    if _has_strategies:
        within = _action.SKIP if recursive else _action.DEFAULT
        _set_strategy(function.__code__, _strategy(_action.SKIP, within))
        return function
    _skip_code(function.__code__)
    return _with_dynamo_off(function) if recursive else function


def _with_dynamo_off(function: _F) -> _F:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_dynamo_compiling() or (callback := _set_callback(None)) is None:
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            _set_callback(callback)

    wrapper = cast(_F, call)
    _skip_code(wrapper.__code__)
    return wrapper


# Our wrappers call these two while Dynamo is looking for frames to compile.
never_compile(uncompiled, recursive=False)
never_compile(in_compiled_region, recursive=False)


def eager(function: _F) -> _F:
    """As `never_compile`, and Dynamo won't inline it either: it must really run each time."""
    vars(function)["_torchdynamo_disable"] = True
    return never_compile(function)


def turn_compilation_off(model: nn.Module, undo: Undo) -> None:
    """Has the model's compiled modules run as written."""
    for module in model.modules():
        attributes = vars(module)
        if (compiled := attributes.get(COMPILED_CALL)) is not None:
            undo.add(attributes.__setitem__, COMPILED_CALL, compiled)
            del attributes[COMPILED_CALL]
        if (inner := uncompiled(module)) is not module:
            undo.add(attributes.pop, "_call_impl", None)
            attributes["_call_impl"] = inner
    if "torch._dynamo" in sys.modules:
        undo.enter(torch.compiler.set_stance, "force_eager")
