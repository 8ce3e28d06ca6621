"""Gradients inside re-entrant checkpoints, whose graph is built only during backward.

The forward pass gave those ops rows, but no `grad_fn` to hook. When a checkpoint runs its function
again, each op is matched to the row that it made the first time, and hooked then.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.utils.module_tracker import ModuleTracker

from ...measure import is_measurable
from ...torch_api.autograd import is_checkpoint, next_sequence, sequence_of
from .ops import Op, OpMode, operands
from .rows import Row
from .tape import Tape

#: How many recorded ops a match may skip, such as those that a hook ran only the first time.
_LOOKAHEAD = 16

UNFOLLOWED = (
    "This model rebuilds part of its graph during backward, as reversible layers do. The "
    "activations in that part show no gradient, though they had one. Its parameters show theirs."
)


class _Recorded(NamedTuple):
    #: The sequence number that the next autograd node would have had, as the op began.
    sequence: int
    rows: list[Row]


class Recomputation:
    def __init__(self, tape: Tape, guard: Callable[..., Any]) -> None:
        self._tape, self._guard = tape, guard
        #: The ops that ran with gradients off; then, for each recomputation under way, its own.
        self._levels: list[list[_Recorded]] = [[]]

    @property
    def unseen(self) -> bool:
        """Whether a backward pass that starts now is inside another, and no checkpoint's."""
        return len(self._levels) == 1 and ModuleTracker().is_bw

    def note(self, sequence: int, rows: list[Row]) -> None:
        if rows:
            self._levels[-1].append(_Recorded(sequence, rows))

    def follow(self, nodes: Iterable[Any]) -> None:
        """Arranges to watch each checkpoint among the nodes when it recomputes."""
        recorded = self._levels[-1]
        for node in nodes:
            if is_checkpoint(node) and not isinstance(node.run_function, _Rerun):
                start = bisect.bisect(recorded, sequence_of(node), key=lambda r: r.sequence)
                node.run_function = _Rerun(self, node.run_function, recorded, start)

    def finish(self) -> None:
        del self._levels[1:]

    def run(self, rerun: _Rerun, args: tuple) -> Any:
        cursor = rerun.start
        self._levels[1:] = [[]]  # checkpoints nested in this one are matched against this run

        def match(op: Op, output: Any, sequence: int) -> None:
            nonlocal cursor
            outputs = operands([output])
            if not any(map(is_measurable, outputs)):
                return
            for at, (_, rows) in enumerate(rerun.recorded[cursor : cursor + _LOOKAHEAD], cursor):
                if (rows[0].call.op, rows[0].call.outputs) == (op.name, len(outputs)):
                    cursor = at + 1
                    self.note(sequence, rows)
                    for row in rows:
                        if not row.hooked:
                            self._tape.rehook(row, outputs[row.position], op.in_place)
                    return

        def handle(op: Op, func: Callable, args: tuple, kwargs: dict) -> Any:
            sequence = next_sequence()
            self._guard(self._tape.hook_inputs, operands((*args, *kwargs.values())))
            output = func(*args, **kwargs)
            op = op.given(kwargs)
            self._guard(match, op, op.written(args, output), sequence)
            return output

        mode = OpMode(handle, self._tape.libraries)
        try:
            mode.arm()
            output = rerun.function(*args)
        finally:
            mode.close()
        self._guard(self._tape.hook_inputs, operands([output]))
        return output


class _Rerun(NamedTuple):
    owner: Recomputation
    function: Callable
    recorded: list[_Recorded]
    start: int

    def __call__(self, *args: Any) -> Any:
        return self.owner.run(self, args)
