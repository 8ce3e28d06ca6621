"""An autograd graph as a `graphviz.Digraph`.

Nodes are numbered in execution order, so the same computation always gives the same source.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import graphviz

from ..data.graph import Graph

_NODE_STYLE = {"shape": "box", "style": "filled", "fontname": "Helvetica", "fontsize": "12"}
_LONGEST_LINE = 200
_HOW_TO_INSTALL = (
    "Drawing this graph needs Graphviz's `dot` program, which is not on PATH. Install it with "
    "`conda install graphviz`, `apt install graphviz` or `brew install graphviz`, or from "
    "https://graphviz.org/download/. `.source`, `.save()` and `ScaleWidget.from_tensor` work "
    "without it."
)


class _DotNotFound(graphviz.ExecutableNotFound):
    def __str__(self) -> str:
        return _HOW_TO_INSTALL


@contextmanager
def _needing_dot() -> Iterator[None]:
    try:
        yield
    except graphviz.ExecutableNotFound:
        raise _DotNotFound(["dot"]) from None


class _Digraph(graphviz.Digraph):
    """Says how to install `dot` when it is missing."""

    def render(self, *args: Any, **kwargs: Any) -> Any:
        with _needing_dot():
            return super().render(*args, **kwargs)

    def pipe(self, *args: Any, **kwargs: Any) -> Any:
        with _needing_dot():
            return super().pipe(*args, **kwargs)

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._repr_mimebundle_(*args, **kwargs)
        except _DotNotFound:
            return {"text/plain": _HOW_TO_INSTALL}


def _literal(*lines: str) -> str:
    """Graphviz reads backslash escapes, character entities and `<...>` even in quoted text."""
    shown = []
    for line in filter(None, lines):
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line[:_LONGEST_LINE])
        cut = "…" if len(line) > _LONGEST_LINE else ""
        shown.append(text.replace("\\", "\\\\").replace("&", "&amp;") + cut)
    return graphviz.nohtml("\\n".join(shown))


def to_digraph(
    graph: Graph,
    title: str,
    *,
    names: Mapping[int, str],
    colors: Mapping[str, str],
    node_attr: Mapping[str, str],
    edge_attr: Mapping[str, str],
) -> graphviz.Digraph:
    """`names` has an extra first line for some nodes, and `colors` the fill of each kind."""
    dot = _Digraph(
        _literal(title), node_attr={**_NODE_STYLE, **node_attr}, edge_attr=dict(edge_attr)
    )
    leaving = {edge.source: edge.shape for edge in graph.edges}
    arriving = {edge.target: edge.shape for edge in graph.edges}
    for i, node in enumerate(graph.nodes):
        lines = [names.get(i, ""), node.label or "leaf"]
        if node.kind == "function":
            lines += [f"{saved.name}: {saved.text}" for saved in node.saved]
        elif (shape := (leaving if node.kind == "leaf" else arriving).get(i)) is not None:
            lines.append(str(tuple(shape)))
        elif node.kind == "output" and i not in arriving:
            lines.append("no graph: it does not require grad")
        dot.node(str(i), _literal(*lines), fillcolor=colors[node.kind])
    for source, target, _ in graph.edges:
        dot.edge(str(source), str(target))
    return dot
