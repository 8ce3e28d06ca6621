"""Rules for every test."""

import traceback

import pytest

from scalewidget import Tracker, tracker

_stops = []


@pytest.fixture(autouse=True, scope="session")
def _notes_each_stop():
    """For the whole session, so that the fixtures of a module are covered too."""
    fail = Tracker._fail

    def noting(self, error):
        _stops.append("".join(traceback.format_exception(error)))
        fail(self, error)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tracker, "_fail", noting)
        yield


@pytest.fixture(autouse=True)
def _tracking_never_stops(request):
    """A fault of ours only warns, and leaves a run with no findings, which could pass a test."""
    earlier = set(tracker._attached.values())
    yield
    for attached in set(tracker._attached.values()) - earlier:
        attached.detach()
    stops, _stops[:] = _stops[:], []
    if not request.node.get_closest_marker("stops_tracking"):
        assert not stops, "Tracking stopped:\n" + "\n".join(stops)
