"""`non_finite`: the op that made the NaN or inf that reached the loss or a gradient."""

from dataclasses import replace
from typing import NamedTuple

from ..data.finding import Finding
from ..data.formats import FORMATS
from ..data.masks import masks
from ..data.stats import Stats
from ..data.trace import LOSS_MODULE
from .flow import Flow, is_bad, op_name
from .origins import Cause, Origin, forward_origins, origin
from .singular import backward_trap, forward_trap
from .wording import at_node, line, named, number, place, span

KIND = "non_finite"
#: A result with NaN but no inf counts as an overflow if an input exceeds the dtype's largest value
#: raised to this power.
OVERFLOW_ROOT = 0.5

OUTSIDE_ADVICE = (
    "Check the loss function and its targets; to see its ops, run that batch in "
    "`with tracker.capture():`."
)
_UNSEEN_ADVICE = "Track the model uncompiled and without include= or exclude= to see the op."


class Fault(NamedTuple):
    cause: Cause
    finding: Finding

    @property
    def inherited(self) -> bool:
        """It was in the model's state before the pass, so an earlier step may be to blame."""
        return self.finding.op in ("parameter", "buffer")


def fault(flow: Flow) -> Fault | None:
    found = origin(flow)
    if found is None:
        return None
    if (source := _dropped_source(flow, found)) is not None:
        did, _ = _forward_fault(flow, source)
        message = (
            f"{did}, which the forward pass drops but the backward pass of "
            f"{named(flow.nodes[found.at])} spreads. Prevent them, or mask them before that op."
        )
        return Fault(source.cause, at_node(KIND, "error", flow.trace, source.at, "fwd", message))
    backward = found.cause >= Cause.BACKWARD
    message = _backward_message(flow, found) if backward else ". ".join(_forward_fault(flow, found))
    finding = at_node(KIND, "error", flow.trace, found.at, "bwd" if backward else "fwd", message)
    if found.cause in (Cause.UNSEEN, Cause.UNSEEN_BACKWARD, Cause.OUTSIDE):
        finding = replace(finding, op=None)
    if found.cause is Cause.OUTSIDE:
        finding = replace(finding, module=LOSS_MODULE)
    if flow.seeded and found.cause is Cause.BACKWARD and _overflowed_backward(flow, found):
        doubt = " The probe's gradient is made up, so a real one may fit."
        finding = replace(finding, severity="note", message=message + doubt)
    return Fault(found.cause, finding)


def _dropped_source(flow: Flow, found: Origin) -> Origin | None:
    """An earlier op whose NaN or inf never reach the loss, but spoil this op's derivative."""
    if found.cause is not Cause.BACKWARD:
        return None
    reached = forward_origins(flow)
    sources = [reached[p] for p in flow.nodes[found.at].producers if p in reached]
    return min((source for source in sources if source.cause is Cause.FORWARD), default=None)


def _what(stats: Stats | None) -> str:
    assert stats is not None
    counts = ((stats.nans, "NaN"), (stats.infs, "inf"))
    return " and ".join(f"{count:,} {name}" for count, name in counts if count)


def _inputs(flow: Flow, index: int) -> str:
    """The ranges of what the op read, after a comma; or nothing."""
    parts = []
    for p in flow.nodes[index].producers[:4]:
        if (stats := flow.fwd[p]) is not None and stats.numel:
            node = flow.nodes[p]
            name = node.id.rpartition(".")[2] if node.op in ("parameter", "buffer") else "input"
            parts.append(f"{named(node) if name.isdigit() else name} {span(stats)}")
    return f", given {', '.join(parts)}" if parts else ""


def _forward_fault(flow: Flow, found: Origin) -> tuple[str, str]:
    """What happened, and what to try."""
    node, stats = flow.nodes[found.at], flow.fwd[found.at]
    assert stats is not None
    name, what = named(node), _what(stats)
    if found.cause is Cause.MASK:
        return (
            f"The infinite mask from {name} reached the loss{line(node)}",
            "Check that no target is a masked position.",
        )
    if node.op == "input":
        return f"{what} came in with {name}", "The model did not make them: check the batch."
    if node.op in ("parameter", "buffer"):
        return (
            f"{name} held {what} before the pass began",
            "Check its initialisation, the checkpoint, and any code that writes to it.",
        )
    if node.op == "constant":
        where = place(node.module)
        return f"A tensor that {where} reads held {what} already", "Check where it is made."
    if found.cause is Cause.UNINITIALISED:
        return (
            f"{name} left {what} from uninitialised memory{line(node)}",
            "Fill all of the tensor, or start from torch.zeros.",
        )
    if found.cause is Cause.UNSEEN:
        unseen = "an op before or inside it whose values can't be seen"
        return f"{what} first show at {name}, but may come from {unseen}", _UNSEEN_ADVICE
    did, advice = _forward_reason(flow, found.at, stats)
    return f"{name} {did}{_inputs(flow, found.at)}{line(node)}", advice


