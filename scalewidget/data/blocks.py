"""Many steps of one metric as one array: how history travels from disk, too fast for records."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .history import History, with_totals
from .layout import Layout
from .points import Points
from .records import ABSENT, Shard

#: Values of one metric that are gathered before any arithmetic is done on them.
_GATHERED = 1_000_000


@dataclass(frozen=True, eq=False)
class Columns:
    layout: Layout
    #: The names that are only a piece of their parameter.
    shards: Mapping[str, Shard]


class Block(NamedTuple):
    metric: str
    #: What a row of `values` holds. "scalar": one number. "vector": a `Vector`'s values. "ratio":
    #: those, then its denominators. "rms": those, then the count of elements behind each. "row":
    #: a row of a `Table`. "bucket": a thinned row's last step, then its steps, then its values.
    kind: str
    columns: Columns
    steps: NDArray[np.int64]
    values: NDArray[np.float64]

    def take(self, rows: slice | NDArray) -> Block:
        return self._replace(steps=self.steps[rows], values=self.values[rows])

    @property
    def last_steps(self) -> NDArray[np.int64]:
        return self.values[:, 0].astype(np.int64) if self.kind == "bucket" else self.steps


def gathered(blocks: Iterable[Block]) -> Iterator[Block]:
    """Fewer and larger blocks. Each metric's stay in order."""
    waiting: dict[str, list[Block]] = {}
    sizes: dict[str, int] = {}
    for block in blocks:
        held = waiting.get(block.metric)
        if held and (
            sizes[block.metric] > _GATHERED
            or (held[0].kind, held[0].columns) != (block.kind, block.columns)
        ):
            yield _joined(waiting.pop(block.metric))
            del sizes[block.metric]
        waiting.setdefault(block.metric, []).append(block)
        sizes[block.metric] = sizes.get(block.metric, 0) + block.values.size
    yield from map(_joined, waiting.values())


def _joined(blocks: list[Block]) -> Block:
    steps = np.concatenate([block.steps for block in blocks])
    return blocks[0]._replace(steps=steps, values=np.concatenate([b.values for b in blocks]))


def put(history: History, block: Block, only: Collection[str] | None = None) -> None:
    """Writes a block to the history, or only the series of some names."""
    metric, kind, columns, steps, values = block
    names, width = columns.layout.names, len(columns.layout.names)
    if kind == "bucket":
        at = [i for i, name in enumerate(names) if only is None or name in only]
        cells = values[:, 1:-width].astype(np.int64), values[:, -width:]
        if at:
            rows = Points(steps, block.last_steps, *cells).columns(at)
            history.put_thinned(metric, [names[i] for i in at], rows)
        return
    if kind == "scalar":
        held = np.ones_like(values, bool)
    elif kind == "row":
        held = values != ABSENT
    else:
        over = values[:, width:] if kind == "ratio" else None
        names, values, held = with_totals(metric, columns.layout, values[:, :width], over)
    if only is not None:
        at = [i for i, name in enumerate(names) if name in only]
        names, values, held = tuple(names[i] for i in at), values[:, at], held[:, at]
    history.put(metric, names, steps, values, held)
