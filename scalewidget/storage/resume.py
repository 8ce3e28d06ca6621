"""Where a job picks up a folder that already holds a run."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.records import Status
from ..data.run_data import RunData
from . import folder, rows, stream
from .index import reading
from .stored import StoredRun


class Earlier(NamedTuple):
    #: What the tracker starts from. It is empty if no step has been taken in the folder.
    data: RunData
    #: The number for the job that is starting.
    job: int


def earlier(path: Path, ranks: int, starts_over: bool = False) -> Earlier:
    """One process gets the whole earlier run. A rank sees only itself, so it gets just the step.

    All ranks get the same job number with no collective, since only jobs that ended a step count.
    No rank can end a step until all have joined it, and by then all have asked.
    """
    last_steps: dict[int, tuple[int, int]] = {}
    jobs: dict[int, int] = {}
    for name in reversed(folder.streams(path) if folder.is_run(path) else []):
        if name.rank not in jobs:
            job, step, has_ended = _ending(folder.member(path, str(name)))
            if step is not None:
                last_steps.setdefault(name.rank, (job, step))
            if has_ended:
                jobs[name.rank] = job
    data = RunData()
    if ranks == 1 and not starts_over and folder.is_run(path):
        stored = StoredRun(path).data
        stored.add(Status())
        data = stored if stored.last_step else data
    elif not starts_over and (last := max(last_steps.values(), default=(0, 0))[1]) > 0:
        if jobs:
            data.reach(1, last)
        data.last_step = last
    return Earlier(data, 1 + max(jobs.values(), default=0))


def _ending(path: Path) -> tuple[int, int | None, bool]:
    """A stream's job, the step that it stands at, and whether any step ended in it.

    It reads as little of the stream's end as will tell.
    """
    size, count = path.stat().st_size, stream.WINDOW
    while True:
        step, has_ended = None, False
        for window in stream.last_windows(path, count):
            restarts, ended = window.rows_of("restart"), rows.ended(window)
            has_ended |= bool(len(ended))
            if len(restarts):
                step, ended = int(window.steps[restarts[-1]]), ended[ended > restarts[-1]]
            if len(ended):
                step = int(np.max(window.steps[ended], initial=step or 0))
        if has_ended or count >= size:
            break
        count *= 4
    start = next(stream.windows(path, 0, min(size, 4096)), None)  # a log's first batch is small
    with reading(path):
        return (rows.read_start(start.row(0)).job or 0) if start else 0, step, has_ended
