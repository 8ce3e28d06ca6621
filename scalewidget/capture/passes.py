"""The forward and backward passes that lead up to one optimizer step."""

from __future__ import annotations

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

#: How often a step's recording starts again because its passes were thrown away.
MAX_RESTARTS = 8
#: A loop that runs backward more often than this is taken to have no steps.
MAX_MICRO_BATCHES = 4096
_RECENT = 64  # passes that one backward is looked for among
#: Autograd nodes that turn a loss into the same loss, rescaled.
_RESCALING = ("MulBackward", "DivBackward", "MeanBackward", "SumBackward", "ToCopyBackward")


def is_training() -> bool:
    """Whether a backward pass can follow a module call made now."""
    return torch.is_grad_enabled() or private.in_function_forward()


class _Backward(NamedTuple):
    parameters: list[Tensor]
    before: list[tuple[int, int | None] | None]
    losses: list[Scaled]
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
        #: Whether a module call is under way.
        self.inside = False
        #: A scaler for each loss that it has scaled, and that backward has yet to start from.
        self.scalers: list[Any] = []
        #: Whether the latest backward pass changed any `.grad`.
        self.left_gradients = False
        #: As the latest backward pass found them.
        self.parameters: list[Tensor] | None = None
        self._backward: _Backward | None = None
        self._left: list[tuple[int, int | None] | None] = []

    @property
    def exhausted(self) -> bool:
        """Whether recording was given up for this step."""
        return self.restarts >= MAX_RESTARTS or self.backwards >= MAX_MICRO_BATCHES

    def take_scaler(self, roots: Any) -> Any:
        taken = self.scalers[:1]
        del self.scalers[: len(roots) if isinstance(roots, (list, tuple)) else 1]
        return taken[0] if taken else None

    def begin_pass(
        self, module: nn.Module, args: tuple, kwargs: dict, devices: set[torch.device]
    ) -> HeldPass | None:
        self.inside = True
        if not torch.is_grad_enabled():
            if not is_training():
                return None
            self.holder.give_up("a checkpoint wraps the model from outside")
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
        self.inside = False
        if held is None or output is FAILED:
            return
        loss = returned_loss(output)
        self.holder.watch(held, output, own_loss=loss is not None)
        if loss is not None and held.module() is self._tree.root:
            held.loss = self._meter.scalar(loss)
            if isinstance(output, (Tensor, tuple, list)) and not hasattr(output, "loss"):
                node = loss.grad_fn
                held.doubted = -1 if node is None else private.sequence_of(node)

    def begin_backward(self, roots: Any, scale: Pending[float] | None) -> None:
        parameters = self._tree.parameters()
        gradients = [p.grad for p in parameters]
        before = _signature(gradients)
        if self.backwards and self._were_cleared(gradients, before):
            self._discard()
        tensors = tensors_in(roots)
        losses = []
        if all(tensor.numel() == 1 for tensor in tensors):
            losses = [Scaled(self._meter.scalar(tensor), scale) for tensor in tensors]
        if any(held.doubted is not None for held in self.holder.passes[-_RECENT:]):
            self._confirm_losses(tensors)
        self._backward = _Backward(parameters, before, losses, scale)
        self.holder.open, self.holder.reached = True, False

    def end_backward(self, new_recorder: Callable[[], Recorder | None]) -> bool:
        """Returns whether it reached the model: it may have been another model's."""
        backward, self._backward, self.holder.open = self._backward, None, False
        if backward is None:
            return False
        gradients = lns.gradients_of(backward.parameters, [p.grad for p in backward.parameters])
        left = _signature(gradients)
        changed = left != backward.before
        if not (changed or self.holder.reached or self.step.gradients):
            if self.recorder is not None:
                self.recorder.discard_backward()
            return False
        self.backwards += 1
        self.parameters, self.left_gradients, self._left = backward.parameters, changed, left
        step = self.step
        step.layout, step.scale = self._tree.layout, backward.scale
        step.unclipped = Scaled(self._meter.norms(gradients), backward.scale)
        step.backward_losses += backward.losses
        del step.backward_losses[:-MAX_MICRO_BATCHES]
        if recorder := self.recorder or new_recorder():
            recorder.end_micro_batch(gradients, backward.scale)
        return True

    def finish(self) -> list[HeldPass]:
        """Completes the step's losses, and returns the passes that backward went through."""
        done = self.holder.finished()
        if all(held.doubted is None for held in done):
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

    def restart_recorder(self) -> None:
        """What it has recorded leads nowhere. Past the limit, passes are held for a replay."""
        self.restarts += 1
        self.drop_recorder()
        if self.exhausted:
            self.holder = Holder()

    def _were_cleared(self, gradients: list[Tensor | None], signature: list) -> bool:
        """Whether the backward passes so far have left nothing for an optimizer."""
        if not self.left_gradients:  # unless they went to shards, or to untracked parameters
            return not private.in_process_group() and not self._tree.untracked
        if signature == self._left:
            return False
        norms = self._meter.norms(gradients) if any(signature) else None
        return norms is None or (norms.ready and not norms.value.max() > 0)

    def _confirm_losses(self, roots: list[Tensor]) -> None:
        """An unnamed scalar output is the loss only if backward starts from it.

        It may as well be a VAE's KL term, or the prediction for a batch of one.
        """
        starts = set()
        for root in roots:
            nodes = [root.grad_fn]
            while len(nodes) == 1 and (node := nodes[0]) is not None:
                starts.add(private.sequence_of(node))
                rescales = type(node).__name__.startswith(_RESCALING)
                nodes = [n for n, _ in node.next_functions if n is not None] if rescales else []
        for held in self.holder.passes[-_RECENT:]:
            if held.doubted in starts:
                held.doubted = None

    def _discard(self) -> None:
        """The gradients of the backward passes so far were cleared with no step."""
        self.step.backward_losses.clear()
        self.holder.passes = [held for held in self.holder.passes if not held.gradients]
        if self.recorder is not None:
            self.restarts += 1
            self.recorder.discard_micro_batches()


def _signature(gradients: Sequence[Tensor | None]) -> list[tuple[int, int | None] | None]:
    return [None if g is None else (id(g), private.version_of(g)) for g in gradients]
