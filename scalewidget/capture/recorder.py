"""Records every op of one step: follows module calls, runs the op mode, and ends in a `Trace`."""

from __future__ import annotations

import inspect
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.graph import Graph
from ..data.trace import Origin, Trace
from ..measure import Meter, Pending, is_measurable
from ..measure import torch_private as private
from . import autograd_walk
from .assemble import Recording, assemble
from .gradients import GradientHooks, Life
from .intercept import FAILED, Watcher
from .ops import Op, OpMode, calling_line
from .recompute import UNFOLLOWED, Recomputation
from .rows import Call, Gradient, Pass
from .tape import Tape
from .tree import ModelTree, class_name
from .values import named_tensors, tensors_in

#: Tensors in one micro-batch, and in a whole step, past which the trace is cut.
MAX_TENSORS = 30_000
MAX_STEP_TENSORS = 300_000

COMPILED = (
    "Ops inside compiled code can't be seen, only what enters and leaves it. "
    "Track the uncompiled model to see them."
)
NO_PASS = (
    "No forward pass could be followed in this step, so only the parameters are shown. "
    "Ops inside torch.compile can't be seen."
)
FAST_PATH = (
    "Frozen attention layers in eval mode run as one fused op, as they do untracked. "
    "`with capture():` opens them."
)
_FUSING = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class _Everything:
    def __contains__(self, key: object) -> bool:
        return True


