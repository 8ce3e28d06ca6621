"""One stream, read once from start to end, and again wherever a caller asks for its history."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.blocks import Block, Columns
from ..data.records import Shard
from ..data.run_data import Record
from ..data.trace import Trace
from . import rows, stream
from .folder import StreamName, member
from .stream import Damaged, Span, Window

_MALFORMED = (
    *(ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError),
    *(struct.error, zlib.error),
)
_STEPPED = (*rows.SERIES, "trace", "histogram", "incident", "optimizers")

#: The first and the last step of each metric.
Extents = Mapping[str, tuple[int, int]]


class Chunk(NamedTuple):
    span: Span
    extents: Extents


class News(NamedTuple):
    """What one window added."""

    blocks: list[Block]
    extents: Extents
    events: list[Record]
    captured: list[int]
    #: Those with a value or a trace.
    steps: NDArray[np.int64]


class StreamIndex:
    def __init__(self, folder: Path, name: StreamName) -> None:
        self.name, self.path = name, member(folder, str(name))
        #: The size of the job that wrote it; 0 until its first batch has been read.
        self.ranks = 0
        self.chunks: list[Chunk] = []
        #: By step: where its latest trace is, and whether that is kept for good.
        self.traces: dict[int, tuple[Span, bool]] = {}
        #: The last step that ended in it.
        self.last_step: int | None = None
        #: The bytes read, and the file's size at the time.
        self.offset = self.size = 0
        self._layouts: dict[int, Columns] = {}

    @property
    def torn(self) -> bool:
        return self.size > self.offset

    def advance(self) -> Iterator[News]:
        """Reads what has been appended since the last call."""
        with self.path.open("rb") as file:  # opening makes a network file system look again
            self.size = file.seek(0, 2)
        if self.size < self.offset:
            raise ValueError(f"{self.path} has been replaced since it was read. Load it again.")
        if not self.torn:
            return
        for window in stream.windows(self.path, self.offset, self.size):
            with self._reading():
                news = self._take_in(window)
            self.offset = window.span.end
            yield news

    def blocks(self, wanted: Extents) -> Iterator[Block]:
        """In the order written, the rows of each wanted metric that lie in its range of steps."""
        for span, extents in self.chunks:
            if not any(_overlap(extents[m], wanted[m]) for m in extents.keys() & wanted.keys()):
                continue
            for block in rows.read_blocks(stream.window_at(self.path, span), self._layouts):
                low, high = wanted.get(block.metric, (0, -1))
                inside = (block.last_steps >= low) & (block.steps <= high)
                if inside.any():
                    yield block if inside.all() else block.take(inside)

    def trace(self, step: int) -> tuple[Trace, dict[str, Shard]]:
        window = stream.window_at(self.path, self.traces[step][0])
        with self._reading():
            found = window.rows_of("trace")
            return rows.read_trace(window, found[window.steps[found] == step][-1])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise Damaged(self.path, f"a record makes no sense ({why[:120]})") from error

    def _take_in(self, window: Window) -> News:
        if not self.ranks:
            rank, self.ranks, _ = rows.read_start(window.row(0))
            if rank != self.name.rank:
                raise ValueError(f"it was written by rank {rank}")
        steps = window.steps[window.rows_of(*_STEPPED)]
        if ((steps < 0) | (steps >= rows.MAX_STEP)).any():
            raise ValueError("a step is out of range")
        for row in map(window.row, window.rows_of("layout")):
            self._layouts[row.layout] = rows.read_layout(row.detail)
        latest = [at for kind in rows.LATEST for at in window.rows_of(kind)[-1:]]
        events = [
            rows.read_event(window.row(at)) for at in (*latest, *window.rows_of(*rows.EVENTS))
        ]
        found = window.rows_of("trace")
        for row, span in zip(map(window.row, found), window.spans_of(found), strict=True):
            self.traces[row.step] = span, rows.is_kept(row)
        blocks = list(rows.read_blocks(window, self._layouts))
        if self.ranks > 1 and any(block.kind in ("row", "bucket") for block in blocks):
            raise ValueError("one rank of several holds merged history")
        extents = spanning(
            {b.metric: (int(b.steps.min()), int(b.last_steps.max()))} for b in blocks
        )
        if "weight_norm" in extents:
            self.last_step = max(self.last_step or 0, extents["weight_norm"][1])
        self._add_chunk(Chunk(window.span, extents))
        captured = window.steps[found]
        steps = np.unique(np.concatenate([captured, *map(_steps_held, blocks)]))
        return News(blocks, extents, events, captured.tolist(), steps[steps >= 0])

    def _add_chunk(self, chunk: Chunk) -> None:
        """A followed stream arrives in many small windows, which are indexed as fewer."""
        if self.chunks and chunk.span.end - self.chunks[-1].span.start <= stream.WINDOW // 8:
            before = self.chunks.pop()
            span = Span(before.span.start, chunk.span.end)
            chunk = Chunk(span, spanning([before.extents, chunk.extents]))
        self.chunks.append(chunk)


def spanning(many: Iterable[Extents]) -> dict[str, tuple[int, int]]:
    result: dict[str, tuple[int, int]] = {}
    for extents in many:
        for metric, (low, high) in extents.items():
            first, last = result.get(metric, (low, high))
            result[metric] = min(first, low), max(last, high)
    return result


def _overlap(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return one[0] <= other[1] and other[0] <= one[1]


def _steps_held(block: Block) -> NDArray[np.int64]:
    """As in memory, a saved table adds steps only if it is of the whole model."""
    if block.kind not in ("row", "bucket"):
        return block.steps
    whole = block.columns.layout.names == ("",)
    return block.values[:, 1].astype(np.int64) if whole else block.steps[:0]


def last_step_of(path: Path) -> int | None:
    """The last step that ended in a stream, from as little of its end as will tell."""
    count = stream.WINDOW
    while True:
        steps = [
            int(window.steps[window.name_codes == window.names.index("weight_norm")].max())
            for window in stream.last_windows(path, count)
            if "weight_norm" in window.names
        ]
        if steps or count >= path.stat().st_size:
            return max(steps, default=None)
        count *= 4
