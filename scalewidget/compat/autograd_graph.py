"""`make_autograd_graph`, with the signature that xlnstorch gives it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..capture.trace.autograd_walk import walk
from ..measure.adapters.libraries import unwrap, unwrap_named
from ..views.dot import to_digraph

if TYPE_CHECKING:
    import graphviz


def make_autograd_graph(
    *vars: Any,
    graph_name: str = "Autograd Graph",
    show_saved: bool = False,
    leaf_color: str = "orange",
    node_color: str = "lightgrey",
    output_color: str = "yellow",
    params: Mapping[str, Tensor] | None = None,
    node_attr: Mapping[str, str] | None = None,
    edge_attr: Mapping[str, str] | None = None,
) -> graphviz.Digraph:
    """The autograd graph behind some tensors: a box per `grad_fn`, leaf and output.

    Args:
        *vars: The tensors to start from. They may be nested in lists and tuples.
        graph_name: The graph's name, and the default name of a rendered file.
        show_saved: List what each function saved for backward.
        leaf_color, node_color, output_color: Fill colours, as Graphviz names them.
        params: Names for leaves and for intermediate tensors, such as
            `dict(model.named_parameters())`.
        node_attr, edge_attr: Graphviz attributes for every node and every edge.

    Returns:
        A `graphviz.Digraph`. Its `.source` needs nothing more; `.render()` needs the `dot` program.
    """
    if params is not None and not isinstance(params, Mapping):
        raise TypeError("params must map names to tensors: try dict(model.named_parameters()).")
    walked = walk(_roots_in(vars), unwrap_named(params or {}), saved=show_saved)
    return to_digraph(
        walked.graph,
        graph_name,
        names=walked.named,
        colors={"leaf": leaf_color, "function": node_color, "output": output_color},
        node_attr=node_attr or {},
        edge_attr=edge_attr or {},
    )


def _roots_in(nested: tuple[Any, ...]) -> list[Tensor]:
    roots: dict[int, Tensor] = {}
    opened = set()
    stack: list[Any] = [nested]
    while stack:
        value = unwrap(stack.pop())
        if isinstance(value, Tensor):
            roots[id(value)] = value
        elif value is None:
            raise ValueError("Got None for a tensor. Was the loss computed?")
        elif not isinstance(value, list | tuple):
            raise TypeError(
                f"Expected tensors, or lists and tuples of them, not {type(value).__name__}. "
                "For a model's output, pass its loss or its logits."
            )
        elif id(value) not in opened:
            opened.add(id(value))
            stack += reversed(value)
    if not roots:
        raise ValueError("Give at least one tensor to draw the graph of, such as the loss.")
    return list(roots.values())
