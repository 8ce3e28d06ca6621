"""Follows one model through the user's training loop.

It hears of module calls, backward passes and optimizer steps, decides which passes to record, and
keeps every error of ours away from the loop. `Passes` gathers a step; `Stepper` ends it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from ..data.run_data import RunData
from ..measure import Meter
from ..measure import torch_private as private
from . import intercept
from .budget import Budget
from .passes import is_training
from .recorder import Recorder
from .replay import HeldPass
from .stepper import Stepper
from .tree import ModelTree
from .updates import as_pending

NO_STEP = (
    "Backward keeps running with no optimizer step. If the loop updates the weights itself, "
    "call .step() after each update."
)

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


def _handler(method: _Handler) -> _Handler:
    """Times a handler, hides it from function modes, and keeps its errors from the user's loop."""

    @private.never_compile
    @functools.wraps(method)
    def handle(self: Session, *args: Any) -> Any:
        if self._closed:
            return None
        self.budget.start()
        try:
            with private.no_torch_function():
                return method(self, *args)
        except Exception as error:
            self._on_error(error)
        except BaseException:
            self._restart()
            raise
        finally:
            self.budget.stop()

    return cast(_Handler, handle)


class _Entered(NamedTuple):
    """A module call under way."""

    recorder: Recorder | None
    frame: Any
    held: HeldPass | None
    outermost: bool
    #: Whether the op mode was waiting for an earlier pass's loss.
    was_armed: bool


