"""Holds what it takes to run a step's passes again, and runs them under full capture.

A fault between captures is thereby still caught at the step where it first appears.
"""

from __future__ import annotations

import enum
import numbers
import weakref
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.trace import Trace
from ..measure import Meter, Pending
from ..measure import torch_private as private
from .ops import calling_line
from .preserve import RandomState, accelerators
from .side_pass import side_backward, side_pass
from .source_lines import source_at
from .tree import ModelTree
from .values import map_tensors, tensors_in

#: Inputs and output gradients held for one step. Past it the step can't be replayed.
MAX_HELD_BYTES = 512 * 2**20
MAX_HELD_PASSES = 4096
#: Outputs held for one step, to tell a fault of the loss from one of the model that doesn't recur.
MAX_OUTPUT_BYTES = 64 * 2**20

_IMMUTABLE = (numbers.Number, str, bytes, enum.Enum, range, torch.dtype, torch.device, np.generic)


class HeldPass:
    """One outermost module call made with gradients on."""

    __slots__ = (
        *("__weakref__", "autocast", "batch_size", "call", "doubted", "gradients", "hook", "loss"),
        *("micro_batch", "module", "outputs", "random", "summed", "training"),
    )

    def __init__(self, module: nn.Module, micro_batch: int) -> None:
        self.module = weakref.ref(module)
        self.training = module.training
        self.micro_batch = micro_batch
        #: Copies of the arguments, with whether each required a gradient.
        self.call: Any = None
        self.random: RandomState | None = None
        self.autocast: list[tuple[str, torch.dtype]] = []
        #: By output: what backward brought, None if it was too big to hold.
        self.gradients: dict[int, Tensor | None] = {}
        #: By output: its values, which share its memory, and the version that they had.
        self.outputs: dict[int, tuple[Tensor, int | None]] = {}
        self.hook: weakref.ref[_OutputHook] | None = None
        self.loss: Pending[float] | None = None
        #: If the loss is an unnamed scalar that may be none: its node's sequence number.
        self.doubted: int | None = None
        #: The model already divided its loss among the micro-batches.
        self.summed = False
        self.batch_size = 0

    @property
    def dropped(self) -> bool:
        """No backward came, and none can."""
        return not self.gradients and (self.hook is None or self.hook() is None)

    def bad_outputs(self) -> bool:
        """Whether an output that backward went through is known to have held NaN or +inf."""
        with private.unobserved():
            return any(
                private.version_of(values) == version and not (values < torch.inf).all()
                for position, (values, version) in self.outputs.items()
                if position in self.gradients
            )


class _OutputHook:
    __slots__ = ("__weakref__", "held", "holder", "output", "position")

    def __init__(self, holder: Holder, held: HeldPass, position: int, output: int) -> None:
        # Weakly, so that a graph the user keeps does not keep our copies.
        self.holder, self.held = weakref.ref(holder), weakref.ref(held)
        self.position, self.output = position, output

    def __call__(self, gradients: tuple[Tensor | None, ...]) -> None:
        holder, held, gradient = self.holder(), self.held(), gradients[self.output]
        if holder is not None and held is not None and gradient is not None and holder.open:
            holder.arrived(held, self.position, gradient)


