"""Merges what the ranks of a distributed job measured into what one process would have.

Shards add up, replicas count once, and activations pool. A norm that lacks a shard is left out,
since it would pass for a smaller one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .blocks import Block, Columns
from .layout import Layout
from .records import ABSENT, NORM_METRICS, Incident, Shard
from .stats import Stats, merge
from .trace import Node, Trace

_WHOLE = Shard(0, 1)
#: Scalars that are not averaged over the ranks.
_SUMMED = ("system/batch_size",)
_LARGEST = ("skipped", "system/step_time", "system/memory")


def listed(ranks: Iterable[int]) -> str:
    """As in "rank 3" and "ranks 0–2, 5"."""
    ordered = sorted(ranks)
    runs = np.split(ordered, 1 + np.flatnonzero(np.diff(ordered) > 1))
    words = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:12]]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(words)}{', …' * (len(runs) > 12)}"


def merge_blocks(by_rank: Sequence[Sequence[Block]]) -> Iterator[Block]:
    """Takes each rank's blocks of one metric, lowest rank first, each in the order written."""
    for scalar in (True, False):
        chosen = [[b for b in blocks if (b.kind == "scalar") == scalar] for blocks in by_rank]
        for parts in _aligned([blocks for blocks in chosen if blocks]):
            if merged := _merge_scalars(parts) if scalar else _merge_vectors(parts):
                yield merged


def _aligned(by_rank: Sequence[Sequence[Block]]) -> Iterator[list[Block]]:
    """Stretches of steps, as one block for each rank that has them. A later row of a step wins."""
    if not by_rank:
        return
    steps = np.unique(np.concatenate([block.steps for blocks in by_rank for block in blocks]))
    source = np.full((len(by_rank), len(steps)), -1)
    row = np.zeros_like(source)
    for rank, blocks in enumerate(by_rank):
        for number, block in enumerate(blocks):
            found, from_end = np.unique(block.steps[::-1], return_index=True)
            at = np.searchsorted(steps, found)
            source[rank, at], row[rank, at] = number, len(block.steps) - 1 - from_end
    cuts = [0, *(1 + np.flatnonzero(np.diff(source).any(0))), len(steps)]
    for start, end in pairwise(cuts):
        present = np.flatnonzero(source[:, start] >= 0).tolist()
        yield [by_rank[r][source[r, start]].take(row[r, start:end]) for r in present]


def _merge_scalars(parts: list[Block]) -> Block:
    metric, values = parts[0].metric, np.stack([part.values for part in parts])
    with np.errstate(all="ignore"):
        if metric in _SUMMED:
            merged = values.sum(0)
        elif metric in _LARGEST:
            merged = values.max(0)
        else:  # a mean of equal values must not round
            merged = np.where((values == values[0]).all(0), values[0], (values / len(parts)).sum(0))
    return parts[0]._replace(values=merged)


class _Plan(NamedTuple):
    columns: Columns
    #: For each rank, which of its columns count, and where they go.
    moves: list[tuple[NDArray[np.intp], NDArray[np.intp]]]
    complete: bool


@functools.lru_cache(maxsize=64)
def _plan(ranks: tuple[Columns, ...], kind: str) -> _Plan:
    """`kind` is "pooled", "sharded", or "first" for a value that is the same in every shard."""
    position: dict[str, int] = {}
    aliases: dict[str, int] = {}
    seen: dict[str, set[Shard]] = {}
    moves = []
    for columns in ranks:
        sources, targets = [], []
        for at, name in enumerate(columns.layout.names):
            shard = columns.shards.get(name, _WHOLE) if kind == "sharded" else _WHOLE
            if kind == "pooled" or shard not in seen.get(name, ()):
                seen.setdefault(name, set()).add(shard)
                sources.append(at)
                targets.append(position.setdefault(name, len(position)))
        aliases |= {name: position[columns.layout.names[at]] for name, at in columns.layout.aliases}
        moves.append((np.array(sources, np.intp), np.array(targets, np.intp)))
    layout = Layout(tuple(position), tuple(aliases.items()))
    return _Plan(_columns(layout), moves, all(map(_complete, seen.values())))


@functools.lru_cache(maxsize=64)
def _columns(layout: Layout) -> Columns:
    return Columns(layout, {})


def _complete(shards: Iterable[Shard]) -> bool:
    counts = [shard.pieces for shard in shards]
    return set(counts) == {len(counts)}


