"""Follows one model through the user's training loop.

`Passes` gathers the forward and backward passes of the coming step. The first optimizer to step
turns it into the current step, which further optimizers share until the next backward pass.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..data.records import Status
from ..data.run_data import RunData
from ..data.trace import Trace
from ..measure import Meter, Pending
from ..measure import torch_private as private
from . import intercept
from .budget import Budget
from .incidents import Incidents
from .passes import MAX_RESTARTS, Entered, Passes
from .preserve import accelerators
from .recorder import Recorder
from .reporter import Reporter
from .steps import Scaled, Step, trace_records
from .tree import ModelTree
from .updates import Groups, Updates, as_pending, groups_of

NO_PASS = (
    "No forward pass could be followed in this step, so only the parameters are shown. "
    "Ops inside torch.compile can't be seen."
)
PARTIAL = (
    "The weights are too large to copy at once, so each captured step gives update ratios for "
    "some of them, in rotation."
)
#: Until an optimizer shows up, a model this small has its weights copied in case none does.
_SMALL_MODEL = 4_000_000

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


def _handler(method: _Handler) -> _Handler:
    """Times a handler, hides it from function modes, and keeps its errors from the user's loop."""

    @private.never_compile
    @functools.wraps(method)
    def handle(self: Session, *args: Any) -> Any:
        if self.closed:
            return None
        self._entered_at = time.perf_counter()
        try:
            with private.no_torch_function():
                return method(self, *args)
        except Exception as error:
            self._on_error(error)
        except BaseException:
            self._abandon_passes()
            raise
        finally:
            self.budget.spent += time.perf_counter() - self._entered_at

    return cast(_Handler, handle)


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
        self._only = None if optimizers is None else {id(o) for o in optimizers}
        self._scaler, self._scaling = scaler, None
        self.budget = Budget(every)
        self._meter = Meter()
        self._reporter = Reporter(data, self._meter)
        self._updates = Updates(self._meter)
        self._incidents = Incidents(tree, data)
        self._next = Passes((data.last_step or 0) + 1, tree, self._meter)
        self._current: Step | None = None
        #: The optimizers under way: the parameters, and what each holds of them.
        self._stepping: dict[int, tuple[list[Tensor], Groups]] = {}
        self._forward_step = data.last_step or 0
        self._backward_depth = 0
        self._explicit = 0
        self._manual = self._muted = self.closed = False
        self._entered_at = self._started_at = self._ended_at = time.perf_counter()
        self._batch_size = 0
        self._layout: object = None
        self._notice_model(tree.parameters())
        self.listening = tree.modules

    def close(self) -> None:
        self.closed, self.listening = True, ()
        intercept.unwatch(self)
        self._next.drop_recorder()
        self._next.holder.passes.clear()
        self._next.parameters = None
        self._stepping.clear()
        self._updates.close()

    # Forward.

    @_handler
    def enter(self, module: nn.Module, args: tuple, kwargs: dict, compiled: bool) -> Entered | None:
        passes = self._next
        if (
            self._backward_depth
            or self._muted
            or passes.thread not in (None, threading.get_ident())
        ):
            return None
        path = None if passes.thread else self._tree.path_of(private.uncompiled(module))
        held, recorder = None, passes.recorder
        if path is not None:
            recorder = self._recorder_for_pass(path, compiled)
            if compiled or private.uncompiled(module) is not module:
                passes.holder.give_up("the model is compiled")
            held = passes.begin_pass(module, args, kwargs, self._devices)
            self._forward_step = passes.step.number if held else self._forward_step
            self.listening = Recorder.listening if recorder else ()
        frame = recorder and recorder.enter(module, args, kwargs, compiled)
        return (
            Entered(recorder, frame, held, path is not None) if frame or path is not None else None
        )

    @_handler
    def leave(self, call: Entered, output: Any) -> None:
        if call.recorder is not None and call.frame is not None:
            call.recorder.leave(call.frame, output)
        if not call.outermost:
            return
        passes = self._next
        passes.end_pass(call.held, output)
        if call.recorder is not None and not self._explicit:
            if output is intercept.FAILED and not passes.backwards:
                passes.drop_recorder()
            elif call.held is None:  # a first picture from a pass with no gradients
                self._publish(call.recorder, passes.step.number - 1)
                passes.drop_recorder()
        self._listen()

    @private.never_compile
    def pause(self) -> None:
        if self._next.recorder is not None:
            self._next.recorder.pause()
            if not self._next.thread:
                self._listen()

    def _listen(self) -> None:
        recorder = self._next.recorder
        everything = recorder is not None and recorder.armed
        self.listening = Recorder.listening if everything else self._tree.modules

    def _recorder_for_pass(self, path: str, compiled: bool) -> Recorder | None:
        passes = self._next
        if passes.recorder is not None and passes.recorder.abandoned(path):
            passes.restarts += 1
            passes.drop_recorder()
        first_picture = not self._data.traces and passes.recorder is None
        wanted = torch.is_grad_enabled() or first_picture
        if self._explicit or (wanted and passes.restarts < MAX_RESTARTS):
            if passes.recorder is None and self._due():
                self._notice_model(self._tree.parameters())
                if not compiled and not self._tree.compiled_in_place:
                    return self._new_recorder()
            elif not compiled and not self._tree.compiled_in_place:
                return passes.recorder
        self.pause()
        return None

    def _due(self) -> bool:
        asked = self._explicit or self._incidents.capture_next
        return bool(asked) or self.budget.due(self._next.step.number)

    def _new_recorder(self) -> Recorder | None:
        if self._due():
            explicit = bool(self._explicit)
            self._next.recorder = Recorder(self._tree, self._meter, self._on_error, explicit)
        return self._next.recorder

    def _notice_model(self, parameters: list[Tensor]) -> None:
        """Call on captured steps, and when the parameters have changed."""
        self._layout, self._devices = self._tree.layout, accelerators(parameters)
        if (info := self._tree.info()) != self._data.info:
            self._data.add(info)

    # Backward.

    @private.never_compile
    def scaling(self, scaler: torch.amp.GradScaler) -> None:
        self._scaling = scaler  # type: ignore[assignment]
        self.pause()

    @_handler
    def begin_backward(self, roots: Any) -> None:
        self._backward_depth += 1
        passes, scale = self._next, None
        if self._muted:
            return
        if self._backward_depth == 1:
            self.pause()
            scaler, self._scaling = self._scaling or self._scaler, None
            if scaler is not None and getattr(scaler, "is_enabled", lambda: True)():
                scale = as_pending(self._meter, private.current_scale(scaler))
            passes.begin_backward(roots, scale)
        if passes.recorder is not None:
            passes.recorder.begin_backward(roots, scale)

    @_handler
    def end_backward(self, finished: bool) -> None:
        self._backward_depth = max(self._backward_depth - 1, 0)
        passes = self._next
        if passes.recorder is not None and not self._muted:
            passes.recorder.end_backward(finished)
        if self._backward_depth or self._muted:
            return
        if not finished:
            self._abandon_passes()
        elif self._stepping:
            self._end_fused_step()
        elif passes.end_backward(self._new_recorder):
            self._after_micro_batch(passes)

    def _after_micro_batch(self, passes: Passes) -> None:
        assert passes.parameters is not None
        self._forward_step = passes.step.number
        if self._layout is not self._tree.layout:
            self._notice_model(passes.parameters)
            self._listen()
        if self._updates.saw_optimizer:
            return
        # A loop with no optimizer changes the weights before it tells us of the step.
        if passes.recorder and (self._manual or self._data.info.trainable <= _SMALL_MODEL):
            self._updates.copy_weights(list(range(len(passes.parameters))), passes.parameters)
        if self._manual and passes.recorder is None and passes.step.ready:
            self._incidents.check(passes.step, passes.finish(), passes.holder.obstacle)

    def _abandon_passes(self) -> None:
        """An exception cut a pass short: the step starts afresh."""
        self._next.drop_recorder()
        self._next = Passes(self._next.step.number, self._tree, self._meter)
        self._backward_depth, self._muted = 0, False
        self._stepping.clear()
        self._updates.close()
        self._listen()

    # The optimizer.

    @_handler
    def before_step(self, optimizer: Optimizer, closure: Callable | None) -> Callable | None:
        if closure is None:
            self._receive(optimizer)
        elif self._holdings(optimizer)[1]:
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

    def _holdings(self, optimizer: Optimizer) -> tuple[list[Tensor], Groups]:
        if self._only is not None and id(optimizer) not in self._only:
            return [], []
        parameters = self._next.parameters or self._tree.parameters()
        return parameters, groups_of(optimizer, parameters)

    def _receive(self, optimizer: Optimizer, skipped: bool = False) -> None:
        parameters, groups = self._holdings(optimizer)
        if not groups:
            return
        self._stepping[id(optimizer)] = parameters, groups
        if self._backward_depth:  # an optimizer in a gradient hook
            self._updates.receive(self._next.step, optimizer, groups, parameters)
            return
        step = self._current
        if (
            step is None
            or self._next.backwards
            or id(optimizer) in step.optimizers
            or step.layout is not self._tree.layout
        ):
            step = self._next.step
        self._updates.receive(step, optimizer, groups, parameters)
        if step.scale is not None and "found_inf" not in vars(optimizer):
            step.skips.append(Pending(skipped))
        if step is self._next.step:
            self._begin_step()
        self._updates.close()  # any copies taken in case there was no optimizer
        if step.captured and not skipped:
            self._updates.copy_weights([i for indices, _ in groups for i in indices], parameters)

    @_handler
    def after_step(self, optimizer: Optimizer) -> None:
        if not self._backward_depth:
            self._end_update(optimizer)

    @_handler
    def skipped_step(self, optimizer: Optimizer) -> None:
        self._receive(optimizer, skipped=True)
        self._end_update(optimizer)

    def _end_update(self, optimizer: Optimizer) -> None:
        step, stepping = self._current, self._stepping.pop(id(optimizer), None)
        if step is None or stepping is None:
            return
        parameters, groups = stepping
        self._end_step(step, parameters, id(optimizer))
        if step.captured or self._updates.is_new(optimizer):
            self._updates.learn(step, optimizer, groups)
            self._data.add(self._updates.info(step, parameters))

    def _end_fused_step(self) -> None:
        """Optimizers stepped in gradient hooks, during the backward pass that just ended."""
        self._stepping.clear()
        self._next.end_backward(self._new_recorder)
        self._next.step.unclipped = None
        self._next.holder.give_up("the optimizer steps during backward")
        self._end_step(self._begin_step(), self._tree.parameters(), 0)

    @_handler
    def manual_step(self) -> None:
        passes = self._next
        idle = not passes.backwards and not passes.started
        if idle and self._current and self._current.optimizers - {0}:
            return  # an optimizer has already ended this step
        self._manual = True
        parameters = passes.parameters or self._tree.parameters()
        gradients = [parameter.grad for parameter in parameters]
        received = Scaled(self._meter.norms(gradients), None)
        cleared = not any(g is not None for g in gradients) or (
            received.ready and received.norms.max() == 0
        )
        if chosen := passes.step.unclipped if cleared else received:
            passes.step.gradients.append(chosen)
        passes.holder.give_up("the weights had already changed when step() was called")
        self._end_step(self._begin_step(), parameters, 0)

    def _begin_step(self) -> Step:
        """Closes the passes, while the weights are still those that they saw."""
        passes = self._next
        step = self._current = passes.step
        step.layout = self._tree.layout
        self._next = Passes(step.number + 1, self._tree, self._meter)
        self._forward_step = max(self._forward_step, step.number)
        self._started_at = passes.started or self._ended_at
        done = passes.finish()
        recorder = passes.recorder
        if recorder is not None:
            recorder.add_parameters()
            passes.drop_recorder()
        waiting_since = time.perf_counter()
        self._meter.resolve()  # mostly a wait for the user's own kernels, so not our cost
        self._entered_at += time.perf_counter() - waiting_since
        self._reporter.flush()
        if recorder is None:
            self._incidents.check(step, done, passes.holder.obstacle)
        else:
            step.captured = True
            self.budget.spent += recorder.spent
            self._batch_size = _batch_size(done)
            self._incidents.check_captured(step, self._trace(recorder, step.number))
        self._listen()
        return step

    def _end_step(self, step: Step, parameters: list[Tensor], optimizer: int) -> None:
        self._updates.measure_weights(step, parameters)
        self._reporter.step(step)
        first, now = not step.optimizers, time.perf_counter()
        step.optimizers.add(optimizer)
        self._ended_at = now
        if not first:
            return
        self.budget.spent += now - self._entered_at
        self._entered_at = now
        elapsed, asynchronous = now - self._started_at, self._reporter.asynchronous
        seconds = self.budget.end_step(step.number, elapsed, step.captured, asynchronous)
        if step.captured:
            self._reporter.system(step.number, self._batch_size, seconds, self._devices)
            if self._updates.partial:
                self._reporter.notice("partial", PARTIAL)
        if step.captured or step.number < 16 or not step.number % 16:
            self._data.add(Status("tracking", self.budget.overhead, self.budget.interval))

    # What the user asks for.

    def record(self, values: Mapping[str, Any], step: int | None) -> None:
        self._reporter.scalars.add(values, self._forward_step if step is None else step)
        self._reporter.flush()

    @contextmanager
    def capture(self) -> Iterator[None]:
        passes = self._next
        if not self._explicit and not passes.backwards:
            passes.drop_recorder()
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
        self._notice_model(self._tree.parameters())
        recorder = self._next.recorder or self._new_recorder()
        if recorder is not None and not self._tree.compiled_in_place:
            recorder.explicit = True
            recorder.arm()
            self._listen()

    @_handler
    def _end_capture(self) -> None:
        passes = self._next
        if passes.recorder is None:
            return
        passes.recorder.explicit = False
        self.pause()
        if passes.recorder.saw_ops or passes.backwards:
            self._publish(passes.recorder, passes.step.number)
        if not passes.started and not passes.backwards:
            passes.drop_recorder()

    @_handler
    def settle(self, between_cells: bool = False) -> None:
        """Brings the run up to date, as far as the step under way has got."""
        passes = self._next
        if passes.thread or self._backward_depth or self._stepping:
            return
        if between_cells:
            self.pause()
            passes.restarts = 0
        self._reporter.resolve()
        if passes.recorder is not None and passes.recorder.unpublished:
            self._publish(passes.recorder, passes.step.number)

    def _publish(self, recorder: Recorder, step: int) -> None:
        recorder.add_parameters()
        self._reporter.resolve()
        self._data.add(*trace_records(self._trace(recorder, step)))

    def _trace(self, recorder: Recorder, step: int) -> Trace:
        if not recorder.saw_ops:
            recorder.notice(NO_PASS)
        return recorder.trace(step)


def _batch_size(passes: list) -> int:
    """The first call's batch in each micro-batch, added up."""
    return sum({held.micro_batch: held.batch_size for held in reversed(passes)}.values())
