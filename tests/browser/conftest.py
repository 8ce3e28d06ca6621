import pytest

from .lab import start_lab


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    """One JupyterLab and one Chromium for all the browser tests."""
    with start_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture
def nb(lab):
    """An empty notebook with a fresh kernel."""
    with lab.notebook() as notebook:
        yield notebook
