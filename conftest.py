"""Rules for every test.

A fault in scalewidget only warns, and leaves a run that lacks findings or records, which could pass
a test. So each such fault fails the test, unless the test has the marker that expects it.
"""

import traceback

import pytest

from scalewidget import Tracker, tracker
from scalewidget.compat import sinks, tensorboard_writer
from scalewidget.data import sink
from scalewidget.diagnose.guard import Guard

#: The marker, and the function that is told of the fault. Its last argument is the exception.
_HANDLERS = [
    ("stops_tracking", Tracker, "_fail"),
    ("drops_rule", Guard, "_drop"),
    *(("drops_sink", module, "dropped") for module in (sink, sinks, tensorboard_writer)),
]
_faults = []


def _noting(marker, handler):
    def noting(*args):
        _faults.append((marker, "".join(traceback.format_exception(args[-1]))))
        return handler(*args)

    return noting


@pytest.fixture(autouse=True, scope="session")
def _notes_each_fault():
    """For the whole session, so that the fixtures of a module are covered too."""
    with pytest.MonkeyPatch.context() as patch:
        for marker, owner, name in _HANDLERS:
            patch.setattr(owner, name, _noting(marker, getattr(owner, name)))
        yield


@pytest.fixture(autouse=True)
def _has_no_unexpected_fault(request):
    earlier = set(tracker._attached.values())
    yield
    for attached in set(tracker._attached.values()) - earlier:
        attached.detach()
    faults, _faults[:] = _faults[:], []
    unexpected = [
        f"This test has no marker {marker}, but:\n{error}"
        for marker, error in faults
        if not request.node.get_closest_marker(marker)
    ]
    assert not unexpected, "\n".join(unexpected)
