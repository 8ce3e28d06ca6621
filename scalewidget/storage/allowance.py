"""Keeps the memory and time that a folder can cost in proportion to its size.

Traces are compressed, and a few names can stand for many modules and a wide table. So each costly
piece of work is first charged to an allowance, which reading the folder's bytes fills. Charges are
rough counts of bytes of memory, and time is charged as if it were memory.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path

from ..data import blocks
from ..data.blocks import Block
from ..data.history import History
from ..data.metrics import metric_named

#: What any folder may cost, and what each byte of its streams adds.
BASE, RATE = 128 << 20, 128
MAX_DEPTH = 256
#: Cells of a table that are worked out at once.
_SLICE = 2_000_000


class TooCostly(ValueError):
    """The folder may be sound, but it costs far more to read than its size would suggest."""


class Allowance:
    def __init__(self, folder: Path, size: int, fix: str = "") -> None:
        self._folder, self.left = folder, BASE + RATE * size
        #: The structures of traces that have been paid for, with their cost, by their bytes.
        self.structures: dict[bytes, tuple[dict, int]] = {}
        self._fix = fix or "A tracker doesn't write such a folder. Ask for a fresh copy of the run."

    def earn(self, size: int) -> None:
        self.left += RATE * size

    def spend(self, cost: int, what: str, room: int = 0) -> None:
        """Raises unless `cost` is left, and `room` too, which is needed only for a moment."""
        if max(cost, room) > self.left:
            raise TooCostly(
                f"{self._folder} is refused: its {what} would take too much memory or time. The "
                f"limit is {BASE >> 20} MiB, plus {RATE} times the bytes stored. {self._fix}"
            )
        self.left -= cost

    def put(self, history: History, block: Block, only: Collection[str] | None = None) -> None:
        """As `blocks.put`. A table has a cell for each step and each name that it ever had."""
        metric, layout = block.metric, block.columns.layout
        derives = block.kind in ("vector", "ratio", "rms") and metric_named(metric).modules
        names = layout.names + layout.modules if derives else layout.names
        kept = names if only is None else [name for name in names if name in only]
        key = metric, "model" if names == ("",) else "layers"
        # A history that is not thinned is for a DataFrame, which repeats the names in every row.
        labels = len(metric) + sum(map(len, kept)) // max(len(kept), 1)
        cell = 32 if history.bounded else 48 + labels // 2 + 4 * max(labels - 160, 0)
        while len(block.steps):
            table = history.tables.get(key)  # type: ignore[arg-type]
            columns, rows = (table.columns, table.rows) if table else ({}, 0)
            new = [name for name in kept if name not in columns]
            width = len(columns) + len(new)
            count = max(_SLICE // max(width, len(names)), 1)
            part, block = block.take(slice(count)), block.take(slice(count, None))
            grown = (rows + len(part.steps)) * width
            work = 2 * len(part.steps) * max(width, len(names)) + 64 * len(names)
            work += sum(200 + 8 * len(name) for name in new)
            if table and part.steps.min() <= table.last_step:  # the table is sorted again
                work += 16 * grown
            self.spend(work + cell * (grown - rows * len(columns)), "history")
            blocks.put(history, part, only)
            if table := history.tables.get(key):  # type: ignore[arg-type]
                self.left += cell * max(grown - table.rows * width, 0)  # what thinning has freed


def cost_of_paths(names: Iterable[str]) -> int:
    """Each level of a dotted name becomes a module, with a row of its own."""
    cost = 0
    for name in names:
        if (depth := name.count(".")) > MAX_DEPTH:
            raise ValueError(f"a name is more than {MAX_DEPTH} levels deep")
        cost += depth * (400 + len(name) // 2)
    return cost