class _Frame(NamedTuple):
    module: nn.Module
    #: None for a module that is no part of the model.
    path: str | None
    #: For a module whose inside is not watched: the op that stands for it, and its arguments.
    opaque: tuple[str, list[Tensor], int] | None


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
        self.explicit = explicit
        #: Seconds spent in op and gradient handlers.
        self.spent = 0.0
        #: Called with a tensor that an op is about to overwrite.
        self.before_write: Callable[[Tensor], None] | None = None
        self._hooks = GradientHooks(meter, self._guard)
        self._tape = Tape(tree, meter, self._hooks)
        self._recomputation = Recomputation(self._tape, self._guard)
        self._mode = OpMode(self._op)
        self._recording = Recording(self._tape.rows, self._tape.named)
        self._pass = Pass("", 0, explicit)
        self._frames: list[_Frame] = []
        self._thread = threading.get_ident()
        self._life: Life | None = None
        self._lives: list[tuple[str, weakref.ref[Life]]] = []
        self._row_limit = MAX_TENSORS
        self._backward_depth = 0
        self._before_backward: tuple[int, Graph | None] = (0, None)
        self._published = (0, 0)
        self.closed = False

    @property
    def inside(self) -> bool:
        """Whether a module call is under way."""
        return bool(self._frames)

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
        return fresh and any(p == path and life() is None for p, life in self._lives)

    def arm(self) -> None:
        """Starts recording now, ahead of any module call."""
        self._begin_pass("")
        self._mode.arm()

    def pause(self) -> None:
        if not self._frames:
            self._mode.lift()

    def resume(self) -> None:
        """The mode outlives a pass only for the sake of the loss, while there can be a backward."""
        if not (self._frames or self.explicit or (self._alive() and COMPILED not in self._notices)):
            self._mode.lift()
        elif not self._mode.armed:
            self._mode.arm()

    def close(self) -> None:
        self.closed = True
        self._frames.clear()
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
        with private.no_torch_function():
            if path is not None and self._module_path() is None:
                self._begin_pass(path)
                self._add_inputs(module, path, args, kwargs)
            stand_in = self._stand_in(module, args, kwargs)
            opaque = stand_in and (stand_in, tensors_in((args, kwargs)), private.next_sequence())
        frame = _Frame(module, path, opaque or None)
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
        ended = call.path is not None and self._module_path() is None
        if ended:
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
        self._row_limit = min(len(self._tape.rows) + MAX_TENSORS, MAX_STEP_TENSORS)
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
                    self._tape.parameter(name, parameter, Call("", "", self._pass))

    def notice(self, text: str) -> None:
        self._notices[text] = None

    def trace(self, step: int, origin: Origin = "step", keep: bool = False) -> Trace:
        """The meter must have been resolved."""
        self._published = self._progress
        modules = {path: class_name(module) for path, module in self._tree.named_modules()}
        trace = assemble(self._recording, step, origin, keep, modules)
        return trace if self.saw_ops else replace(trace, notices=(*trace.notices, NO_PASS))

    @property
    def _notices(self) -> dict[str, None]:
        return self._recording.notices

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

    def _module_path(self) -> str | None:
        for frame in reversed(self._frames):
            if frame.path is not None:
                return frame.path
        return None

    def _alive(self) -> bool:
        return any(life() is not None for _, life in reversed(self._lives))

    def _begin_pass(self, path: str) -> None:
        self._thread = threading.get_ident()
        if not self._lives:
            self._tape.index_model()
        self._pass = Pass(path, self._recording.micro_batches, self.explicit)
        self._recording.passes.append(self._pass)
        self._life = Life()
        self._hooks.life = weakref.ref(self._life, self._graph_freed)
        self._lives.append((path, self._hooks.life))

    def _graph_freed(self, _: object) -> None:
        if not self.explicit and threading.get_ident() == self._thread and not self._alive():
            self.pause()

    def _stand_in(self, module: nn.Module, args: tuple, kwargs: dict) -> str:
        """The op that stands for a module that must run with no mode active, or ""."""
        if isinstance(module, torch.jit.ScriptModule) or private.uncompiled(module) is not module:
            self.notice(COMPILED)
            return "compiled"
        if isinstance(module, _FUSING) and not module.training and not self.explicit:
            # Any mode turns off torch's fused path, which changes the last bits of the result.
            tensors = (*tensors_in((args, kwargs)), *module.parameters())
            if not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
                self.notice(FAST_PATH)
                return "fused_attention"
        return ""

    def _has_room(self) -> bool:
        if len(self._tape.rows) >= self._row_limit:
            self._recording.cut = True
            self.notice(
                f"The trace was cut at its limit of {MAX_TENSORS:,} tensors in a pass "
                f"({MAX_STEP_TENSORS:,} in a step). Use a shorter input to see it all."
            )
        return len(self._tape.rows) < self._row_limit

    def _add_inputs(self, module: nn.Module, path: str, args: tuple, kwargs: dict) -> None:
        try:
            signature = inspect.signature(private.uncompiled(module).forward)
            arguments = dict(signature.bind(*args, **kwargs).arguments)
        except (TypeError, ValueError, RuntimeError):
            arguments = {"args": args, **kwargs}
        at = Call("input", path, self._pass)
        for label, tensor in named_tensors(arguments):
            if is_measurable(tensor) and self._has_room():
                self._tape.row_for(tensor, at, module, label.removeprefix("kwargs."))

    def _add_outputs(self, frame: _Frame, output: Any) -> None:
        if frame.opaque:
            name, inputs, sequence = frame.opaque
            if frame.path is not None:
                inputs = [*inputs, *frame.module.parameters()]
            self._record(Op(name, False), inputs, None, output, sequence)
        if frame.path is None or not self._has_room():
            return
        at = Call("", frame.path, self._pass)
        tensors = [t for t in tensors_in(output) if is_measurable(t)]
        rows = [self._tape.row_for(tensor, at, frame.module) for tensor in tensors]
        if rows:  # a loss that comes with the real output doesn't stand for the module
            self._pass.outputs[frame.path] = next((row for row in rows if row.shape), rows[0])

    def _op(self, op: Op, func: Callable, args: tuple, kwargs: dict) -> Any:
        __tracebackhide__ = True
        op, producers = op.given(kwargs), None
        inputs = tensors_in((args, kwargs) if kwargs else args)
        if op.in_place:  # its target must be measured before it changes
            producers = self._guard(self._before_write, op, inputs)
        sequence = private.next_sequence()
        output = func(*args, **kwargs)
        self._guard(self._record, op, inputs, producers, op.written(args, output), sequence)
        return output

    def _before_write(self, op: Op, inputs: list[Tensor]) -> list | None:
        if self.before_write and inputs:
            self.before_write(inputs[0])
        floats = [t for t in inputs if is_measurable(t)]
        return self._producers(floats, self._call(op)) if self._wanted(floats) else None

    def _wanted(self, floats: list[Tensor]) -> bool:
        if not self.explicit and self._module_path() is None:
            # Between a pass and its backward, only what may lead to the loss is of interest.
            tape = self._tape
            if not any(
                torch.is_grad_enabled() if tape.is_parameter(t) else tape.find(t) for t in floats
            ):
                return False
        return self._has_room()

    def _call(self, op: Op) -> Call:
        return Call(op.name, self._module_path(), self._pass, calling_line())

    def _producers(self, floats: list[Tensor], call: Call) -> list:
        module = next((f.module for f in reversed(self._frames) if f.path is not None), None)
        return self._tape.producers(floats, call, module)

    def _record(
        self, op: Op, inputs: list[Tensor], producers: list | None, output: Any, sequence: int
    ) -> None:
        outputs = tensors_in(output)
        if not any(map(is_measurable, outputs)):
            return
        floats = [t for t in inputs if is_measurable(t)]
        if producers is None and not self._wanted(floats):
            return
        call, nodes = self._call(op), range(sequence, private.next_sequence())
        if producers is None:
            producers = self._producers(floats, call)
        rows = self._tape.add(op, call, floats, producers, outputs, nodes)
        if not torch.is_grad_enabled():
            self._recomputation.note(sequence, rows)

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
