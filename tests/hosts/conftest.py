import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def colab(monkeypatch):
    """The parts of Colab's own module that scalewidget and anywidget look for."""
    output = SimpleNamespace(
        enable_custom_widget_manager=lambda: None, _widgets=SimpleNamespace(_installed_url=None)
    )
    monkeypatch.setitem(sys.modules, "google.colab.output", output)
