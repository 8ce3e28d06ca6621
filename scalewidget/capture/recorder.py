"""Records every op of one step: follows module calls, runs the op mode, and ends in a `Trace`."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..data.graph import Graph
from ..data.trace import Origin, Trace
from ..measure import Meter, Pending, is_measurable
from ..measure import torch_private as private
from . import autograd_walk
from .assemble import Recording, assemble
from .gradients import GradientHooks, Life
from .intercept import FAILED, Watcher
from .opaque import COMPILED, opacity
from .ops import Op, OpMode
from .recompute import UNFOLLOWED, Recomputation
from .rows import Call, Gradient, Pass
from .scribe import Scribe
from .tape import Tape
from .tree import ModelTree, class_name
from .values import tensors_in

NO_PASS = (
    "No forward pass could be followed in this step, so only the parameters are shown. "
    "Ops inside torch.compile can't be seen."
)


class _Everything:
    def __contains__(self, key: object) -> bool:
        return True


class _Frame(NamedTuple):
    module: nn.Module
    #: None for a module that is no part of the model.
    path: str | None
    #: For a module whose inside is not watched: its op, its arguments, the next sequence number.
    opaque: tuple[str, list[Tensor], int] | None
    #: Where the scribe was before this call.
    outer: tuple[nn.Module | None, str | None]


class Recorder(Watcher):
    listening = _Everything()

    def __init__(
        self,
        tree: ModelTree,
        meter: Meter,
        on_error: Callable[[Exception], None],
        explicit: bool = False,
    ) -> None:
        """`explicit`: the user asked for this capture, so nothing is left out to stay invisible."""
        self._tree, self._meter, self._on_error = tree, meter, on_error
        #: Seconds spent in op and gradient handlers.
        self.spent = 0.0
        self._hooks = GradientHooks(meter, self._guard)
        self._tape = Tape(tree, meter, self._hooks)
        self._recomputation = Recomputation(self._tape, self._guard)
        self._recording = Recording(self._tape.rows, self._tape.named)
        self._scribe = Scribe(self._tape, self._recording, self._recomputation, self._guard)
        self._mode = OpMode(self._scribe.run)
        self.explicit = explicit
        self._frames: list[_Frame] = []
        self._thread = threading.get_ident()
        self._life: Life | None = None
        self._lives: list[weakref.ref[Life]] = []
        self._first_lives: dict[str, weakref.ref[Life]] = {}
        self._backward_depth = 0
        self._before_backward: tuple[int, Graph | None] = (0, None)
        self._published = (0, 0)
        self.closed = False

    @property
    def explicit(self) -> bool:
        return self._scribe.everything

    @explicit.setter
    def explicit(self, asked: bool) -> None:
        self._scribe.everything = asked

    def guard_writes(self, before_write: Callable[[Tensor], None]) -> None:
        """Has a function called with each tensor that an op is about to overwrite."""
        self._scribe.before_write = before_write

    @property
    def armed(self) -> bool:
        return self._mode.armed

    @property
    def saw_ops(self) -> bool:
        return len(self._tape.rows) > len(self._tape.named)

    @property
    def unpublished(self) -> bool:
        """Whether `trace` would give anything new."""
        return self.saw_ops and self._published != self._progress

    @property
    def _progress(self) -> tuple[int, int]:
        return len(self._recording.passes), self._recording.micro_batches

    def abandoned(self, path: str) -> bool:
        """Whether this module's earlier pass was dropped with no backward, as in evaluation."""
        fresh = not self._recording.micro_batches and not self.explicit
        return fresh and path in self._first_lives and self._first_lives[path]() is None

    def arm(self) -> None:
        """Starts recording now, ahead of any module call."""
        self._begin_pass("")
        self._mode.arm()

    def pause(self) -> None:
        if not self._frames:
            self._mode.lift()

    def resume(self) -> None:
        """The mode outlives a pass only for the sake of the loss, while there can be a backward."""
        eager = COMPILED.notice not in self._recording.notices
        if not (self._frames or self.explicit or (eager and self._alive())):
            self._mode.lift()
        elif not self._mode.armed:
            self._mode.arm()

    def close(self) -> None:
        self.closed = True
        self._frames.clear()
        self._scribe.module = None
        self._mode.close()
        self._hooks.close()
        self._tape.forget_tensors()

    def enter(self, module: nn.Module, args: tuple, kwargs: dict, compiled: bool) -> _Frame | None:
        if self._frames and (self._frames[-1].opaque or threading.get_ident() != self._thread):
            return None
        if compiled or self._backward_depth or self.closed:
            return None
        path = self._tree.path_of(private.uncompiled(module))
        if path is None and not self._mode.armed:
            return None
        scribe, opaque = self._scribe, None
        outer = scribe.module, scribe.path
        with private.no_torch_function():
            if path is not None:
                scribe.module, scribe.path = module, path
                if outer[1] is None:
                    self._begin_pass(path)
                    scribe.inputs(module, args, kwargs)
            if reason := opacity(module, (args, kwargs), self.explicit):
                self.notice(reason.notice)
                opaque = reason.op, tensors_in((args, kwargs)), private.next_sequence()
        frame = _Frame(module, path, opaque, outer)
        self._frames.append(frame)
        if opaque:
            self._mode.lift()
        elif not self._mode.armed:
            self._mode.arm()
        return frame

    def leave(self, call: _Frame, output: Any) -> None:
        if not self._frames or self._frames[-1] is not call:
            return
        if output is not FAILED:
            with private.no_torch_function():
                self._add_outputs(call, output)
        self._frames.pop()
        self._scribe.module, self._scribe.path = call.outer
        if self._scribe.path is None:
            self._life = None
        if output is FAILED and not self._frames and not self.explicit:
            self._mode.lift()
        else:
            self.resume()

    def begin_backward(self, roots: Any, scale: Pending[float] | None = None) -> None:
        self._backward_depth += 1
        self._mode.lift()
        with private.no_torch_function():
            tensors = tensors_in(roots)
            if self._backward_depth > 1:
                if self._recomputation.unseen:
                    self.notice(UNFOLLOWED)
                self._recomputation.follow(autograd_walk.reachable(tensors))
                return
            self._hooks.open, self._hooks.scale, self._hooks.reached = True, scale, []
            self._before_backward = len(self._recording.roots), self._recording.graph
            self._tape.hook_inputs(tensors)
            self._start_from(tensors)

    def end_backward(self, finished: bool) -> None:
        self._backward_depth = max(self._backward_depth - 1, 0)
        if not self._backward_depth:
            self._hooks.open = False
            self._recomputation.finish()

    def end_micro_batch(
        self, gradients: Sequence[Tensor | None], scale: Pending[float] | None = None
    ) -> None:
        """Takes the parameters' gradients so far, in the order of the tree's layout."""
        self.add_parameters()
        for name, gradient in zip(self._tree.layout.names, gradients, strict=True):
            if gradient is not None and name in self._tape.named:
                self._tape.named[name].bwd = [Gradient(self._meter.stats(gradient), scale)]
        self._recording.micro_batches += 1
        self._recording.scale = scale
        self._scribe.next_micro_batch()
        self._tape.forget_tensors()
        self._lives.clear()

    def discard_backward(self) -> None:
        """It was another model's, though it ran through ops that follow this one."""
        for row in self._hooks.reached:
            row.bwd.pop()
        roots, self._recording.graph = self._before_backward
        del self._recording.roots[roots:]

    def discard_micro_batches(self) -> None:
        """Their gradients were cleared before any optimizer saw them."""
        self._recording.discard_micro_batches()

    def add_parameters(self) -> None:
        """Gives a row to each parameter that no op has read."""
        with private.no_torch_function():
            parameters = self._tree.parameters()
            for name, parameter in zip(self._tree.layout.names, parameters, strict=True):
                if is_measurable(parameter):
                    self._tape.parameter(name, parameter, Call("", "", self._scribe.within))

    def notice(self, text: str) -> None:
        self._recording.notices[text] = None

    def trace(self, step: int, origin: Origin = "step", keep: bool = False) -> Trace:
        """The meter must have been resolved."""
        self._published = self._progress
        modules = {path: class_name(module) for path, module in self._tree.named_modules()}
        trace = assemble(self._recording, step, origin, keep, modules)
        trace = replace(trace, aliases=self._tree.layout.first_names)
        return trace if self.saw_ops else replace(trace, notices=(*trace.notices, NO_PASS))

    def _guard(self, work: Callable[..., Any], *args: Any) -> Any:
        if self.closed:
            return None
        start = time.perf_counter()
        try:
            with private.no_torch_function():
                return work(*args)
        except Exception as error:
            self.closed = True
            self._on_error(error)
        finally:
            self.spent += time.perf_counter() - start

    def _alive(self) -> bool:
        return any(life() is not None for life in reversed(self._lives))

    def _begin_pass(self, path: str) -> None:
        self._thread = threading.get_ident()
        if not self._lives:
            self._tape.index_model()
        self._scribe.within = Pass(path, self._recording.micro_batches, self.explicit)
        self._recording.passes.append(self._scribe.within)
        self._life = Life()
        self._hooks.life = weakref.ref(self._life, self._graph_freed)
        self._lives.append(self._hooks.life)
        self._first_lives.setdefault(path, self._hooks.life)

    def _graph_freed(self, _: object) -> None:
        if not self.explicit and threading.get_ident() == self._thread and not self._alive():
            self.pause()

    def _add_outputs(self, frame: _Frame, output: Any) -> None:
        if frame.opaque:
            name, inputs, sequence = frame.opaque
            if frame.path is not None:
                inputs = [*inputs, *frame.module.parameters()]
            self._scribe.record(Op(name, False), inputs, None, output, sequence)
        if frame.path is not None:
            self._scribe.outputs(output)

    def _start_from(self, roots: list[Tensor]) -> None:
        """Ties a backward pass to the rows: where it starts, and its autograd graph."""
        recording, tape = self._recording, self._tape
        if recording.graph is None and not recording.cut:
            walk = autograd_walk.walk(roots)
            functions: Any = walk.functions
            located = [*map(tape.locate, functions), *map(tape.find, roots)]
            if any(located):
                recording.graph, recording.graph_rows = walk.graph, located
        else:
            functions = autograd_walk.reachable(roots)
        self._recomputation.follow(functions)
        for root in roots:
            row, node = tape.find(root), root.grad_fn
            while row is None and node is not None:  # past a loss scale, which has no row
                row, node = tape.locate(node), next(iter(node.next_functions), [None])[0]
            if row is not None:
                recording.roots.append(row)