def _merge_vectors(parts: list[Block]) -> Block | None:
    metric, kind, _, steps, _ = parts[0]
    parts = [part for part in parts if part.kind == kind]
    sharded = metric in NORM_METRICS or kind == "ratio"
    how = "pooled" if kind == "rms" else "sharded" if sharded else "first"
    plan = _plan(tuple(part.columns for part in parts), how)
    if not plan.complete:
        return None
    halves = 2 if kind in ("ratio", "rms") else 1
    total = np.zeros((len(steps), halves, len(plan.columns.layout.names)))
    absent, nan = np.zeros((2, *total.shape), bool)
    with np.errstate(all="ignore"):
        for part, (sources, targets) in zip(parts, plan.moves, strict=True):
            values = part.values.reshape(len(steps), halves, -1)[..., sources]
            if kind == "rms":  # the norm of all the elements, and the root of their count
                values[:, 1] = np.sqrt(np.maximum(values[:, 1], 1))
                values[:, 0] *= values[:, 1]
            absent[..., targets] |= values == ABSENT
            nan[..., targets] |= np.isnan(values)  # hypot lets an infinity hide a NaN
            total[..., targets] = np.hypot(total[..., targets], values)
        total[nan], total[absent] = np.nan, ABSENT
        if kind == "rms":
            kind, total = "vector", total[:, 0] / total[:, 1]
    return Block(metric, kind, plan.columns, steps, total.reshape(len(steps), -1))


def merge_traces(parts: Mapping[int, tuple[Trace, Mapping[str, Shard]]], ranks: int) -> Trace:
    """Takes each rank's trace of one step, with the shards that its parameters are.

    Tensors are matched by id. Those that the lowest rank lacks come after all of its own.
    """
    by_rank = {rank: parts[rank][0] for rank in sorted(parts)}
    position: dict[str, int] = {}
    nodes: list[Node] = []
    #: For each node, the statistics both ways of each distinct piece, or of each rank.
    pieces: list[dict[Shard | int, tuple[Stats | None, Stats | None]]] = []
    modules: dict[str, str] = {}
    outputs: dict[str, int] = {}
    for rank, trace in by_rank.items():
        shards, places = parts[rank][1], []
        for at, node in enumerate(trace.nodes):
            places.append(place := position.setdefault(node.id, len(position)))
            if place == len(nodes):
                producers = tuple(places[i] for i in node.producers)
                same = producers == node.producers
                nodes.append(node if same else replace(node, producers=producers))
                pieces.append({})
            replicated = node.kind == "parameter" or node.op == "buffer"
            piece = shards.get(node.id, _WHOLE) if replicated else rank
            pieces[place].setdefault(piece, (trace.fwd[at], trace.bwd[at]))
        modules = {**trace.modules, **modules}
        outputs = {**{path: places[at] for path, at in trace.outputs.items()}, **outputs}
    for place, held in enumerate(pieces):
        found = [piece for piece in held if isinstance(piece, Shard)]
        if found and not _complete(found):
            note = f"Covers only {len(found)} of its {found[0].pieces} shards."
            nodes[place] = replace(nodes[place], note=note)
    notices = dict.fromkeys(text for trace in by_rank.values() for text in trace.notices)
    if lacking := set(range(ranks)) - by_rank.keys():
        notices[f"Missing from this captured step: {listed(lacking)}."] = None
    known: dict[tuple[Stats, ...], Stats | None] = {(): None}

    def pooled(direction: int) -> Iterator[Stats | None]:
        for held in pieces:
            key = tuple(s for both in held.values() if (s := both[direction]) is not None)
            if key not in known:
                known[key] = merge(key)
            yield known[key]

    return replace(
        next(iter(by_rank.values())),
        nodes=tuple(nodes),
        fwd=tuple(pooled(0)),
        bwd=tuple(pooled(1)),
        modules=modules,
        outputs=outputs,
        keep=any(trace.keep for trace in by_rank.values()),
        notices=tuple(notices),
        by_rank=by_rank,
    )


def merge_incidents(first: Incident, second: Incident) -> Incident:
    """Two ranks' accounts of one step. That of a rank whose own loss was bad is preferred."""
    ranks = tuple(sorted({*first.ranks, *second.ranks}))
    return (second if second.ranks and not first.ranks else first)._replace(ranks=ranks)
