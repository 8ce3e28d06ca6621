import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from scalewidget import ScaleWidget, Tracker
from scalewidget.data.records import Incident
from scalewidget.data.run_data import RunData
from scalewidget.diagnose import Diagnosis

from .models import Apply, around, mean_square, probed, trained, where

FUTURE = torch.ones(8, 16, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("function", "op", "direction", "words"),
    [
        (lambda x: x.log(), "log", "fwd", "negative"),
        (lambda x: x.relu().log(), "log", "fwd", "zeros"),
        (lambda x: x / x.relu(), "div", "fwd", "divides by zero"),
        (lambda x: (x * 500).exp(), "exp", "fwd", "overflowed float32"),
        (lambda x: (x - x.detach()).sqrt(), "sqrt", "bwd", "infinite at 0"),
        (lambda x: (y := x - x.detach()).sqrt() + y * 1e6, "sqrt", "bwd", "infinite at 0"),
        (lambda x: (x - x.detach() + 1).acos(), "acos", "bwd", "±1"),
        (lambda x: torch.where(x > 0, x.sqrt(), 0), "sqrt", "bwd", "Mask or clamp before"),
        (
            lambda x: x.masked_fill(FUTURE | True, -math.inf).softmax(1),
            "softmax",
            "fwd",
            "every position",
        ),
        (lambda x: x.masked_fill(FUTURE, -math.inf) * 0, "mul", "fwd", "mask"),
        (lambda x: x + x[x > 99].mean(), "mean", "fwd", "empty"),
        (lambda x: ((x.detach() * 500).exp() * x).tanh(), "exp", "fwd", "backward pass of mul"),
        # Harmless infinities come first, and some of them meet the real fault.
        (lambda x: ((x * 500).exp().detach().tanh() * x).log(), "log", "fwd", "negative"),
        (
            lambda x: (torch.zeros(8, 16).masked_fill(FUTURE, -math.inf) + (x * 500).exp()).softmax(
                1
            ),
            "exp",
            "fwd",
            "overflowed",
        ),
    ],
)
def test_names_the_op_that_made_it(function, op, direction, words):
    (finding,) = probed(around(function))
    assert where(finding) == ("non_finite", "1", op, direction)
    assert (finding.severity, finding.step, finding.id) == ("error", 0, f"1:{op}#0")
    assert words in finding.message
    assert "test_non_finite.py:" in finding.message


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(FUTURE, -math.inf).softmax(1),
        lambda x: (x + (~FUTURE).float().log()).softmax(1),
        lambda x: (x + FUTURE * torch.finfo().min + FUTURE * torch.finfo().min).softmax(1),
        lambda x: x + (x.detach() * 500).exp().tanh(),
        lambda x: x.relu().sqrt(),  # ReLU's backward drops the infinite gradient
        lambda x: (x.log(), x)[1],
    ],
)
def test_masks_and_absorbed_values_are_no_fault(function):
    assert probed(around(function)) == []


def test_an_overflow_in_a_residual_add_names_the_add():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Linear(16, 16)
            nn.init.eye_(self.branch.weight)

        def forward(self, x):
            return x + self.branch(x)

    model = nn.Sequential(Block(), Block(), nn.LayerNorm(16)).half()
    (finding,) = probed(model, torch.full((8, 16), 20_000.0).half())
    assert where(finding) == ("non_finite", "1", "add", "fwd")
    assert "overflowed float16" in finding.message
    assert "all 40,000" in finding.message


def test_a_bad_input_is_not_blamed_on_batch_norm_or_its_buffers():
    batch = torch.randn(8, 16)
    batch[3, 3] = math.nan
    (finding,) = probed(nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 4)), batch)
    assert finding.op == "input"
    assert "came in with the input" in finding.message


def test_bad_state_is_named():
    model = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 4)).eval()
    model[0].running_var[2] = math.nan
    assert probed(model)[0].id == "0.running_var"
    model.train()[1].weight.data[0, 0] = math.inf
    assert probed(model)[0].id == "1.weight"


def test_a_forward_pass_alone_is_judged():
    assert where(probed(around(torch.log), backward=False)[0]) == ("non_finite", "1", "log", "fwd")


def test_a_custom_function_is_named():
    class Careless(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 0

    (finding,) = probed(around(Careless.apply))
    assert (finding.module, finding.direction) == ("1", "bwd")
    assert "Careless.backward" in finding.message


def test_garbage_in_a_partly_filled_buffer_is_not_blamed():
    def fill(x):
        garbage = torch.full((8, 16), math.nan)
        del garbage
        out = torch.empty(8, 16)
        out[:4] = x[:4]
        out[4:6] = x[4:6].log()
        out[6:] = x[6:]
        return out

    assert probed(around(fill))[0].op == "log"


@pytest.mark.parametrize("backward", [True, False])
def test_a_hidden_producer_is_not_passed_off_as_the_next_op(backward):
    hidden = nn.Sequential(nn.Linear(16, 16), Apply(torch.log))
    model = nn.Sequential(nn.Linear(16, 16), hidden, nn.Linear(16, 16))
    (finding,) = probed(model, exclude=["1", "1.*"], backward=backward)
    assert finding.op is None
    assert "can't be seen" in finding.message


def test_a_hidden_backward_is_not_passed_off_either():
    (finding,) = probed(around(lambda x: (x - x.detach()).sqrt()), exclude=["1"])
    assert (finding.op, finding.direction) == (None, "bwd")


def test_a_bare_graph_names_only_what_it_can_see():
    weight = torch.zeros(4, requires_grad=True)
    (finding,) = ScaleWidget.from_tensor((weight * 2).sqrt().sum(), {"w": weight}).run.findings()
    assert (finding.op, finding.direction) == ("sqrt", "bwd")
    (finding,) = ScaleWidget.from_tensor((weight - 1).log().sum(), {"w": weight}).run.findings()
    assert finding.op is None


def test_spoiled_weights_are_no_second_finding():
    def batch(step):
        return torch.randn(8, 16) * (math.inf if step == 3 else 1)

    (finding,) = trained(around(torch.relu), 80, batch=batch, every=1).findings()
    assert (finding.step, finding.op) == (3, "input")


def test_the_rank_that_made_it_is_preferred_to_those_that_received_it():
    def trace(function, poisoned=False):
        model = around(function)
        if poisoned:
            model[2].bias.register_hook(lambda gradient: gradient * math.nan)
        return trained(model, 1)._data.traces[1]

    received = trace(torch.abs, poisoned=True)
    backward, forward = trace(lambda x: (x - x.detach()).sqrt()), trace(torch.log)
    for ranks, expected in [([received, backward, forward], 2), ([received, backward], 1)]:
        data = RunData()
        data.add(replace(received, by_rank=dict(enumerate(ranks))), Incident(1, "captured"))
        (finding,) = Diagnosis(data).findings()
        assert (finding.rank, finding.module) == (expected, "1")


def test_a_recorded_loss_that_is_not_finite_is_an_error():
    model = around(torch.relu)
    with Tracker(model) as tracker:
        tracker.record(loss=math.nan, step=4)
    (finding,) = tracker.run.findings()
    assert (finding.kind, finding.step, finding.op) == ("non_finite", 4, None)


def test_the_first_error_is_logged_once(caplog):
    trained(around(torch.log), 5, every=1, loss_fn=mean_square, inputs=torch.randn(8, 16))
    (record,) = caplog.records
    assert "log in module `1`" in record.getMessage()
