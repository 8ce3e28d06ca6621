"""A trace of a tensor's autograd graph, with no model behind it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...data.graph import Graph
from ...data.stats import Stats
from ...data.trace import Node, Trace
from ...measure import Meter, describe
from ...measure.adapters import encoded, gradients_of, libraries
from ...torch_api.autograd import set_gradients_aside
from ...torch_api.undo import Undo
from .autograd_walk import leaf_of, op_of, walk

NO_VALUES = "Autograd does not keep this value. Name the tensor in params= to see it."


def trace_of_tensor(root: Tensor, params: Mapping[str, Tensor]) -> Trace:
    """Runs backward, if the graph still allows it, without freeing it or touching `.grad`."""
    root, params = libraries.unwrap(root), libraries.unwrap_named(params)
    graph, named, functions = walk([root], params)
    made, encodings = libraries.survey(functions, root)
    alive = {functions.index(tensor.grad_fn): tensor for tensor in made}
    meter = Meter()
    with Undo() as undo:
        # Any backward pass adds to the `.grad` of a tensor that retains it.
        set_gradients_aside((t for t in (root, *params.values()) if t.retains_grad), undo)
        gradients, notices = _gradients(root, functions, made, encodings, meter)
    values = alive | {i: params[name] for i, name in named.items()}
    values.update({i: t for i, f in enumerate(functions) if (t := leaf_of(f)) is not None})
    last = max(len(functions) - 1, 0)
    values[last] = root
    producers: dict[int, list[int]] = {}
    shapes = {}
    for source, target, shape in graph.edges:
        producers.setdefault(target, []).append(source)
        shapes[source] = shape or ()
    counts: Counter[str] = Counter()
    nodes = []
    for i, function in enumerate(functions or [None]):
        name = graph.nodes[i].label if graph.nodes[i].kind == "leaf" else ""
        op = op_of(function) if graph.nodes[i].kind == "function" else "input"
        shape, dtype = describe(values[i]) if i in values else (shapes[i], describe(root)[1])
        nodes.append(
            Node(
                id=name or f":{op}#{counts[op]}",
                module=name.rpartition(".")[0],
                op="parameter" if name else op,
                kind="parameter" if name else "input" if op == "input" else "activation",
                shape=shape,
                dtype=dtype,
                producers=tuple(dict.fromkeys(producers.get(i, ()))),
                requires_grad=function is not None,
                label=named.get(i, ""),
                note="" if i in values else NO_VALUES,
            )
        )
        counts[op] += not name
    forward = {i: meter.stats(tensor) for i, tensor in values.items()}
    meter.resolve()

    def column(measured: Mapping[int, Any]) -> tuple[Stats | None, ...]:
        found = (measured[i].value if i in measured else None for i in range(len(nodes)))
        return tuple(stats if isinstance(stats, Stats) else None for stats in found)

    return Trace(
        step=0,
        nodes=tuple(nodes),
        fwd=column(forward),
        bwd=column(gradients),
        roots=(last,) if gradients else (),
        graph=Graph(
            tuple(replace(n, row=min(i, last)) for i, n in enumerate(graph.nodes)), graph.edges
        ),
        origin="probe",
        notices=notices,
    )


def _gradients(
    root: Tensor, functions: list[Any], alive: list[Tensor], encodings: Mapping, meter: Meter
) -> tuple[dict[int, Any], tuple[str, ...]]:
    if not functions:
        return {}, ("This tensor has no graph: it was made under no_grad, or detached.",)
    leaves = {i: leaf for i, f in enumerate(functions) if (leaf := leaf_of(f)) is not None}
    measured: dict[int, Any] = {}

    def hook(i: int) -> Any:
        def measure(arrived: tuple[Tensor | None, ...]) -> None:
            if (gradient := next((g for g in arrived if g is not None), None)) is not None:
                measured[i] = meter.stats(encoded.real(gradient, encodings.get(functions[i])))

        return functions[i].register_prehook(measure)

    handles = [hook(i) for i in range(len(functions)) if i not in leaves]
    notices: tuple[str, ...] = ()
    found: tuple[Tensor | None, ...]
    if root.numel() != 1:
        notices = ("The tensor is no scalar, so these are the gradients of its sum.",)
    try:
        ones = [encoded.encoded_like(torch.ones_like(root), root)]
        with torch.random.fork_rng([]), Undo() as undo:
            libraries.prepare_backward([*alive, *leaves.values()], [root], ones, undo)
            found = torch.autograd.grad(root, list(leaves.values()), ones, True, allow_unused=True)
    except RuntimeError as error:
        measured.clear()
        found = tuple(leaf.grad for leaf in leaves.values())
        freed = "have already been freed" in str(error)
        cause = "Backward has already freed this graph" if freed else str(error).partition("\n")[0]
        notices = (f"{cause.rstrip('.')}, so only the leaves show gradients, from their .grad.",)
    finally:
        for handle in handles:
            handle.remove()
    gradients_of(list(leaves.values()), found)
    measured.update(
        {i: meter.stats(g) for i, g in zip(leaves, found, strict=True) if g is not None}
    )
    return measured, notices
