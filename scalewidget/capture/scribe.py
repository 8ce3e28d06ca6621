"""Decides which ops, inputs and outputs get rows, and has the tape write them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..measure import is_measurable
from ..measure import torch_private as private
from .assemble import Recording
from .ops import Op, calling_line
from .recompute import Recomputation
from .rows import Call, Pass, Row
from .tape import Tape
from .values import named_tensors, tensors_in

#: Tensors in one micro-batch, and in a whole step, past which the trace is cut.
MAX_TENSORS = 30_000
MAX_STEP_TENSORS = 300_000


class Scribe:
    def __init__(
        self,
        tape: Tape,
        recording: Recording,
        recomputation: Recomputation,
        guard: Callable[..., Any],
    ) -> None:
        self._tape, self._recording, self._recomputation = tape, recording, recomputation
        self._guard = guard
        self.within = Pass("", 0)
        #: The innermost module of the model that is running, and its path. None between passes.
        self.module: nn.Module | None = None
        self.path: str | None = None
        #: Whether ops between passes get rows even if they have nothing to do with the model.
        self.everything = False
        #: Called with a tensor that an op is about to overwrite.
        self.before_write: Callable[[Tensor], None] | None = None
        self.next_micro_batch()

    def next_micro_batch(self) -> None:
        self._limit = min(len(self._tape.rows) + MAX_TENSORS, MAX_STEP_TENSORS)

    def inputs(self, module: nn.Module, args: tuple, kwargs: dict) -> None:
        try:
            signature = inspect.signature(private.uncompiled(module).forward)
            arguments = dict(signature.bind(*args, **kwargs).arguments)
        except (TypeError, ValueError, RuntimeError):
            arguments = {"args": args, **kwargs}
        at = Call("input", self.path, self.within)
        for label, tensor in named_tensors(arguments):
            if is_measurable(tensor) and self._has_room():
                self._tape.row_for(tensor, at, module, label.removeprefix("kwargs."))

    def outputs(self, output: Any) -> None:
        if self.path is None or not self._has_room():
            return
        at = Call("", self.path, self.within)
        rows = [self._tape.row_for(t, at, self.module) for t in _floats(tensors_in(output))]
        if rows:  # a loss that comes with the real output doesn't stand for the module
            self.within.outputs[self.path] = next((row for row in rows if row.shape), rows[0])

    def run(self, op: Op, func: Callable, args: tuple, kwargs: dict) -> Any:
        """The op mode's handler."""
        __tracebackhide__ = True
        op, producers = op.given(kwargs), None
        inputs = tensors_in((args, kwargs) if kwargs else args)
        if op.in_place:  # its target must be measured before it changes
            producers = self._guard(self._read_target, op, inputs)
        sequence = private.next_sequence()
        output = func(*args, **kwargs)
        self._guard(self.record, op, inputs, producers, op.written(args, output), sequence)
        return output

    def record(
        self, op: Op, inputs: list[Tensor], producers: list[Row] | None, output: Any, sequence: int
    ) -> None:
        outputs = tensors_in(output)
        if not any(map(is_measurable, outputs)):
            return
        floats = _floats(inputs)
        if producers is None and not self._wanted(floats):
            return
        call, nodes = self._call(op), range(sequence, private.next_sequence())
        if producers is None:
            producers = self._tape.producers(floats, call, self.module)
        rows = self._tape.add(op, call, floats, producers, outputs, nodes)
        if not torch.is_grad_enabled():
            self._recomputation.note(sequence, rows)

    def _read_target(self, op: Op, inputs: list[Tensor]) -> list[Row] | None:
        if self.before_write and inputs:
            self.before_write(inputs[0])
        if not self._wanted(floats := _floats(inputs)):
            return None
        return self._tape.producers(floats, self._call(op), self.module)

    def _wanted(self, floats: list[Tensor]) -> bool:
        if not self.everything and self.path is None:
            # Between a pass and its backward, only what may lead to the loss is of interest.
            tape = self._tape
            if not any(
                torch.is_grad_enabled() if tape.is_parameter(t) else tape.find(t) for t in floats
            ):
                return False
        return self._has_room()

    def _has_room(self) -> bool:
        if len(self._tape.rows) < self._limit:
            return True
        self._recording.cut = True
        notice = (
            f"The trace was cut at its limit of {MAX_TENSORS:,} tensors in a pass "
            f"({MAX_STEP_TENSORS:,} in a step). Use a shorter input to see it all."
        )
        self._recording.notices[notice] = None
        return False

    def _call(self, op: Op) -> Call:
        return Call(op.name, self.path, self.within, calling_line())


def _floats(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if is_measurable(tensor)]
