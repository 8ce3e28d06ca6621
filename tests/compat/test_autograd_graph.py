"""Graphs are read back through the real `dot`, so that these check what a user would see."""

import json
from collections import Counter

import graphviz
import pytest
import torch

from scalewidget import make_autograd_graph

from ..marks import needs_saved_tensors


def drawn(dot):
    """Each node's lines of text and fill colour, and the edges between their first lines."""
    parsed = json.loads(dot.pipe(format="json"))
    nodes = [
        (tuple(op["text"] for op in node["_ldraw_"] if op["op"] == "T"), node["fillcolor"])
        for node in parsed["objects"]
    ]
    edges = [(nodes[e["tail"]][0][0], nodes[e["head"]][0][0]) for e in parsed.get("edges", [])]
    return nodes, Counter(edges)


def expression():
    a, b = torch.ones(2, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    square = a * a
    return (square + b).sum(), {"a": a, "b": b, "square": square}


def test_an_expression():
    loss, names = expression()
    dot = make_autograd_graph(loss, params=names)
    assert isinstance(dot, graphviz.Digraph)
    nodes, edges = drawn(dot)
    assert nodes == [
        (("a", "(2, 3)"), "orange"),
        (("square", "MulBackward0"), "lightgrey"),
        (("b", "(3,)"), "orange"),
        (("AddBackward0",), "lightgrey"),
        (("SumBackward0",), "lightgrey"),
        (("output", "()"), "yellow"),
    ]
    assert edges == {
        ("a", "square"): 2,
        ("square", "AddBackward0"): 1,
        ("b", "AddBackward0"): 1,
        ("AddBackward0", "SumBackward0"): 1,
        ("SumBackward0", "output"): 1,
    }


def test_the_source_is_the_same_every_time():
    first, second = expression()[0], expression()[0]
    assert make_autograd_graph(first).source == make_autograd_graph(second).source


def test_styles():
    dot = make_autograd_graph(
        expression()[0],
        graph_name="Mine",
        leaf_color="red",
        node_color="green",
        output_color="blue",
        node_attr={"shape": "ellipse"},
        edge_attr={"color": "purple"},
    )
    parsed = json.loads(dot.pipe(format="json"))
    assert parsed["name"] == "Mine"
    assert Counter(n["fillcolor"] for n in parsed["objects"]) == {"red": 2, "green": 3, "blue": 1}
    assert {node["shape"] for node in parsed["objects"]} == {"ellipse"}
    assert {edge["color"] for edge in parsed["edges"]} == {"purple"}


def test_nested_roots_each_get_an_output():
    x = torch.ones(2, requires_grad=True)
    _, edges = drawn(make_autograd_graph(x.exp(), [(x.sin(),), [x]], params={"x": x}))
    assert {a for a, b in edges if b == "output"} == {"ExpBackward0", "SinBackward0", "x"}


@needs_saved_tensors
def test_saved_values_before_and_after_backward():
    loss = (torch.ones(4, 5, requires_grad=True) ** 3).sum()

    def power_lines(**options):
        nodes, _ = drawn(make_autograd_graph(loss, **options))
        return next(lines[1:] for lines, _ in nodes if lines[0] == "PowBackward0")

    assert power_lines() == ()
    assert power_lines(show_saved=True) == ("exponent: 3", "self: [4, 5] float32")
    loss.backward()
    exponent, tensor = power_lines(show_saved=True)
    assert exponent == "exponent: 3"
    assert "freed" in tensor


def test_a_tensor_with_no_graph_says_why():
    [(lines, _)], edges = drawn(make_autograd_graph(torch.ones(3)))
    assert "does not require grad" in lines[-1]
    assert not edges


@pytest.mark.parametrize(
    "name", ['a"];b', "<img src=x onerror=f()>", "<b>", "back\\", 'q\\"', "\\N\\l", "&lt;", "é∑"]
)
def test_names_stay_text(name):
    x = torch.ones(1, requires_grad=True)
    nodes, _ = drawn(make_autograd_graph(x.exp(), params={name: x}, graph_name=name))
    assert [lines[0] for lines, _ in nodes] == [name, "ExpBackward0", "output"]


def test_huge_and_unprintable_names_still_render():
    x = torch.ones(1, requires_grad=True)
    nodes, _ = drawn(make_autograd_graph(x, params={"a\0\n" + "b" * 50_000: x}))
    assert nodes[0][0][0].startswith("a\\x00\\nbbb")


@pytest.mark.parametrize(
    ("format", "signature"),
    [
        ("svg", b"<?xml"),
        ("pdf", b"%PDF"),
        ("png", b"\x89PNG"),
        ("jpg", b"\xff\xd8"),
        ("dot", b"digraph"),
    ],
)
def test_render(tmp_path, format, signature):
    make_autograd_graph(expression()[0]).render(tmp_path / "graph", format=format)
    assert (tmp_path / f"graph.{format}").read_bytes().startswith(signature)


def test_without_the_dot_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    dot = make_autograd_graph(expression()[0])
    for draw in (lambda: dot.render(tmp_path / "graph"), dot.pipe):
        with pytest.raises(graphviz.ExecutableNotFound, match="conda install graphviz"):
            draw()
    assert "conda install graphviz" in dot._repr_mimebundle_()["text/plain"]
    assert "MulBackward0" in dot.source


def test_a_chain_of_5000_ops():
    x = torch.ones(1, requires_grad=True)
    for _ in range(5000):
        x = x.sin()
    assert make_autograd_graph(x).source.count("SinBackward0") == 5000


@pytest.mark.parametrize(
    ("roots", "params", "error", "message"),
    [
        ((), None, ValueError, "at least one tensor"),
        (([], ()), None, ValueError, "at least one tensor"),
        ((None,), None, ValueError, "None"),
        ((1.5,), None, TypeError, "not float"),
        (([torch.ones(1), "x"],), None, TypeError, "not str"),
        ((torch.ones(1),), [torch.ones(1)], TypeError, "named_parameters"),
        ((torch.ones(1),), {"w": 3}, TypeError, r"params\['w'\]"),
    ],
)
def test_bad_input(roots, params, error, message):
    with pytest.raises(error, match=message):
        make_autograd_graph(*roots, params=params)