def _forward_reason(flow: Flow, index: int, stats: Stats) -> tuple[str, str]:
    node, made = flow.nodes[index], f"made {_what(stats)}"
    op, operands = op_name(node), flow.operands(index)
    if trap := forward_trap(flow, index, nan=bool(stats.nans)):
        return f"{made} because {trap.reason}", trap.advice
    if stats.nans and any(is_bad(flow.fwd[p]) for p in masks(flow.trace) & {*node.producers}):
        if "softmax" in op or "attention" in op:
            return f"{made} from a mask", "Check for a row in which every position is masked."
        return f"{made} from a mask's infinities", "Apply the mask with masked_fill, after this op."
    limit = FORMATS[node.dtype].max if node.dtype in FORMATS else float("inf")
    if operands and (stats.infs or any(s.abs_max > limit**OVERFLOW_ROOT for s in operands)):
        advice = "Find what makes its inputs so large"
        if op == "exp":
            advice = "Subtract the maximum first, as softmax and logsumexp do"
        wider = ", or run it in bfloat16 or float32" if node.dtype == "float16" else ""
        return f"overflowed {node.dtype} and {made}", f"{advice}{wider}."
    if op in ("cross_entropy", "nll_loss"):
        return made, "Check for a batch whose targets are all ignored."
    if any(not s.numel for s in operands):
        return f"{made} from an empty tensor", "Skip the op when nothing is selected."
    return made, "Check that it is defined for these inputs and its other arguments."


def _spoiled_operand(flow: Flow, index: int) -> int | None:
    return next((i for i in (*flow.nodes[index].producers, index) if is_bad(flow.fwd[i])), None)


def _overflowed_backward(flow: Flow, found: Origin) -> bool:
    return flow.nodes[found.seen].dtype == "float16" and not backward_trap(flow, found.at)


def _backward_message(flow: Flow, found: Origin) -> str:
    node, what = flow.nodes[found.at], _what(flow.bwd[found.seen])
    name = named(node)
    if found.cause is Cause.OUTSIDE:
        return (
            f"The model's output was finite, but the gradient that came back to it held {what}, so "
            f"a loss computed outside the model made them. {OUTSIDE_ADVICE}"
        )
    if found.cause is Cause.UNSEEN_BACKWARD:
        return (
            f"{what} first show in the gradient at {name}, made by the backward pass of an op that "
            f"can't be seen. {_UNSEEN_ADVICE}"
        )
    if found.cause is Cause.RECEIVED:
        return (
            f"The gradient of {name} holds {what} that no op seen in this pass made. Check "
            "gradient hooks, penalties on the weights, other ranks, and that gradients are zeroed."
        )
    made, advice = f"made {what}", "Check the op's derivative at these inputs."
    spoiled = _spoiled_operand(flow, found.at)
    if custom := flow.custom_functions.get(found.at):
        name, advice = f"{custom} ({name})", f"Check {custom}.backward."
    elif spoiled is not None:
        source = named(flow.nodes[forward_origins(flow)[spoiled].at])
        made += f" from non-finite values of {source} that the forward pass later drops"
        advice = "Mask or clamp before the op, not after it: backward multiplies them by 0."
    elif trap := backward_trap(flow, found.at):
        made, advice = f"{made} because {trap.reason}", trap.advice
    elif _overflowed_backward(flow, found):
        made, advice = f"overflowed float16 and {made}", "Lower the loss scale, or use bfloat16."
    arrived = flow.bwd[found.at]
    assert arrived is not None
    gradient = f", with gradients up to {number(arrived.abs_max * flow.trace.loss_scale)}"
    given = f"{_inputs(flow, found.at)}{gradient}{line(node)}"
    return f"The backward pass of {name} {made}{given}. {advice}"
