"""What `ScaleWidget` refuses, and what happens when its dashboard fails."""

import warnings

import pytest
import torch
from traitlets import TraitError

from scalewidget import Run, ScaleWidget, Tracker


def step(model):
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"view": "nope"}, TraitError, "'scales'"),
        ({"metric": "grad_norm"}, TraitError, "mean_abs"),
        ({"selected": 3}, TraitError, "string"),
        ({"expanded": "0"}, TraitError, "tuple of module paths"),
        ({"layout": 3}, TraitError, "Layout"),
        ({"layout": {"display": 3}}, TraitError, "display"),
        ({"veiw": "graph"}, TypeError, "Did you mean 'view'"),
        ({"zzz": 1}, TypeError, "no argument 'zzz'"),
        ({"every": 0}, ValueError, "at least 1"),
        ({"include": "absent"}, ValueError, "matches no module"),
        ({"inputs": torch.ones(7)}, ValueError, "rejected"),
    ],
)
def test_a_refused_widget_leaves_the_earlier_one_tracking(keywords, error, message):
    model = torch.nn.Linear(2, 1)
    working = ScaleWidget(model)
    with pytest.raises(error, match=message):
        ScaleWidget(model, **keywords)
    step(model)
    assert working.run.steps == [1]
    working.close()


def test_a_log_dir_that_is_refused_leaves_the_earlier_one_tracking(tmp_path):
    model = torch.nn.Linear(2, 1)
    working = ScaleWidget(model)
    with Tracker(other := torch.nn.Linear(2, 1), log_dir=tmp_path):
        step(other)
    (part,) = tmp_path.glob("*.arrows")
    part.write_bytes(b"damaged " * 100)
    with pytest.raises(ValueError, match=part.name):
        ScaleWidget(model, log_dir=tmp_path)
    step(model)
    assert working.run.steps == [1]
    working.close()


@pytest.mark.drops_sink
def test_a_dashboard_that_fails_is_dropped_with_one_warning_and_the_log_goes_on(tmp_path):
    model = torch.nn.Linear(2, 1)
    with warnings.catch_warnings(record=True) as caught, ScaleWidget(model, log_dir=tmp_path) as w:
        warnings.simplefilter("always")
        w.observe(lambda _: 1 / 0, ["_snapshot", "_increment"])
        for _ in range(3):
            step(model)
            w._repr_mimebundle_()
    (told,) = [str(one.message) for one in caught if one.category is RuntimeWarning]
    assert "ZeroDivisionError" in told
    assert Run.load(tmp_path).steps == [1, 2, 3]
