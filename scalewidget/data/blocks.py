"""Many steps of one metric as one array: how history is read from disk, with no loop per step."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .history import History
from .layout import Layout
from .points import Points
from .records import Mark, Shard
from .totals import with_totals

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
    #: A `Mark` for each step and name. None if all are held.
    marks: NDArray[np.uint8] | None = None

    def take(self, rows: slice | NDArray) -> Block:
        marks = None if self.marks is None else self.marks[rows]
        return self._replace(steps=self.steps[rows], values=self.values[rows], marks=marks)

    def until(self, step: int) -> Block:
        """Without the points after this step."""
        if self.last_steps.max() <= step:
            return self
        if self.kind != "bucket":
            return self.take(self.steps <= step)
        first, last, steps, values = self.buckets.until(step)
        return self._replace(steps=first, values=np.column_stack([last, steps, values]))

    @property
    def buckets(self) -> Points:
        """The rows of a block of the kind "bucket"."""
        steps, values = np.hsplit(self.values[:, 1:], 2)
        return Points(self.steps, self.last_steps, steps.astype(np.int64), values)

    @property
    def all_marks(self) -> NDArray[np.uint8]:
        shape = len(self.steps), len(self.columns.layout.names)
        return np.zeros(shape, np.uint8) if self.marks is None else self.marks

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
    values = np.concatenate([block.values for block in blocks])
    marked = any(block.marks is not None for block in blocks)
    marks = np.concatenate([block.all_marks for block in blocks]) if marked else None
    return blocks[0]._replace(steps=steps, values=values, marks=marks)


def put(history: History, block: Block, only: Collection[str] | None = None) -> None:
    """Writes a block to the history, or only the series of some names."""
    metric, kind, columns, steps, values, marks = block
    names, width = columns.layout.names, len(columns.layout.names)
    if kind == "bucket":
        at = [i for i, name in enumerate(names) if only is None or name in only]
        if at:
            history.put_thinned(metric, [names[i] for i in at], block.buckets.columns(at))
        return
    if kind in ("scalar", "row"):
        held = block.all_marks == Mark.HELD
    else:
        over = values[:, width:] if kind == "ratio" else None
        names, values, held = with_totals(metric, columns.layout, values[:, :width], over, marks)
    if only is not None:
        at = [i for i, name in enumerate(names) if name in only]
        names, values, held = tuple(names[i] for i in at), values[:, at], held[:, at]
    history.put(metric, names, steps, values, held)
