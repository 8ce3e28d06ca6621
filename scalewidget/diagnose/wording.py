"""Phrases that the rules' messages share."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Literal

from ..data.finding import Finding, Severity
from ..data.stats import Stats
from ..data.trace import LOSS_MODULE, Node, Trace


def number(value: float) -> str:
    if 1000 <= abs(value) < 100_000:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def percent(share: float) -> str:
    """Only the whole is 100%."""
    return f"{share:.0%}" if share < 0.99 or share == 1 else f"{min(share, 0.999):.1%}"


def span(stats: Stats) -> str:
    if not stats.finite:
        return "no finite value"
    if stats.min == stats.max:
        return f"all {number(stats.min)}"
    return f"{number(stats.min)} to {number(stats.max)}"


def place(module: str) -> str:
    return {"": "the model", LOSS_MODULE: "the loss"}.get(module, module)


def named(node: Node) -> str:
    if node.op == "input":
        return f"the input {node.label}".rstrip()
    if node.op in ("parameter", "buffer"):
        return node.id
    return f"{node.op} in {place(node.module)}"


def line(node: Node) -> str:
    """The source line in brackets, with a space before it; or nothing."""
    if node.source is None:
        return ""
    file, at, code = node.source
    shown = code if len(code) <= 80 else code[:79] + "…"
    return f" ({os.path.basename(file)}:{at}{f': `{shown}`' if shown else ''})"


def some(names: Sequence[str]) -> str:
    if len(names) <= 2:
        return " and ".join(names)
    return f"{names[0]} and {len(names) - 1:,} more parameters"


def common_module(paths: Iterable[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def home(parameters: Iterable[str]) -> str:
    """The innermost module that holds all of these parameters."""
    return common_module(name.rpartition(".")[0] for name in parameters)


def at_node(
    kind: str,
    severity: Severity,
    trace: Trace,
    index: int,
    direction: Literal["fwd", "bwd"],
    message: str,
) -> Finding:
    node = trace.nodes[index]
    return Finding(
        kind=kind,
        severity=severity,
        message=message,
        step=trace.step,
        id=node.id,
        module=node.module,
        op=node.op,
        direction=direction,
    )
