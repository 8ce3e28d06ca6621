"""The only changes made to torch while something is watched, and their one owner.

Module calls, `backward` and `GradScaler` are wrapped at class level; optimizers get torch's
global hooks. Wrapping beats module hooks here: nothing is stored on the model, so it pickles and
copies as before; keyword arguments are visible; `finally` runs on `KeyboardInterrupt`; and
`torch.compile` neither traces the wrapper nor warns. The last watcher to leave restores it all.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from ..measure import torch_private as private

#: The output of a module call that raised.
FAILED: Any = object()


class Watcher:
    """What `watch` reports to. Each handler does nothing unless overridden."""

    #: The ids of the modules whose calls `enter` and `leave` should hear of.
    listening: Container[int] = ()

    def enter(self, module: nn.Module, args: tuple, kwargs: dict, compiled: bool) -> Any:
        """A module is about to run. What this returns is passed to `leave`, unless None."""

    def leave(self, call: Any, output: Any) -> None: ...

    def pause(self) -> None:
        """Any op mode that outlived a forward pass must leave the stack now."""

    def follows_this_thread(self) -> bool:
        """Whether a backward pass on this thread can be its business."""
        return True

    def scaling(self, scaler: torch.amp.GradScaler, losses: int) -> None: ...

    def begin_backward(self, roots: Any) -> None: ...

    def end_backward(self, finished: bool) -> None: ...

    def before_step(self, optimizer: Optimizer, closure: Callable | None) -> Callable | None:
        """May return a closure for the optimizer to call instead."""

    def after_step(self, optimizer: Optimizer) -> None: ...

    def skipped_step(self, optimizer: Optimizer) -> None: ...


_watchers: tuple[Watcher, ...] = ()
_hidden: tuple[Watcher, ...] = ()
#: The original and our wrapper, by where they belong.
_wrapped: dict[tuple[Any, str], tuple[Callable, Callable]] = {}
_original_call: Callable
_optimizer_hooks: list[RemovableHandle] = []
_steps_seen = 0


def watch(watcher: Watcher) -> None:
    global _watchers
    if not _watchers:
        _install()
    _watchers = (*_watchers, watcher)


def unwatch(watcher: Watcher) -> None:
    global _watchers
    _watchers = tuple(w for w in _watchers if w is not watcher)
    if not _watchers:
        _uninstall()


@contextmanager
def only(watcher: Watcher) -> Iterator[None]:
    """For a pass of our own, which no tracker may take for the user's."""
    global _hidden
    before = _hidden
    try:
        for other in _watchers:
            other.pause()
        _hidden = _watchers
        watch(watcher)
        yield
    finally:
        _hidden = before
        unwatch(watcher)


@private.never_compile
def _active() -> tuple[Watcher, ...]:
    return tuple(w for w in _watchers if w not in _hidden) if _hidden else _watchers


@private.never_compile
def _active_here() -> list[Watcher]:
    return [watcher for watcher in _active() if watcher.follows_this_thread()]


def _install() -> None:
    scaler = torch.amp.GradScaler
    _wrap(nn.Module, private.MODULE_CALL, _wrap_module_call)
    _wrap(torch.Tensor, "backward", _wrap_tensor_backward)
    _wrap(torch.autograd, "backward", _wrap_backward)
    _wrap(scaler, "scale", _wrap_scale)
    _wrap(scaler, "step", _wrap_scaler_step)
    private.module_call_changed()
    if not _optimizer_hooks:
        _optimizer_hooks.append(register_optimizer_step_pre_hook(private.eager(_before_step)))
        _optimizer_hooks.append(register_optimizer_step_post_hook(private.eager(_after_step)))


def _uninstall() -> None:
    for (owner, name), (original, wrapper) in list(_wrapped.items()):
        # If someone wrapped ours in turn, it stays in their chain and passes calls through.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
            del _wrapped[owner, name]
    private.module_call_changed()
    # A step iterates over the hooks, and would fail if one went. They do nothing meanwhile.
    stepping = Optimizer.profile_hook_step(lambda: None).__code__
    if not any(frame.f_code is stepping for frame, _ in traceback.walk_stack(None)):
        while _optimizer_hooks:
            _optimizer_hooks.pop().remove()


def _wrap(owner: Any, name: str, make: Callable[[Callable], Callable]) -> None:
    if (owner, name) in _wrapped:
        return
    original = getattr(owner, name)
    wrapper = private.never_compile(functools.wraps(original)(make(original)), recursive=False)
    _wrapped[owner, name] = original, wrapper
    setattr(owner, name, wrapper)


def _wrap_module_call(original: Callable) -> Callable:
    global _original_call
    _original_call = original
    return _module_call


def _module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    # Dynamo traces this far under an overridden `__call__`. It would guard on a closure's
    # variable, and recompile when we leave, so the original is a global.
    if torch.compiler.is_dynamo_compiling():
        return _original_call(module, *args, **kwargs)
    key = id(private.uncompiled(module))
    for watcher in _watchers:
        if key in watcher.listening:
            break
    else:
        return _original_call(module, *args, **kwargs)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return _original_call(module, *args, **kwargs)
    compiled = private.in_compiled_region()
    calls, output = [], FAILED
    try:
        for watcher in _active():
            if key in watcher.listening:
                calls.append((watcher, watcher.enter(module, args, kwargs, compiled)))
        output = _original_call(module, *args, **kwargs)
        return output
    finally:
        for watcher, entered in reversed(calls):
            if entered is not None:
                watcher.leave(entered, output)


def _wrap_tensor_backward(original: Callable) -> Callable:
    # A mode can't leave the stack from inside its own handler, which is where it would hear
    # of `torch.autograd.backward`.
    def backward(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for watcher in _active_here():
            watcher.pause()
        return original(*args, **kwargs)

    return backward


def _wrap_backward(original: Callable) -> Callable:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        begun, finished = [], False
        try:
            for watcher in _active_here():
                begun.append(watcher)
                watcher.begin_backward(tensors)
            result = original(tensors, *args, **kwargs)
            finished = True
            return result
        finally:
            for watcher in begun:
                watcher.end_backward(finished)

    return backward


def _wrap_scale(original: Callable) -> Callable:
    def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled() and not torch.compiler.is_dynamo_compiling():
            for watcher in _active_here():
                watcher.scaling(scaler, len(outputs) if isinstance(outputs, (list, tuple)) else 1)
        return original(scaler, outputs)

    return scale


def _wrap_scaler_step(original: Callable) -> Callable:
    def step(scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        before = _steps_seen
        result = original(scaler, optimizer, *args, **kwargs)
        if _steps_seen == before and scaler.is_enabled():
            for watcher in _active():
                watcher.skipped_step(optimizer)
        return result

    return step


def _before_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
    global _steps_seen
    _steps_seen += 1
    given = args[1] if len(args) > 1 else kwargs.get("closure")
    closure = first = given if callable(given) else None
    for watcher in _active():
        closure = watcher.before_step(optimizer, closure) or closure
    if closure is first:
        return None
    if len(args) > 1:
        return (optimizer, closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure}


def _after_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    for watcher in _active():
        watcher.after_step(optimizer)