class Session(intercept.Watcher):
    def __init__(
        self,
        tree: ModelTree,
        data: RunData,
        on_error: Callable[[Exception], None],
        every: int | None = None,
        optimizers: list[Optimizer] | None = None,
        scaler: Any = None,
    ) -> None:
        self._tree, self._data, self._on_error = tree, data, on_error
        self.budget = Budget(every)
        self._meter = Meter()
        self._stepper = Stepper(tree, data, self._meter, self.budget, optimizers)
        self._scaler = scaler
        self._backward_depth = 0
        #: How many `capture` blocks are open.
        self._explicit = 0
        self._muted = self._closed = False
        self._listen()

    def close(self) -> None:
        self._closed = True
        intercept.unwatch(self)
        self._stepper.restart()

    def _restart(self) -> None:
        """An exception cut a pass short: the step starts afresh."""
        self._backward_depth, self._muted = 0, False
        self._stepper.restart()
        self._listen()

    def _listen(self) -> None:
        recorder = self._stepper.coming.recorder
        everything = recorder is not None and recorder.armed
        self.listening = Recorder.listening if everything else self._tree.modules

    def follows_this_thread(self) -> bool:
        if self._stepper.thread in (None, threading.get_ident()):
            return True
        return self._backward_depth > 0 and private.in_backward()  # a device's autograd thread

    @private.never_compile
    def pause(self) -> None:
        passes = self._stepper.coming
        if passes.recorder is not None and not passes.inside:
            passes.recorder.pause()
            self._listen()

    # Forward.

    @_handler
    def enter(self, module: nn.Module, args: tuple, kwargs: dict, compiled: bool) -> Any:
        passes = self._stepper.coming
        if self._backward_depth or self._muted:
            return None
        inner = private.uncompiled(module)
        path = None if passes.inside else self._tree.path_of(inner)
        if not self.follows_this_thread() and (path is None or not is_training()):
            return None
        held, recorder = None, passes.recorder
        armed = recorder is not None and recorder.armed
        if path is not None:
            # The first is a checkpoint recomputing for `torch.autograd.grad`.
            if private.in_backward() or private.in_transform():
                return None
            self._stepper.thread = threading.get_ident()
            recorder = self._recorder_for_pass(path, compiled)
            if compiled or inner is not module:
                passes.holder.give_up("the model is compiled")
            if held := passes.begin_pass(inner, args, kwargs, self._stepper.devices):
                self._stepper.latest = passes.step.number
            self.listening = Recorder.listening if recorder else ()
        frame = recorder and recorder.enter(module, args, kwargs, compiled)
        if frame is None and path is None:
            return None
        return _Entered(recorder, frame, held, path is not None, armed)

    @_handler
    def leave(self, call: _Entered, output: Any) -> None:
        if call.recorder is not None and call.frame is not None:
            call.recorder.leave(call.frame, output)
        if not call.outermost:
            return
        passes = self._stepper.coming
        passes.end_pass(call.held, output)
        if call.recorder is not None and not self._explicit:
            if output is intercept.FAILED and not passes.backwards:
                passes.drop_recorder()
            elif call.held is None:  # a first picture, from a pass with no gradients
                self._stepper.show(call.recorder, passes.step.number - 1)
                passes.drop_recorder()
        elif call.was_armed and passes.recorder is not None and output is not intercept.FAILED:
            passes.recorder.resume()
        self._listen()

    def _recorder_for_pass(self, path: str, compiled: bool) -> Recorder | None:
        passes = self._stepper.coming
        if passes.recorder is not None and passes.recorder.abandoned(path):
            passes.restart_recorder()
        first_picture = not self._data.traces and passes.recorder is None
        if (self._explicit or first_picture or is_training()) and not compiled:
            recorder = self._recorder()
            if not self._tree.compiled_in_place:
                return recorder
        self.pause()
        return None

    def _recorder(self) -> Recorder | None:
        """The coming step's, made now if a capture is due."""
        stepper, passes = self._stepper, self._stepper.coming
        if passes.recorder is None and (self._explicit or (stepper.due and not passes.exhausted)):
            stepper.look_at_model()
            passes.recorder = Recorder(self._tree, self._meter, self._on_error, self._explicit > 0)
        return passes.recorder

    # Backward.

    @private.never_compile
    def scaling(self, scaler: torch.amp.GradScaler, losses: int) -> None:
        self._stepper.coming.scalers += [scaler] * losses
        self.pause()

    @_handler
    def begin_backward(self, roots: Any) -> None:
        self._backward_depth += 1
        passes, scale = self._stepper.coming, None
        if self._muted:
            return
        if self._backward_depth == 1:
            self.pause()
            scaler = passes.take_scaler(roots) or self._scaler
            if scaler is not None and getattr(scaler, "is_enabled", lambda: True)():
                scale = as_pending(self._meter, private.current_scale(scaler))
            passes.begin_backward(roots, scale)
        if passes.recorder is not None:
            passes.recorder.begin_backward(roots, scale)

    @_handler
    def end_backward(self, finished: bool) -> None:
        self._backward_depth = max(self._backward_depth - 1, 0)
        passes = self._stepper.coming
        if passes.recorder is not None and not self._muted:
            passes.recorder.end_backward(finished)
        if self._backward_depth or self._muted:
            return
        if not finished:
            self._restart()
        elif passes.end_backward(self._recorder):
            self._stepper.after_backward()
            if passes.recorder and passes.exhausted and not self._explicit:
                if not self._stepper.has_stepped:
                    passes.recorder.notice(NO_STEP)
                    self._stepper.show(passes.recorder, passes.step.number)
                passes.restart_recorder()
        self._listen()

    # The optimizer.

    @_handler
    def before_step(self, optimizer: Optimizer, closure: Callable | None) -> Callable | None:
        if closure is None:
            self._stepper.before_update(optimizer, self._backward_depth > 0)
            if self.follows_this_thread():
                self._listen()
        elif self._stepper.holdings(optimizer)[1]:
            return self._following(optimizer, closure)
        return None

    def _following(self, optimizer: Optimizer, closure: Callable) -> Callable:
        """The first evaluation of a closure is the step's; a line search's further ones aren't."""
        calls = 0

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            __tracebackhide__ = True
            calls += 1
            try:
                self._muted = calls > 1
                result = closure(*args, **kwargs)
            finally:
                self._muted = False
            if calls == 1:
                self.before_step(optimizer, None)
            return result

        return private.never_compile(evaluate, recursive=False)

    @_handler
    def after_step(self, optimizer: Optimizer) -> None:
        self._stepper.after_update(optimizer)

    @_handler
    def skipped_step(self, optimizer: Optimizer) -> None:
        self._stepper.before_update(optimizer, in_backward=False, skipped=True)
        self._stepper.after_update(optimizer)

    # What the user asks for.

    @_handler
    def manual_step(self) -> None:
        self._stepper.manual_step()
        self._listen()

    @property
    def latest_step(self) -> int:
        """The step of the latest training forward pass."""
        return self._stepper.latest

    def record(self, values: Mapping[str, Any], step: int | None) -> None:
        self._stepper.reporter.record(values, self.latest_step if step is None else step)

    @contextmanager
    def capture(self) -> Iterator[None]:
        self._explicit += 1
        try:
            self._begin_capture()
            yield
        finally:
            self._explicit -= 1
            if not self._explicit:
                self._end_capture()

    @_handler
    def _begin_capture(self) -> None:
        passes, self._stepper.thread = self._stepper.coming, threading.get_ident()
        if self._explicit == 1 and not passes.backwards and not passes.inside:
            passes.drop_recorder()
        recorder = self._recorder()
        if recorder is not None and not self._tree.compiled_in_place:
            recorder.explicit = True
            recorder.arm()
            self._listen()

    @_handler
    def _end_capture(self) -> None:
        passes = self._stepper.coming
        if passes.recorder is None:
            return
        passes.recorder.explicit = False
        self.pause()
        if passes.recorder.saw_ops or passes.backwards:
            self._stepper.show(passes.recorder, passes.step.number)
        if not passes.step.started and not passes.backwards:
            passes.drop_recorder()

    @_handler
    def settle(self, between_cells: bool = False) -> None:
        """Brings the run up to date, as far as the step under way has got."""
        passes = self._stepper.coming
        if passes.inside or self._backward_depth:
            return
        if between_cells:
            self.pause()
            passes.restarts = 0
        self._stepper.settle()
        # A pass that left no gradients is shown only for want of anything better.
        worthwhile = passes.left_gradients or self._data.traces.keys() <= {passes.step.number}
        if passes.recorder is not None and passes.recorder.unpublished and worthwhile:
            self._stepper.show(passes.recorder, passes.step.number)
