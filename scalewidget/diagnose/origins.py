"""Follows a NaN or inf back from the loss, or from a parameter's gradient, to where it was made.

Only unbroken chains of non-finite tensors are followed, so an infinity that `tanh` or `softmax`
absorbs is never blamed. Statistics hold counts, not positions: where chains meet, the most
credible origin wins, and then the one that ran first.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from ..data.formats import FORMATS
from ..data.masks import masks
from ..data.trace import Node
from .flow import Flow, is_bad, op_name
from .singular import backward_trap, forward_trap

_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "new_empty"})


class Cause(IntEnum):
    """Most credible first. Among ranks, the one with the lowest made the value."""

    FORWARD = 0
    #: Written where ops have no rows, or no values.
    UNSEEN = 1
    #: BatchNorm's statistics are often spoiled by the very fault that is being traced.
    BUFFER = 2
    UNINITIALISED = 3
    MASK = 4
    BACKWARD = 5
    UNSEEN_BACKWARD = 6
    #: It was in the gradient that reached the model's output.
    OUTSIDE = 7
    #: It is in a parameter's gradient, but no op of this pass can have put it there.
    RECEIVED = 8


class Origin(NamedTuple):
    cause: Cause
    #: The node whose op made it, else the first that holds it.
    at: int
    #: Backward: the node whose gradient it was first seen in.
    seen: int = -1


def origin(flow: Flow) -> Origin | None:
    if not any(map(is_bad, flow.fwd)) and not any(map(is_bad, flow.bwd)):
        return None
    reached = forward_origins(flow)
    found = [
        reached[i]
        for i in _results(flow)
        if i in reached and not (reached[i].cause is Cause.MASK and flow.nodes[i].shape)
    ]
    if not found:
        return _backward_origin(flow)
    return min(_side_branches(flow, reached), default=min(found))


def _side_branches(flow: Flow, reached: dict[int, Origin]) -> list[Origin]:
    """Origins among the ops that only a later micro-batch ran.

    Their rows come after the loss, and no row lists them as read, though they were.
    """
    end = max(flow.trace.roots, default=len(flow.nodes))
    return [
        found
        for i, found in reached.items()
        if found.at > end
        and found.cause is Cause.FORWARD
        and (flow.bwd[i] is not None or not flow.nodes[i].requires_grad)
        and not flow.consumers[i]
    ]


def _results(flow: Flow) -> list[int]:
    trace = flow.trace
    if trace.roots:
        return list(trace.roots)
    ops = [i for i, node in enumerate(flow.nodes) if node.kind == "activation"]
    loss = [i for i in ops[-1:] if not flow.nodes[i].shape]
    if "" in trace.outputs:
        return [*loss, trace.outputs[""]]
    return loss + sorted(trace.outputs.values())[-1:]


def forward_origins(flow: Flow) -> dict[int, Origin]:
    """For each non-finite tensor, where its NaN came from, or its inf if it has no NaN."""
    masked = masks(flow.trace)
    nans: dict[int, Origin] = {}
    infs: dict[int, Origin] = {}
    for i, (node, stats) in enumerate(zip(flow.nodes, flow.fwd, strict=True)):
        if stats is not None and not is_bad(stats):
            continue
        from_nans = [nans[p] for p in node.producers if p in nans]
        from_infs = [infs[p] for p in node.producers if p in infs]
        if stats is None:  # unmeasured, so it may pass on whatever it was given
            for known, given in ((nans, from_nans), (infs, from_infs)):
                if given:
                    known[i] = min(given)
            continue
        own = Origin(Cause.MASK if i in masked else _own_cause(flow, i), i)
        if stats.infs:
            infs[i] = min(from_infs, default=own)
        if stats.nans:
            # An op that turns a mask into NaN is at fault. One that is given an overflow is not.
            overflows = [o for o in from_infs if o.cause is not Cause.MASK]
            if forward_trap(flow, i, nan=True):
                overflows = [own]
            nans[i] = min([*from_nans, *overflows], key=lambda o: o.cause, default=own)
            nans[i] = min((o for o in from_nans if o.cause == nans[i].cause), default=nans[i])
    return infs | nans


def _own_cause(flow: Flow, index: int) -> Cause:
    node = flow.nodes[index]
    if node.op == "buffer":
        return Cause.BUFFER
    unmeasured = [flow.nodes[p] for p in node.producers if flow.fwd[p] is None]
    if any(producer.op in _UNINITIALISED for producer in unmeasured):
        return Cause.UNINITIALISED
    if unmeasured or node.op == "compiled" or node.indirect:
        return Cause.UNSEEN
    return Cause.FORWARD


def _backward_origin(flow: Flow) -> Origin | None:
    stack = [i for i in flow.parameters.values() if is_bad(flow.bwd[i])]
    if not flow.parameters:  # a bare graph whose leaves have no names
        stack = [i for i, n in enumerate(flow.nodes) if not n.producers and is_bad(flow.bwd[i])]
    seen, found = set(stack), []
    while stack:
        index = stack.pop()
        readers = _differentiated_readers(flow, index)
        bad = [reader for reader in readers if is_bad(flow.bwd[reader])]
        if not bad:
            found.append(_made_by(flow, index, readers))
        stack += [reader for reader in bad if reader not in seen]
        seen.update(bad)
    return min(found, key=lambda o: (o.cause is Cause.RECEIVED, -o.at), default=None)


def _differentiated_readers(flow: Flow, index: int) -> list[int]:
    """The ops that send it a gradient. Rows with none, as in a custom Function, are skipped."""
    readers: list[int] = []
    stack, seen = [index], {index}
    while stack:
        for reader in flow.consumers[stack.pop()]:
            if reader in seen or flow.nodes[reader].op in ("detach", "data"):
                continue
            seen.add(reader)
            (stack if flow.bwd[reader] is None else readers).append(reader)
    return readers


def _made_by(flow: Flow, index: int, readers: list[int]) -> Origin:
    """The gradient of `index` is not finite, though that of each op that read it is."""
    node = flow.nodes[index]
    if flow.hides_after(index):
        return Origin(Cause.UNSEEN_BACKWARD, index, index)
    if index in flow.trace.roots:
        return Origin(Cause.OUTSIDE, index, index)
    if not readers:
        return Origin(Cause.RECEIVED, index, index)

    def suspicion(reader: int) -> tuple[bool, bool, float]:
        operands = (reader, *flow.nodes[reader].producers)
        spoiled = any(is_bad(flow.fwd[i]) for i in operands)
        trapped = bool(backward_trap(flow, reader) or custom_function(flow, reader))
        return trapped, spoiled, _largest_gradient(flow, reader, index)

    reader = max(readers, key=suspicion)
    trapped, spoiled, largest = suspicion(reader)
    if flow.nodes[reader].op == "compiled":
        return Origin(Cause.UNSEEN_BACKWARD, reader, index)
    limit = min(_largest(node), _largest(flow.nodes[reader]))
    if node.kind == "parameter" and not (trapped or spoiled or largest >= limit):
        return Origin(Cause.RECEIVED, index, index)
    return Origin(Cause.BACKWARD, reader, index)


def _largest(node: Node) -> float:
    return FORMATS.get(node.dtype, FORMATS["float32"]).max


def _largest_gradient(flow: Flow, reader: int, index: int) -> float:
    """A rough bound on what the reader's backward can send to one of its operands."""
    arrived = flow.bwd[reader]
    assert arrived is not None
    bound = arrived.mean_abs * arrived.numel * flow.trace.loss_scale
    if op_name(flow.nodes[reader]) not in ("add", "sub"):
        others = (flow.fwd[p] for p in flow.nodes[reader].producers if p != index)
        bound *= max((s.abs_max for s in others if s is not None and s.finite), default=1)
    return bound


def custom_function(flow: Flow, index: int) -> str:
    """The name of the user's own `autograd.Function` whose result this is, or ""."""
    labels = (n.label for n in flow.trace.graph.nodes if n.row == index and n.kind == "function")
    return next((label[:-8] for label in labels if label.endswith("Backward")), "")
