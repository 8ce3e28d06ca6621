"""What `ScaleWidget.compare` takes and refuses. `tests/browser/test_compare.py` has the rest."""

import pytest
import torch

from scalewidget import ScaleWidget, Tracker


def tracked(width):
    return Tracker(torch.nn.Linear(width, 1), inputs=torch.ones(2, width))


def test_it_takes_runs_trackers_widgets_and_folders(tmp_path):
    with tracked(3) as a, tracked(7) as b:
        b.run.save(tmp_path / "b")
    stored = ScaleWidget.load(tmp_path / "b")
    for given in (b, b.run, stored, tmp_path / "b", str(tmp_path / "b")):
        widget = ScaleWidget.compare(a, given, metric="rms")
        first, second = widget._repr_mimebundle_()[0]["text/plain"].splitlines()
        assert first.startswith("A: Linear · 4 params")
        assert second.startswith("B: Linear · 8 params")
        assert widget.run is a.run
        assert widget.metric == "rms"
        widget.close()
    stored.close()


def test_closing_a_comparison_leaves_its_runs_tracking():
    model = torch.nn.Linear(2, 1)
    with Tracker(model) as tracker:
        ScaleWidget.compare(tracker, tracker).close()
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert tracker.run.steps == [1]


def test_anything_else_is_refused(tmp_path):
    with tracked(3) as a:
        with pytest.raises(TypeError, match=r"run_b must be a Run.*Linear.*Track it first"):
            ScaleWidget.compare(a, torch.nn.Linear(1, 1))
        with pytest.raises(TypeError, match=r"run_a must be a Run.*NoneType"):
            ScaleWidget.compare(None, a)
        with pytest.raises(FileNotFoundError, match="missing"):
            ScaleWidget.compare(a, tmp_path / "missing")
        with pytest.raises(TypeError, match=r"no argument 'metrics'.*metric"):
            ScaleWidget.compare(a, a, metrics="rms")
