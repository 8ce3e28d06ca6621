import pytest

from scalewidget.storage import follow, log

from ..capture.conftest import _seeded_and_tidy  # noqa: F401


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(log, "FLUSH_SECONDS", 0.01)
    monkeypatch.setattr(follow, "POLL_SECONDS", 0.01)
