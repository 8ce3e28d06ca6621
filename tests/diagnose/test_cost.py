"""Eight times the run takes about eight times the work to diagnose, in whichever way it grew."""

import sys

import pytest

from benchmarks.diagnosis_sizes import SIZES
from scalewidget.data import points
from scalewidget.data.records import Scalar
from scalewidget.data.run_data import RunData
from scalewidget.diagnose import Diagnosis


def work_of(function):
    """The lines of Python that it runs, and the values of the history that it copies."""
    counts, join, tracer = {"lines": 0, "values": 1}, points.join, sys.gettrace()

    def count_line(*_):
        counts["lines"] += 1
        return count_line

    def count_values(blocks):
        counts["values"] += sum(block.values.size for block in blocks)
        return join(blocks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(points, "join", count_values)
        sys.settrace(count_line)
        try:
            function()
        finally:
            sys.settrace(tracer)
    return counts


@pytest.mark.parametrize("name", SIZES)
def test_the_work_grows_in_line_with_the_run(name):
    make, kind = SIZES[name]
    work = []
    for size in (30, 240):
        diagnosis = Diagnosis(make(size))
        work.append(work_of(diagnosis.findings))
        assert next((finding.kind for finding in diagnosis.findings()), None) == kind
    assert work[1]["lines"] < 10 * work[0]["lines"]
    assert work[1]["values"] < 10 * work[0]["values"]


def test_asking_after_every_step_costs_no_more_late_than_early():
    data, work = RunData(), []
    diagnosis = Diagnosis(data)
    for step in range(1, 1501):
        data.add(Scalar(step, "loss", 1.0))
        if step in (100, 1500):
            work.append(work_of(diagnosis.findings))
        elif step % 100 > 97:
            diagnosis.findings()
        assert data.history.tables  # as a widget's feed does, which files each step on its own
    assert work[1]["lines"] < 1.2 * work[0]["lines"]
    assert work[1]["values"] <= work[0]["values"]
