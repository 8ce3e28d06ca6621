"""A trace as two packed parts: its structure, which steps mostly share, and its statistics.

Stored names are spelt out here, so that renaming a field in memory can't change the format.
"""

from __future__ import annotations

import functools
import json
import struct
import zlib
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from ..data.graph import Edge, Graph, GraphNode, Saved
from ..data.stats import Stats
from ..data.trace import Node, Source, Trace

MAX_UNPACKED = 1 << 28
MAX_DEPTH = 256
#: Past the exponents of float64, even after division by a loss scale.
_MAX_EXPONENT = 4096
_NUMBERS = 12

_T = TypeVar("_T")


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def typed(value: object, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is no {kind.__name__}")
    return value


def all_typed(values: object, kind: type[_T]) -> tuple[_T, ...]:
    return tuple(typed(value, kind) for value in typed(values, list))


def one_of(value: object, *choices: str) -> Any:
    if value not in choices:
        raise ValueError(f"{value!r:.40} is none of {', '.join(choices)}")
    return value


def dotted(name: object) -> str:
    """Every level of a name becomes a row of its own."""
    text = typed(name, str)
    if text.count(".") > MAX_DEPTH:
        raise ValueError(f"a name is more than {MAX_DEPTH} levels deep")
    return text


def index(value: object, count: int) -> int:
    if type(value) is not int or not 0 <= value < count:
        raise ValueError(f"{value!r:.40} is not an index below {count:,}")
    return value


def _unpacked(packed: bytes) -> bytes:
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(packed, MAX_UNPACKED)
    if not unpacker.eof:
        raise ValueError(f"a trace is cut short, or larger than {MAX_UNPACKED >> 20} MiB")
    return data


def pack_structure(trace: Trace) -> bytes:
    structure = {
        "nodes": [
            [
                *(n.id, n.module, n.op, n.kind, n.shape, n.dtype, n.producers),
                *(n.requires_grad, n.view, n.indirect, n.label, n.note),
                n.source and (n.source.file, n.source.line, n.source.code),
            ]
            for n in trace.nodes
        ],
        "modules": dict(trace.modules),
        "outputs": dict(trace.outputs),
        "aliases": dict(trace.aliases),
        "roots": trace.roots,
        "functions": [
            [n.label, n.kind, n.row, [(s.name, s.text, s.bytes) for s in n.saved]]
            for n in trace.graph.nodes
        ],
        "edges": [(edge.source, edge.target, edge.shape) for edge in trace.graph.edges],
    }
    return zlib.compress(to_json(structure), 1)


@functools.lru_cache(maxsize=4)
def unpack_structure(packed: bytes) -> dict[str, Any]:
    """The keywords of a `Trace` that the structure gives."""
    stored = json.loads(_unpacked(packed))
    nodes = tuple(_node(at, *fields[:13]) for at, fields in enumerate(stored["nodes"]))
    count = len(nodes)
    functions = tuple(_function(count, *fields[:4]) for fields in stored["functions"])
    edges = tuple(
        Edge(
            index(source, len(functions)),
            index(target, len(functions)),
            None if shape is None else all_typed(shape, int),
        )
        for source, target, shape, *_ in stored["edges"]
    )
    return {
        "nodes": nodes,
        "modules": {dotted(path): typed(name, str) for path, name in stored["modules"].items()},
        "outputs": {dotted(path): index(at, count) for path, at in stored["outputs"].items()},
        "aliases": {dotted(name): dotted(id_) for name, id_ in stored.get("aliases", {}).items()},
        "roots": tuple(index(at, count) for at in stored["roots"]),
        "graph": Graph(functions, edges),
    }


def _node(at: int, *fields: Any) -> Node:
    id_, module, op, kind, shape, dtype, producers = fields[:7]
    grad, view, indirect, label, note, source = fields[7:]
    return Node(
        id=dotted(id_),
        module=dotted(module),
        op=typed(op, str),
        kind=one_of(kind, "input", "parameter", "activation"),
        shape=all_typed(shape, int),
        dtype=typed(dtype, str),
        producers=tuple(index(producer, at) for producer in producers),
        requires_grad=typed(grad, bool),
        view=typed(view, bool),
        indirect=typed(indirect, bool),
        label=typed(label, str),
        note=typed(note, str),
        source=None
        if source is None
        else Source(typed(source[0], str), typed(source[1], int), typed(source[2], str)),
    )


def _function(nodes: int, label: object, kind: object, row: object, saved: Iterable) -> GraphNode:
    return GraphNode(
        typed(label, str),
        one_of(kind, "function", "leaf", "output"),
        None if row is None else index(row, nodes),
        tuple(Saved(typed(s[0], str), typed(s[1], str), typed(s[2], int)) for s in saved),
    )


def pack_extras(trace: Trace) -> dict[str, dict[str, list[str]]]:
    """The numbers are text, since JSON has no NaN or infinity."""
    return {
        id_: {name: [repr(float(x)) for x in numbers] for name, numbers in extra.items()}
        for id_, extra in trace.extras.items()
    }


def unpack_extras(stored: dict) -> dict[str, dict[str, tuple[float, ...]]]:
    return {
        id_: {name: tuple(map(float, numbers)) for name, numbers in extra.items()}
        for id_, extra in stored.items()
    }


def pack_stats(trace: Trace) -> bytes:
    """Views share their source's statistics, which are stored once."""
    both = (*trace.fwd, *trace.bwd)
    distinct = {id(stats): stats for stats in both if stats is not None}
    position = {key: at for at, key in enumerate(distinct)}
    table = [
        (
            *(s.numel, s.zeros, s.nans, s.infs, s.mean, s.mean_abs, s.spread, s.min, s.max),
            *(s.abs_min_nonzero, s.exp_low, len(s.exp_counts)),
        )
        for s in distinct.values()
    ]
    numbers: list[Any] = [
        [len(table)],
        [position.get(id(stats), -1) for stats in both],
        np.ravel(table),
        *(s.exp_counts for s in distinct.values()),
    ]
    return zlib.compress(np.concatenate(numbers, dtype="<f8").tobytes(), 1)


def unpack_stats(packed: bytes, nodes: int) -> dict[str, Any]:
    """The keywords `fwd` and `bwd` of a `Trace`."""
    data = _unpacked(packed)
    numbers = np.frombuffer(data, "<f8")
    count = index(int(struct.unpack_from("<d", data)[0]), 2 * nodes + 1)
    positions, table, counts = np.split(numbers[1:], [2 * nodes, 2 * nodes + count * _NUMBERS])
    table = table.reshape(count, _NUMBERS)
    sound = (
        len(positions) == 2 * nodes
        and table[:, 11].sum() == len(counts)
        and (np.abs(table[:, 10:]) <= _MAX_EXPONENT).all()
        and all(((n >= 0) & (n < 2**63)).all() for n in (table[:, :4], table[:, 11], counts))
        and (table[:, 1:4].sum(1) <= table[:, 0]).all()
    )
    if not sound:
        raise ValueError("a trace's statistics don't add up")
    bins, start = counts.astype(np.int64), 0
    distinct: dict[float, Stats | None] = {-1: None}
    for at, row in enumerate(table.tolist()):
        numel, zeros, nans, infs, mean, mean_abs, spread, low, high, least, exp_low, size = row
        distinct[at] = Stats(
            numel=int(numel),
            zeros=int(zeros),
            nans=int(nans),
            infs=int(infs),
            mean=mean,
            mean_abs=mean_abs,
            spread=spread,
            min=low,
            max=high,
            abs_min_nonzero=least,
            exp_low=int(exp_low),
            exp_counts=bins[start : (start := start + int(size))],
        )
    both = tuple(distinct[at] for at in positions.tolist())
    return {"fwd": both[:nodes], "bwd": both[nodes:]}
