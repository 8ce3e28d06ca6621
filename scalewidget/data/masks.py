"""Infinite and hugely negative values that a model holds on purpose.

An attention mask holds -inf, or a huge negative number, and so do the scores that it is added to.
These are the only rules for them: diagnosis, `scales()` and the browser all take their results.
"""

from __future__ import annotations

from collections.abc import Set

from .formats import FORMATS
from .trace import Trace

#: A mask's finite stand-in for -inf is at most this.
HUGE = -1e4

#: Ops that write a value the programmer chose.
_FILLS = frozenset(
    {"masked_fill", "where", "full", "full_like", "new_full", "fill", "fill_diagonal", "tensor"}
    | {"new_tensor", "setitem", "index_put", "index_fill", "scatter", "pad"}
)
#: Ops that move, shift, scale or cast masked elements, so that they are masked still.
_CARRIERS = _FILLS | frozenset(
    {"add", "sub", "mul", "div", "addmm", "baddbmm", "log_softmax", "dropout"}
    | {"max", "maximum", "amax", "min", "minimum", "clamp", "topk", "sort"}
    | {"to", "type", "type_as", "float", "half", "bfloat16", "double", "clone", "contiguous"}
    | {"cat", "stack", "split", "chunk", "unbind", "getitem", "gather", "index_select", "narrow"}
    | {"reshape", "flatten", "expand", "expand_as", "repeat", "repeat_interleave", "triu", "tril"}
)


def masks(trace: Trace) -> set[int]:
    """The nodes whose infinite or hugely negative forward values are all a mask's."""
    extreme = [
        i
        for i, stats in enumerate(trace.fwd)
        if stats is not None and (stats.infs or stats.min <= HUGE) and not stats.nans
    ]
    constants = _constants(trace) if extreme else set()
    found: set[int] = set()
    for i in extreme:
        if _is_mask(trace, i, found, i in constants):
            found.add(i)
    return found


def _is_mask(trace: Trace, index: int, known: Set[int], constant: bool) -> bool:
    node, stats = trace.nodes[index], trace.fwd[index]
    assert stats is not None
    op = node.op.rstrip("_")
    others = [s for p in node.producers if p not in known and (s := trace.fwd[p]) is not None]
    if node.kind == "parameter":
        return False
    if any(s.infs or (not stats.infs and s.min <= stats.min / 2) for s in others):
        return False  # an operand that is no mask already held such values
    if op in _FILLS:
        return True
    if any(p in known for p in node.producers):
        return not stats.infs or node.view or constant or op in _CARRIERS
    # What is left is a mask made elsewhere: zeros and one extreme value, with no gradient.
    magnitude = stats.abs_min_nonzero
    if node.requires_grad or stats.max > 0 or magnitude < max(-HUGE, -stats.min):
        return False
    if stats.zeros:
        return True
    # With no zeros it may as well be one large result, such as a log-likelihood.
    if stats.infs:
        return constant and op == "mul"
    return constant or (node.dtype in FORMATS and magnitude >= FORMATS[node.dtype].max)


def unused_infinities(trace: Trace) -> set[int]:
    """The nodes whose infinities are made from constants alone, and reach no other tensor.

    T5 takes the log of a distance of 0, and then discards it.
    """
    bad = [i for i, stats in enumerate(trace.fwd) if stats and (stats.infs or stats.nans)]
    constants = _constants(trace) if bad else set()
    found, used = set(), {trace.outputs.get(""), *trace.roots}
    for i in reversed(bad):
        if i in constants and i not in used and (stats := trace.fwd[i]) and not stats.nans:
            found.add(i)
        else:
            used.update(trace.nodes[i].producers)
    return found


def _constants(trace: Trace) -> set[int]:
    """The nodes that depend on no parameter and on no floating-point input."""
    found: set[int] = set()
    for i, node in enumerate(trace.nodes):
        if node.op not in ("parameter", "input") and found.issuperset(node.producers):
            found.add(i)
    return found
