"""Runs a step's passes again under full capture.

A fault between captures is thereby still caught at the step where it first appears.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...data.trace import Trace
from ...measure.adapters import is_readable
from ...torch_api.undo import Undo
from ...torch_api.unseen import set_autocast, with_torch_function
from ..loop.step import Pass, Step
from ..trace.ops import calling_line
from ..trace.source_lines import source_at
from ..tree import ModelTree, accelerators
from ..values import anchor_of, copied_call, tensors_in
from .holder import HeldCall
from .side_pass import SidePass
from .state import Unreplayable


class Replay(NamedTuple):
    #: What capturing the step would have given, but for the ops outside the model.
    trace: Trace
    #: For a step whose capture was due, whether the model returned what it had returned then.
    same_outputs: bool


def replay(tree: ModelTree, step: Step) -> Replay:
    """Raises `Unreplayable`, or whatever the model does."""
    if not step.passes:
        raise Unreplayable("its forward pass could not be followed")
    passes = sorted(set(step.passes), key=lambda pass_: pass_.serial)
    calls = {pass_: _held(pass_) for pass_ in passes}
    norms = []
    with Undo() as undo:
        side = SidePass(tree, undo, replay=True, scale=step.scale.value if step.scale else 1)
        meter = side.context.meter
        undo.enter(with_torch_function)
        for _, micro_batch in groupby(passes, lambda pass_: pass_.micro_batch):
            arrivals = []
            for pass_ in micro_batch:
                held = calls[pass_]
                outputs = tensors_in(_run(pass_.module(), held))
                side.pause()
                arrivals += [(anchor_of(outputs[i]), g) for i, g in held.gradients.items()]
                norms += [(was, meter.norms([outputs[i]])) for i, was in held.norms.items()]
            for root, seed in arrivals:
                # One output may feed another, as logits feed a loss. What was held is the total
                # that arrived, so it replaces what the other output passes back.
                root.register_hook(lambda _, seed=seed: seed)
            side.backward([root for root, _ in arrivals], [seed for _, seed in arrivals])
    trace = _without_caller(side.trace(step.number, "replay"))
    pairs = ((was.value.values[0], now.value.values[0]) for was, now in norms)
    return Replay(trace, all(math.isclose(a, b, rel_tol=1e-3) for a, b in pairs))


def _held(pass_: Pass) -> HeldCall:
    if pass_.held is None:
        raise Unreplayable(pass_.obstacle)
    if not all(borrowed.intact for borrowed in pass_.held.borrowed):
        raise Unreplayable("one of its inputs, too large to copy, has been overwritten since")
    if not all(map(is_readable, pass_.held.gradients.values())):
        raise Unreplayable("the memory of its gradients has been freed")
    return pass_.held


def _without_caller(trace: Trace) -> Trace:
    """Ops of torch's own modules have the nearest user's line, which here is `optimizer.step()`."""
    caller = calling_line()
    line = caller and source_at(*caller)[:2]
    nodes = (
        replace(n, source=None) if n.source and n.source[:2] == line else n for n in trace.nodes
    )
    return replace(trace, nodes=tuple(nodes))


def _run(module: Any, held: HeldCall) -> Any:
    args, kwargs = copied_call(*held.arguments, _own_copy)
    if module.training != held.training:
        module.train(held.training)
    held.random.restore()
    with Undo() as undo:
        devices = accelerators(tensors_in(held.arguments))
        for device in {"cpu", *held.autocast, *(device.type for device in devices)}:
            set_autocast(device, held.autocast.get(device), undo)
        return module(*args, **kwargs)


def _own_copy(value: Any) -> Any:
    """The model may write to its input, which may be the user's own."""
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value
