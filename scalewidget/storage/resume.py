"""Where a job picks up a folder that already holds a run."""

from __future__ import annotations

from pathlib import Path

from ..data.records import LOCAL, Notice, Status
from ..data.run_data import RunData
from . import folder
from .index import last_step_of
from .stored import StoredRun


def earlier_data(path: Path, ranks: int) -> RunData | None:
    """What the job's tracker starts from, or None if no step has been taken there yet.

    One process gets the whole earlier run. A rank sees only itself, so it gets just the step.
    """
    if not folder.is_run(path):
        return None
    if ranks == 1:
        data = StoredRun(path).data
    else:
        data = RunData()
        data.reach(_last_step(path))
    if not data.last_step:
        return None
    text = f"This continues the run in {path}, from step {data.last_step + 1}."
    data.add(Status(), Notice(f"{LOCAL}continued", text))
    return data


def _last_step(path: Path) -> int:
    """The last step that any rank ended.

    All ranks get the same answer with no collective: none can end a step until all have joined
    it, and by then all have asked.
    """
    found: dict[int, int] = {}
    for name in reversed(folder.streams(path)):
        if name.rank not in found and (step := last_step_of(folder.member(path, str(name)))):
            found[name.rank] = step
    return max(found.values(), default=0)