class Holder:
    """The passes of one step."""

    def __init__(self) -> None:
        self.passes: list[HeldPass] = []
        #: Why the step can't be replayed, or "".
        self.obstacle = ""
        #: Whether a backward pass is under way, and whether it has reached any of the passes.
        self.open = False
        self.reached = False
        self._bytes = self._output_bytes = 0

    def hold(self, held: HeldPass, args: tuple, kwargs: dict, devices: set[torch.device]) -> None:
        """Call as the pass begins."""
        if self.passes and not (count := len(self.passes)) & (count - 1):
            self._drop_dead_passes()
        if len(self.passes) >= MAX_HELD_PASSES:
            self.give_up(f"it has over {MAX_HELD_PASSES:,} model calls")
            return
        self.passes.append(held)
        for device in {"cpu", *(device.type for device in devices)}:
            if torch.is_autocast_enabled(device):
                held.autocast.append((device, torch.get_autocast_dtype(device)))
        if not self.obstacle:
            call = map_tensors((args, kwargs), self._copy, self._check)
            if not self.obstacle:
                held.call, held.random = call, RandomState(devices)

    def watch(self, held: HeldPass, output: Any, own_loss: bool) -> None:
        """Call as the pass ends, to hear what gradient arrives at each output.

        The model's `own_loss` tells as much as its other outputs, which are then not held.
        """
        for position, tensor in enumerate(tensors_in(output)):
            anchor = _anchor(tensor)
            if (node := private.grad_fn_of(anchor)) is not None:
                hook = _OutputHook(self, held, position, anchor.output_nr)
                node.register_prehook(hook)
                held.hook = held.hook or weakref.ref(hook)
                if not own_loss or tensor.numel() == 1:
                    self._hold_output(held, position, tensor)

    def _hold_output(self, held: HeldPass, position: int, tensor: Tensor) -> None:
        if self.obstacle or type(tensor) is not Tensor or not tensor.is_floating_point():
            return
        size = _size(tensor)
        if tensor.layout is torch.strided and self._output_bytes + size <= MAX_OUTPUT_BYTES:
            self._output_bytes += size
            with private.unobserved():
                held.outputs[position] = tensor.detach(), private.version_of(tensor)

    def arrived(self, held: HeldPass, position: int, gradient: Tensor) -> None:
        self.reached = True
        if position in held.gradients:
            self.give_up("backward ran more than once through one forward pass")
        with private.no_torch_function():
            fits = self._fits(gradient) and not gradient.requires_grad
        held.gradients[position] = gradient if fits else None

    def give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        for held in self.passes:
            held.call, held.outputs, held.gradients = None, {}, dict.fromkeys(held.gradients)

    def finished(self) -> list[HeldPass]:
        """The passes that backward went through."""
        return [held for held in self.passes if held.gradients]

    def _drop_dead_passes(self) -> None:
        self.passes = [held for held in self.passes if not held.dropped]
        kept = [(held.call, held.gradients) for held in self.passes]
        self._bytes = sum(map(_size, tensors_in(kept)))
        self._output_bytes = sum(map(_size, tensors_in([held.outputs for held in self.passes])))

    def _fits(self, tensor: Tensor) -> bool:
        self._bytes += _size(tensor)
        if self._bytes > MAX_HELD_BYTES and not self.obstacle:
            self.give_up(f"its inputs and output gradients take over {MAX_HELD_BYTES >> 20} MiB")
        return not self.obstacle

    def _copy(self, tensor: Tensor) -> Tensor | None:
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            return self._check(tensor)
        if not self._fits(tensor):
            return None
        with private.unobserved():  # the loop may refill the same tensor for each micro-batch
            if tensor.requires_grad:
                return tensor.detach().clone().requires_grad_()
            return tensor.clone()

    def _check(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy()
        if not isinstance(value, _IMMUTABLE):
            self.give_up(
                f"the model was given a {type(value).__name__}, which a replay could change"
            )
        return value


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _anchor(output: Tensor) -> Tensor:
    """An in-place op on a view drops its `grad_fn`, but not that of its base."""
    base = private.base_of(output)
    return base if base is not None and base.numel() == output.numel() else output


def replay(tree: ModelTree, passes: list[HeldPass], step: int, scale: float) -> Trace:
    """The trace that capturing the step would have given, but for ops outside the model."""
    meter = Meter()
    gradients: list[Tensor | None] = []
    with (
        private.with_torch_function(),
        side_pass(tree, meter, explicit=False) as recorder,
        torch.enable_grad(),
    ):
        for _, micro_batch in groupby(passes, lambda held: held.micro_batch):
            arrivals = []
            for held in micro_batch:
                outputs = tensors_in(_run(held))
                recorder.pause()
                arrivals += [(_anchor(outputs[i]), g) for i, g in held.gradients.items()]
            roots, seeds = [root for root, _ in arrivals], [seed for _, seed in arrivals]
            for root, seed in arrivals:
                # One output may feed another, as logits feed a loss. What was held is the total
                # that arrived, so it replaces what the other output passes back.
                root.register_hook(lambda _, seed=seed: seed)
            gradients = side_backward(recorder, tree, roots, seeds, gradients, Pending(scale))
    return _without_caller(recorder.trace(step, "replay", keep=True))


def _without_caller(trace: Trace) -> Trace:
    """Ops of torch's own modules have the nearest user's line, which here is `optimizer.step()`."""
    caller = calling_line()
    line = caller and source_at(*caller)[:2]
    nodes = (
        replace(n, source=None) if n.source and n.source[:2] == line else n for n in trace.nodes
    )
    return replace(trace, nodes=tuple(nodes))


def _run(held: HeldPass) -> Any:
    module = held.module()
    assert module is not None
    assert held.random is not None
    args, kwargs = map_tensors(held.call, Tensor.clone, lambda other: other)
    if module.training != held.training:
        module.train(held.training)
    held.random.restore()
    with ExitStack() as stack:
        wanted = dict(held.autocast)
        for device in {"cpu", *wanted, *(d.type for d in accelerators(tensors_in(held.call)))}:
            # With no cache of cast weights: an open autocast block of the user's would share it.
            enabled = device in wanted
            stack.enter_context(torch.autocast(device, wanted.get(device), enabled, False))
        return module(*args, **kwargs)
