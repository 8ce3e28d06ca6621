"""The forward and backward passes that lead up to one optimizer step."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..measure import Meter, Pending, lns
from ..measure import torch_private as private
from .budget import Budget
from .intercept import FAILED
from .recorder import Recorder
from .replay import HeldPass, Holder
from .steps import Scaled, Step
from .tree import ModelTree
from .values import returned_loss, tensors_in


class _Backward(NamedTuple):
    parameters: list[Tensor]
    before: list[tuple[int, int | None] | None]
    loss: Scaled | None
    scale: Pending[float] | None


class Passes:
    """Everything up to the optimizer: it fills in a `Step`, and a recorder if there is one."""

    def __init__(self, number: int, tree: ModelTree, meter: Meter, budget: Budget) -> None:
        self._tree, self._meter, self._budget = tree, meter, budget
        self.step = Step(number, tree.layout)
        self.holder = Holder()
        self.recorder: Recorder | None = None
        #: How often what the recorder had was thrown away.
        self.restarts = 0
        #: Backward passes that reached the model.
        self.backwards = 0
        #: The thread of the outermost module call under way.
        self.thread: int | None = None
        #: As the latest backward pass found them.
        self.parameters: list[Tensor] | None = None
        self._backward: _Backward | None = None
        self._left_gradients = False

    def begin_pass(
        self, module: nn.Module, args: tuple, kwargs: dict, devices: set[torch.device]
    ) -> HeldPass | None:
        self.thread = threading.get_ident()
        if not torch.is_grad_enabled():
            return None
        self.step.started = self.step.started or time.perf_counter()
        held = HeldPass(module, self.backwards)
        held.summed = kwargs.get("num_items_in_batch") is not None
        if self.recorder is not None:
            self.holder.give_up("its passes were being recorded")
            sized = [t for t in tensors_in((args, kwargs)) if t.ndim and not t.is_nested]
            held.batch_size = len(sized[0]) if sized else 0
        self.holder.hold(held, args, kwargs, devices)
        return held

    def end_pass(self, held: HeldPass | None, output: Any) -> None:
        self.thread = None
        if held is None or output is FAILED:
            return
        self.holder.watch(held, output)
        if held.module() is self._tree.root and (loss := returned_loss(output)) is not None:
            held.loss = self._meter.scalar(loss)

    def begin_backward(self, roots: Any, scale: Pending[float] | None) -> None:
        parameters = self._tree.parameters()
        before = _signature([p.grad for p in parameters])
        if self._left_gradients and not any(before):
            self._discard()
        tensors = tensors_in(roots)
        loss = None
        if len(tensors) == 1 and tensors[0].numel() == 1:
            loss = Scaled(self._meter.scalar(tensors[0]), scale)
        self._backward = _Backward(parameters, before, loss, scale)
        self.holder.open, self.holder.reached = True, False

    def end_backward(self, new_recorder: Callable[[], Recorder | None]) -> bool:
        """Returns whether it reached the model: it may have been another model's."""
        backward, self._backward, self.holder.open = self._backward, None, False
        if backward is None:
            return False
        gradients = lns.gradients_of(backward.parameters, [p.grad for p in backward.parameters])
        if any(backward.before):
            changed = _signature(gradients) != backward.before
        else:  # as after `zero_grad`
            changed = any(gradient is not None for gradient in gradients)
        if not (changed or self.holder.reached or self.step.gradients):
            if self.recorder is not None:
                self.recorder.discard_backward()
            return False
        self.backwards += 1
        self.parameters, self._left_gradients = backward.parameters, changed
        step = self.step
        step.layout, step.scale = self._tree.layout, backward.scale
        step.unclipped = Scaled(self._meter.norms(gradients), backward.scale)
        if backward.loss is not None:
            step.backward_losses.append(backward.loss)
        if recorder := self.recorder or new_recorder():
            recorder.end_micro_batch(gradients, backward.scale)
        return True

    def finish(self) -> list[HeldPass]:
        """Completes the step's losses, and returns the passes that backward went through."""
        done = self.holder.finished()
        self.step.returned_losses = [held.loss for held in done if held.loss is not None]
        self.step.sum_returned = any(held.summed for held in done)
        if self.recorder is not None:  # the first call's batch in each micro-batch, added up
            self.step.batch_size = sum({h.micro_batch: h.batch_size for h in done[::-1]}.values())
        return done

    def drop_recorder(self) -> None:
        if self.recorder is not None:
            self.recorder.close()
            self._budget.spent += self.recorder.spent
            self.step.recorded = True
            self.recorder = None

    def _discard(self) -> None:
        """The gradients of the backward passes so far were cleared with no step."""
        self.step.backward_losses.clear()
        self.holder.passes = [held for held in self.holder.passes if not held.gradients]
        if self.recorder is not None:
            self.restarts += 1
            self.recorder.discard_micro_batches()


def _signature(gradients: Sequence[Tensor | None]) -> list[tuple[int, int | None] | None]:
    return [None if g is None else (id(g), private.version_of(g)) for g in gradients]
