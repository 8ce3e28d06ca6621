"""Which tensors count as masks, read from the `mask` column of `scales()`."""

import math

import pytest
import torch
from torch import nn

from scalewidget import Tracker
from scalewidget.data.masks import unused_infinities

from .models import Apply, around

FUTURE = torch.ones(8, 16, dtype=torch.bool).triu(1)


def run_of(model, inputs=None):
    inputs = torch.randn(8, 16) if inputs is None else inputs
    with Tracker(model, inputs=inputs, loss_fn=torch.sum) as tracker:
        return tracker.run


def masked_ops(model, inputs=None):
    table = run_of(model, inputs).scales()
    assert table["mask"].dtype == bool
    assert set(table[table["mask"]].direction) <= {"fwd"}
    return " ".join(table[table["mask"]].op)


@pytest.mark.parametrize("low", [-math.inf, torch.finfo().min, -1e9, -1e5])
@pytest.mark.parametrize(
    ("scores", "ops"),
    [
        (lambda x, low: x.masked_fill(FUTURE, low), "masked_fill"),
        (lambda x, low: torch.where(FUTURE, low, x) / 2, "where div"),
        (lambda x, low: x + torch.full((8, 16), low).triu(1), "full triu add"),
        (lambda x, low: x + (torch.ones(8, 16) * low).triu(1), "mul triu add"),
        (lambda x, low: x.masked_fill(FUTURE, low).half().float(), "masked_fill half float"),
    ],
)
def test_a_mask_and_the_scores_that_it_reaches(scores, ops, low):
    assert masked_ops(around(lambda x: scores(x, low).softmax(1))) == ops


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (lambda x: x * 1e6, ""),
        (lambda x: -1e6 - x.detach().abs().sum(), ""),
        (lambda x: torch.where(FUTURE, x * 1e6, x), ""),
        (lambda x: x.relu().log(), ""),
        (lambda x: (x * 500).exp().masked_fill(FUTURE, -math.inf), ""),
        (lambda x: (x * 500).masked_fill(FUTURE, -math.inf).exp(), "masked_fill"),
        (lambda x: x.masked_fill(FUTURE, -math.inf) * 0, "masked_fill"),
    ],
)
def test_large_values_and_overflows_are_no_masks(function, ops):
    assert masked_ops(around(lambda x: x + function(x))) == ops


def test_a_mask_that_is_passed_in():
    mask = torch.zeros(8, 16).masked_fill(FUTURE, -math.inf)
    assert masked_ops(nn.Sequential(Apply(lambda x: x.softmax(1))), mask) == "input"


@pytest.mark.parametrize(("finish", "ops"), [(torch.tanh, ["log"]), (torch.neg, [])])
def test_an_infinity_made_from_constants_is_unused_if_it_reaches_nothing(finish, ops):
    trace = run_of(around(lambda x: x + finish(torch.arange(16.0).log())))._trace(0)
    assert [trace.nodes[i].op for i in unused_infinities(trace)] == ops
