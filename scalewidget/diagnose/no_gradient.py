"""`no_gradient`: trainable parameters that get no gradient, or that no optimizer holds."""

from __future__ import annotations

from collections.abc import Sequence

from ..data.finding import Finding
from ..data.records import OptimizerInfo
from .flow import Flow, is_zero
from .series import Layers
from .wording import home, line, named, some

KIND = "no_gradient"
#: A gradient in any of this many recent steps clears a parameter: experts and layers take turns.
RECENT_STEPS = 100
#: A gradient that is all zero counts after this many steps, since zero initialisation starts so.
ZERO_STEPS = 10


def suspects(flow: Flow) -> list[str]:
    """The trainable parameters that got nothing in this trace's backward pass."""
    return [
        name
        for name, i in flow.parameters.items()
        if (node := flow.nodes[i]).requires_grad
        and not node.note
        and 0 not in node.shape
        and (flow.bwd[i] is None or is_zero(flow.bwd[i]))
    ]


def missing(flow: Flow, names: Sequence[str], recent: Layers) -> tuple[Finding | None, ...]:
    """Those with no gradient, and those with a zero one. `recent` has the gradient norms."""
    absent, zero = [], []
    for name in names:
        norms = recent.of(name)
        if not len(norms) and flow.bwd[flow.parameters[name]] is None:
            absent.append(name)
        elif len(norms) >= ZERO_STEPS and not norms.any():
            zero.append(name)
    return _absent(flow, absent) if absent else None, _zero(flow, zero) if zero else None


def _absent(flow: Flow, names: list[str]) -> Finding:
    verb = "gets" if len(names) == 1 else "get"
    said = f"{some(names)} {verb} no gradient"
    read = [i for name in names if flow.consumers[i := flow.parameters[name]]]
    if not flow.trace.roots:  # no ops were seen
        message = f"{said}. Use, freeze or remove {_them(names)}."
    elif not read:
        message = f"{said}: no op reads {_them(names)}. Use, freeze or remove {_them(names)}."
    elif (cut := _cut(flow, read)) is not None:
        node = flow.nodes[cut]
        message = (
            f"{said}: the graph is cut at {named(node)}{line(node)}. "
            f"Remove the detach or no_grad, or freeze {_them(names)}."
        )
        return _finding(flow.trace.step, node.id, node.module, message, node.op)
    else:
        message = (
            f"{said}: no result of {_them(names)} reaches the loss. "
            f"Add it to the loss, or freeze {_them(names)}."
        )
    return _finding(flow.trace.step, names[0], home(names), message)


def _cut(flow: Flow, parameters: list[int]) -> int | None:
    """The last op that drops the graph on the way from these parameters to the loss."""
    leads_to_loss = set(flow.trace.roots)
    for i in reversed(range(len(flow.nodes))):
        if i in leads_to_loss:
            leads_to_loss.update(flow.nodes[i].producers)
    attached, cut = set(parameters), None
    for i, node in enumerate(flow.nodes):
        if flow.bwd[i] is None and not attached.isdisjoint(node.producers):
            if node.requires_grad and not (node.view and node.op == "detach"):
                attached.add(i)
            elif i in leads_to_loss:
                cut = i
    return cut


def _zero(flow: Flow, names: list[str]) -> Finding:
    message = (
        f"The gradient of {some(names)} has been exactly zero for {ZERO_STEPS} steps or more. "
        "Look for a factor that is zero, or an op with no slope such as round or sign."
    )
    return _finding(flow.trace.step, names[0], home(names), message)


def unheld(optimizers: OptimizerInfo, recent: Layers) -> Finding | None:
    """`recent` has the weight norms: a weight that changes is updated in some other way."""
    names = [name for name in optimizers.unheld if len(set(recent.of(name)[-8:])) <= 1]
    if not names:
        return None
    message = (
        f"No optimizer holds {some(names)}, so training never changes {_them(names)}. "
        f"Build the optimizer after the model is complete, or freeze {_them(names)}."
    )
    return _finding(optimizers.step, names[0], home(names), message)


def _them(names: Sequence[str]) -> str:
    return "it" if len(names) == 1 else "them"


def _finding(step: int, id_: str, module: str, message: str, op: str | None = None) -> Finding:
    return Finding(
        kind=KIND,
        severity="warning",
        message=message,
        step=step,
        id=id_,
        module=module,
        op=op,
        direction="bwd",
    )
