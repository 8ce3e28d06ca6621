"""`dead`: an activation that is all zero or saturated, and so lets no gradient through."""

from __future__ import annotations

import math

from ...data.finding import Finding
from ...data.stats import Stats
from ...data.trace import LOSS_MODULE
from ..flow import Flow, is_zero, op_name
from ..wording import at_node, named, span

KIND = "dead"
#: Smaller tensors can be all zero by chance.
MIN_ELEMENTS = 16
#: The share of an op's values, over all its calls, that must be stuck. ReLU needs them all.
STUCK_SHARE = 0.99
#: Beyond these magnitudes the slope is under about 0.001. Powers of two, to be read from the bins.
SATURATES = {"tanh": 4, "sigmoid": 8, "erf": 4, "hardsigmoid": 4}
#: Below these inputs the slope is under about 0.001.
FLAT_BELOW = {"relu": 0, "gelu": -4, "hardswish": -3, "silu": -9, "mish": -9}
FLAT_BELOW |= dict.fromkeys(("elu", "selu", "celu", "softplus"), -7)
#: For ops whose limits or gates can't be seen: the most gradient that counts as none, as a share.
BLOCKED_GAIN = 1e-6
_GATED = frozenset(
    {"clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6", "threshold"}
    | {"lstm", "gru", "rnn_tanh", "rnn_relu"}
    | {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}
)
#: Softmax is saturated when the probability-weighted mean probability is above this.
ONE_HOT = 0.999

_WATCHED = {*SATURATES, *FLAT_BELOW, *_GATED, "softmax"}


def findings(flow: Flow) -> list[Finding]:
    watched = [
        i
        for i, node in enumerate(flow.nodes)
        if op_name(node) in _WATCHED
        and node.requires_grad
        and node.producers
        and node.module != LOSS_MODULE
        and (flow.bwd[i] is not None or op_name(node) not in _GATED)
    ]
    stuck = {i for i in watched if _is_stuck(flow, i)}
    if not stuck:
        return []
    # A recurrent cell is dead only if it is so at nearly every call.
    sites: dict[object, list[int]] = {}
    for i in watched:
        node = flow.nodes[i]
        site = node.module, node.op, node.source, *flow.feeding_parameters(i)
        sites.setdefault(site, []).append(i)
    found: dict[str, Finding] = {}
    for calls in sites.values():
        dead = [i for i in calls if i in stuck]
        sizes = {i: math.prod(flow.nodes[i].shape) for i in calls}
        if sum(sizes[i] for i in dead) < max(MIN_ELEMENTS, STUCK_SHARE * sum(sizes.values())):
            continue
        node = flow.nodes[dead[0]]
        if not (found and is_zero(flow.fwd[node.producers[0]])):  # starved by an earlier one
            found.setdefault(node.module, _finding(flow, dead[0]))
    return list(found.values())


def _is_stuck(flow: Flow, index: int) -> bool:
    node = flow.nodes[index]
    op, result, given = op_name(node), flow.fwd[index], flow.fwd[node.producers[0]]
    if result is None or given is None or not result.finite or node.indirect:
        return False
    if op in FLAT_BELOW:
        return given.max <= FLAT_BELOW[op]
    if op in SATURATES:
        return _count_from(given, SATURATES[op]) + given.infs >= STUCK_SHARE * given.numel
    if op == "softmax":
        return 0 < result.mean < 1 and not given.infs and result.rms**2 >= ONE_HOT * result.mean
    arrived = flow.bwd[index]
    passed = [s for p in node.producers if (s := flow.bwd[p]) is not None]
    if arrived is None or is_zero(arrived) or not passed:
        return False
    return all(stats.abs_max <= BLOCKED_GAIN * arrived.abs_max for stats in passed)


def _count_from(stats: Stats, magnitude: int) -> int:
    return int(stats.exp_counts[max(magnitude.bit_length() - 1 - stats.exp_low, 0) :].sum())


def _finding(flow: Flow, index: int) -> Finding:
    node, result = flow.nodes[index], flow.fwd[index]
    given = flow.fwd[node.producers[0]]
    assert given is not None
    state = "is all zero" if is_zero(result) else "is saturated"
    feeders = [(s.abs_max, p, s) for p in flow.feeding_parameters(index) if (s := flow.fwd[p])]
    advice = "Normalise its input"
    if feeders:
        _, largest, stats = max(feeders)
        advice = f"Check {named(flow.nodes[largest])} ({span(stats)}), and the learning rate"
    message = (
        f"{named(node)} {state} and lets no gradient through, given input {span(given)}. {advice}."
    )
    return at_node(KIND, "warning", flow.trace, index, "fwd", message)
