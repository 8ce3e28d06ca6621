"""`track_scales`: the session that the widget uses, run for each call of one model.

It needs no tracker, so a widget on the same model goes on undisturbed. torch is patched only from
the start of a call until its backward pass, or until there can be none.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..capture.loop.budget import Budget
from ..capture.loop.instrument import Context
from ..capture.loop.session import Session
from ..capture.trace.autograd_walk import reachable
from ..capture.tree import ModelTree
from ..capture.values import tensors_in
from ..data.run_data import RunData
from ..data.trace import Trace
from ..measure import Meter
from ..torch_api import features, intercept
from ..torch_api.autograd import next_sequence, sequence_of
from ..torch_api.dynamo import never_compile, turn_compilation_off
from ..torch_api.undo import Undo
from ..torch_api.unseen import no_torch_function, shielded


def track_scales(module: nn.Module) -> TrackedModule:
    """The same model, with the same parameters, whose calls are recorded.

    Call it, run `backward()` if you want gradients, then read `.scales_graph()`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"track_scales takes a torch.nn.Module, not a {type(module).__name__}.")
    return TrackedModule(module._model if isinstance(module, TrackedModule) else module)


class TrackedModule(nn.Module):
    """Shares the model's attribute dict, so names, flags and state are the model's own."""

    __slots__ = ("_latest", "_model")
    _model: nn.Module
    _latest: list[_Call]

    def __init__(self, model: nn.Module) -> None:
        object.__setattr__(self, "__dict__", vars(model))
        object.__setattr__(self, "_model", model)
        object.__setattr__(self, "_latest", [])
        weakref.finalize(self, _close_all, self._latest)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _close_all(self._latest)
        self._latest.append(_Call(self._model))
        if torch.is_grad_enabled():
            args, kwargs = _with_gradients(args, kwargs)
        return self._latest[0].run(self._model, args, kwargs)

    forward = __call__

    def scales_graph(self) -> Trace:
        """The latest call's tensors, with their gradients if `backward()` has run since."""
        if not self._latest:
            raise ValueError("Nothing is recorded yet. Call the model that track_scales returned.")
        return self._latest[0].trace()

    def train(self, mode: bool = True) -> TrackedModule:
        self._model.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __reduce_ex__(self, protocol: object) -> tuple:
        return track_scales, (self._model,)

    def __repr__(self) -> str:
        return f"track_scales({self._model!r})"


def _close_all(calls: list[_Call]) -> None:
    while calls:
        calls.pop().close()


def _with_gradients(args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Float arguments get a gradient row too. The caller's tensors stay as they are."""
    copies: dict[int, Tensor] = {}

    def traced(value: Any) -> Any:
        if type(value) is not Tensor or value.requires_grad or not value.is_floating_point():
            return value
        if id(value) not in copies:  # not a leaf, so the model may write to it
            copies[id(value)] = value.clone().requires_grad_().clone()
        return copies[id(value)]

    with no_torch_function():
        return tuple(map(traced, args)), {name: traced(value) for name, value in kwargs.items()}


class _Call(Session):
    """One forward pass, and the first backward pass that goes through it."""

    def __init__(self, model: nn.Module) -> None:
        self._errors: list[Exception] = []
        context = Context(ModelTree(model), RunData(), Meter(), Budget(every=1))
        super().__init__(context, (), self._errors.append)
        self.tracing.explicit = 1
        self._recorder = self.tracing.start(self.machine.coming)
        #: The sequence numbers of the autograd nodes that the pass made, once it has returned.
        self._nodes: range | None = None
        self._hooks: list[RemovableHandle] = []
        self._own: list[Tensor | None] = []

    def run(self, model: nn.Module, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        output, first = None, next_sequence()
        try:
            intercept.watch(self)
            with Undo() as undo:
                turn_compilation_off(model, undo)
                self._tree.parameters()
                output = model(*args, **kwargs)
            return output
        finally:
            self._nodes = range(first, next_sequence())
            self.pause()
            shielded(self._recorder.add_parameters)
            if output is None or not self._nodes:
                self.close()

    def trace(self) -> Trace:
        if not features.can_record_ops():
            raise RuntimeError(" ".join(features.notices()))
        if self._errors:
            raise RuntimeError("scalewidget failed to record this call.") from self._errors[0]
        self.context.meter.resolve()
        return self._recorder.trace(0)

    def close(self) -> None:
        super().close()
        while self._hooks:
            self._hooks.pop().remove()
        self._own = []

    @never_compile
    def enter(self, call: intercept.Call) -> None:
        if self._nodes is None:
            super().enter(call)

    def begin_backward(self, call: intercept.Call) -> None:
        if self.machine.backward is None:
            nodes = map(sequence_of, reachable(tensors_in(call.args)))
            if not any(node in (self._nodes or ()) for node in nodes):
                return
            parameters = self._tree.parameters()
            self._own = [None] * len(parameters)
            self._hooks = [  # `.grad` may hold earlier passes' gradients as well
                parameter.register_hook(partial(_collect, self._own, index))
                for index, parameter in enumerate(parameters)
                if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
            ]
        super().begin_backward(call)

    def end_backward(self, call: intercept.Call, own: Any = None) -> None:
        if self in call.notes:
            super().end_backward(call, self._own)
            self.close()

    def failed(self, call: intercept.Call) -> None:
        super().failed(call)
        if self in call.notes:
            self.close()


def _collect(gradients: list[Tensor | None], index: int, gradient: Tensor) -> None:
    """Re-entrant checkpoints deliver a shared parameter's gradient in parts."""
    before = gradients[index]
    gradients[index] = gradient if before is None else before + gradient
