"""`update_ratio`: updates that are far too large, or too small for the dtype to register."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ..data.finding import Finding
from ..data.formats import FORMATS
from .flow import Flow
from .series import Series
from .wording import home, number, percent, some

KIND = "update_ratio"
#: ‖Δw‖/‖w‖ of a weight matrix in one step; after the first steps, less is too much.
TOO_LARGE, TOO_LARGE_LATER, FIRST_STEPS = 0.5, 0.2, 100
#: Weights that start below this root mean square, as LoRA's do, are meant to change wholly.
STARTS_AT_ZERO = 1e-4
#: Too small is below this share of the dtype's rounding error: then nearly no element moved.
TOO_SMALL = 1 / 16
#: A gradient with more zeros than this, such as an embedding's, is expected to move few elements.
SPARSE_SHARE = 0.5
#: Warm-up and the end of a decay are passed over: the rate must be this share of its peak.
FULL_RATE = 0.5


def started_at_zero(flow: Flow) -> set[str]:
    return {
        name
        for name, i in flow.parameters.items()
        if (stats := flow.fwd[i]) is not None and stats.rms < STARTS_AT_ZERO
    }


def too_large(
    step: int, ratios: Mapping[str, float], flow: Flow, from_zero: set[str]
) -> Finding | None:
    limit = TOO_LARGE if step <= FIRST_STEPS else TOO_LARGE_LATER
    names = [
        name
        for name, i in flow.parameters.items()
        if limit < ratios.get(name, 0) < math.inf
        and sum(size > 1 for size in flow.nodes[i].shape) > 1
        and name not in from_zero
    ]
    if not names:
        return None
    names.sort(key=lambda name: -ratios[name])
    message = (
        f"One update moved {some(names)} by {'up to ' * (len(names) > 1)}"
        f"{percent(ratios[names[0]])} of the weights' own size, where about 0.1% is usual. "
        "Lower the learning rate, or warm it up."
    )
    return _finding(step, names, message)


def at_full_rate(step: int, rates: Series) -> bool:
    steps, values = rates
    now = values[steps <= step][-1:]
    if not len(now):
        return True
    after = values[steps > step][:1]
    return bool(now[0] >= FULL_RATE * values.max() > 0 and not (after > now[0]).any())


def too_small(
    step: int, ratios: Mapping[str, float], flow: Flow, rates: Mapping[str, float]
) -> Finding | None:
    """`rates` has the parameters' own learning rates, if they differ. `flow` is of this step."""
    names = []
    for name, i in flow.parameters.items():
        node, gradient = flow.nodes[i], flow.bwd[i]
        fmt = FORMATS.get(node.dtype)
        if (
            fmt is not None
            and ratios.get(name, math.inf) < TOO_SMALL * fmt.roundoff
            and (len(node.shape) > 1 or node.dtype != "float32")
            and gradient is not None
            and gradient.zeros < SPARSE_SHARE * gradient.numel
            and rates.get(name, 1) > 0
        ):
            names.append(name)
    if not names:
        return None
    dtype = flow.nodes[flow.parameters[names[0]]].dtype
    advice = "Raise the learning rate"
    if dtype != "float32":
        advice = "Keep the weights in float32 and use autocast, or raise the learning rate"
    message = (
        f"Updates to {some(names)} are lost to rounding: they change by at most "
        f"{number(max(ratios[name] for name in names))} of their size, and {dtype} resolves "
        f"{number(FORMATS[dtype].roundoff)}. {advice}."
    )
    return _finding(step, names, message)


def _finding(step: int, names: list[str], message: str) -> Finding:
    return Finding(
        kind=KIND, severity="warning", message=message, step=step, id=names[0], module=home(names)
    )
