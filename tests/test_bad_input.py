"""Each mistake gets a short error that names the cause and the fix, and changes nothing."""

import inspect

import ipywidgets
import pytest
import torch
from torch import nn

from scalewidget import ScaleWidget, Tracker
from tests.capture.truth import assert_identical, batch, mlp, state_of, train

X = torch.ones(3, 8)


@pytest.mark.parametrize("make", [Tracker, ScaleWidget])
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"input": X}, TypeError, "no argument 'input'. Did you mean 'inputs'"),
        (
            {"inputs": torch.ones(3, 5)},
            ValueError,
            r"rejected the probe's inputs \(float32\[3, 5\]",
        ),
        ({"inputs": {"y": X}}, ValueError, "rejected.*y=float32.*Pass inputs="),
        ({"inputs": X, "loss_fn": lambda out: out}, ValueError, r"one element.*shape \[3, 4\]"),
        ({"inputs": X, "loss_fn": lambda out, y: 0}, ValueError, r"called as loss_fn\(output\)"),
        ({"loss_fn": sum}, TypeError, "needs inputs= or a tokenizer"),
        ({"texts": ["a"]}, TypeError, "texts= needs a tokenizer"),
        ({"tokenizer": X}, TypeError, "Pass an example batch as inputs="),
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"every": 2.5}, TypeError, "every must be a whole number"),
        ({"include": "nothing"}, ValueError, "include='nothing' matches no module"),
        ({"optimizer": torch.optim.SGD}, TypeError, "not the class SGD"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, ValueError, "holds none"),
        ({"scaler": 2}, TypeError, "scaler must be a GradScaler"),
    ],
)
def test_bad_arguments(make, keywords, error, message):
    model = mlp(nn.BatchNorm1d(16), nn.Dropout())
    with Tracker(model) as earlier:
        before = state_of(model)
        with pytest.raises(error, match=message) as raised:
            make(model, **keywords)
        assert len(str(raised.value)) < 400
        assert_identical(state_of(model), before)
        train(model, 1)
        assert earlier.run.steps == [1]


def test_a_name_for_a_model():
    with pytest.raises(TypeError, match=r"not a str.*from_pretrained\('gpt2'\)"):
        ScaleWidget("gpt2")


def test_asking_a_run_for_what_it_lacks():
    model = mlp()
    with Tracker(model, every=10) as tracker:
        with pytest.raises(ValueError, match="No step has been captured yet"):
            tracker.run.scales()
        train(model, 12)
    with pytest.raises(ValueError, match="Step 8 was not captured; the nearest that was is 10"):
        tracker.run.scales(8)
    with pytest.raises(ValueError, match="Did you mean 'grad_norm'"):
        tracker.run.history(metrics="gradnorm")
    with pytest.raises(ValueError, match=r"Did you mean '0\.weight'"):
        tracker.run.history(names=["0.weights"])
    frame = tracker.run.history(names="", metrics="loss", steps=range(3, 10**12, 4))
    assert list(frame.step) == [3, 7, 11]


def test_the_widget_keeps_the_meaning_of_ipywidgets_names():
    ours = {name for name in vars(ScaleWidget) if not name.startswith("_")}
    assert ours & set(dir(ipywidgets.DOMWidget)) == {"close"}
    model = mlp()
    widget = ScaleWidget(model, inputs=batch()[0], view="graph")
    assert widget.view == "graph"
    widget.close()
    train(model, 1)
    assert (widget.comm, widget.run.steps) == (None, [0])


@pytest.mark.parametrize("make", [Tracker, ScaleWidget])
def test_help_shows_every_keyword_and_its_default(make):
    parameters = inspect.signature(make).parameters
    assert (parameters["batch_size"].default, parameters["seq_len"].default) == (4, 64)
    assert parameters["every"].kind is inspect.Parameter.KEYWORD_ONLY
