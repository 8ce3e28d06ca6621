"""Each rule speaks on its fault, and stays quiet on that fault's harmless look-alike."""

import math

import pytest
import torch
from torch import nn

from scalewidget import Tracker

from .models import Apply, around, mean_square, probed, trained, where


def stack(activation, depth=12, gain=1.0):
    layers = [nn.Linear(16, 16, bias=False) for _ in range(depth)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, gain)
    return nn.Sequential(*(m for layer in layers for m in (layer, activation())))


def test_adamw_in_pure_float16_is_the_optimizers_fault():
    model = around(torch.relu).half()
    optimizer = torch.optim.AdamW(model.parameters())
    (finding,) = trained(
        model, 3, optimizer, lambda _: torch.randn(8, 16).half(), every=1
    ).findings()
    assert (finding.kind, finding.severity, finding.step) == ("optimizer", "error", 1)
    assert "AdamW" in finding.message
    assert "eps=1e-8 rounds to 0 in float16" in finding.message


def test_a_weight_that_was_broken_before_is_not_the_optimizers_fault():
    model = around(torch.relu)
    model.spare = nn.Parameter(torch.tensor([math.nan]), requires_grad=False)
    assert trained(model, 3).findings() == []


@pytest.mark.parametrize(
    ("activation", "bias"),
    [
        (nn.ReLU(True), -30),
        (nn.GELU(), -30),
        (nn.SiLU(), -30),
        (nn.Tanh(), 30),
        (nn.Sigmoid(), -30),
        (nn.ReLU6(), 30),
    ],
)
def test_a_dead_activation_is_one_finding(activation, bias):
    model = nn.Sequential(nn.Linear(16, 16), activation, nn.Linear(16, 16, bias=False), nn.ReLU())
    assert probed(model) == []
    nn.init.constant_(model[0].bias, bias)
    (finding,) = trained(model, 15).findings()
    assert (finding.kind, finding.module) == ("dead", "1")
    assert "0.bias" in finding.message


def test_a_saturated_fused_rnn_is_dead():
    model = nn.Sequential(nn.RNN(16, 16), Apply(lambda outputs: outputs[0]), nn.Linear(16, 2))
    nn.init.constant_(model[0].bias_ih_l0, 50)
    assert where(probed(model)[0])[:2] == ("dead", "0")


def test_a_saturated_softmax_is_dead():
    assert where(probed(around(lambda x: (x * 1e6).softmax(1)))[0])[:3] == ("dead", "1", "softmax")


def test_a_branch_that_starts_at_zero_is_healthy():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 4), nn.Linear(4, 16)
            self.base.requires_grad_(False)
            nn.init.zeros_(self.b.weight)

        def forward(self, x):
            return self.base(x) + self.b(self.a(x))

    model = nn.Sequential(Adapted(), Adapted(), Adapted())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    assert trained(model, 15, optimizer, every=1).findings() == []


def test_a_detach_is_named():
    (finding,) = probed(around(lambda x: x.detach() * 2))
    assert where(finding) == ("no_gradient", "1", "detach", "bwd")
    assert "0.weight and 0.bias get no gradient" in finding.message


def test_a_missing_gradient_is_dated_from_the_first_step_that_shows_it():
    calls = iter(range(1, 200))
    model = around(lambda x: x.detach() if next(calls) >= 3 else x)
    (finding,) = trained(model, 110, every=3).findings()
    assert (finding.kind, finding.step) == ("no_gradient", 3)


def test_a_gradient_that_stays_zero_is_found():
    (finding,) = trained(around(lambda x: x.sign()), 12).findings()
    assert (finding.kind, finding.module) == ("no_gradient", "0")


def test_layers_that_take_turns_are_healthy():
    experts, calls = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)]), iter(range(100))
    model = around(lambda x: experts[next(calls) % 2](x))
    model[1].experts = experts
    assert trained(model, 4, every=1).findings() == []


def test_parameters_that_no_optimizer_holds():
    model = around(torch.relu)
    (finding,) = trained(model, 3, torch.optim.SGD(model[0].parameters(), lr=0.01)).findings()
    assert (finding.kind, finding.module) == ("no_gradient", "2")
    assert "No optimizer holds" in finding.message


@pytest.mark.parametrize(
    ("activation", "gain", "kinds"),
    [
        (nn.Sigmoid, 1, ["vanishing_gradient"]),
        (nn.Identity, 3, ["exploding_gradient"]),
        (nn.ReLU, 2**0.5, []),
    ],
)
def test_gradients_across_depth(activation, gain, kinds):
    assert [finding.kind for finding in probed(stack(activation, gain=gain))] == kinds


def test_the_op_at_which_the_gradient_vanishes_is_named():
    model = stack(nn.Identity)
    model[9] = Apply(lambda x: x * 1e-7)
    (finding,) = probed(model)
    assert where(finding) == ("vanishing_gradient", "9", "mul", "bwd")


def test_a_spike_is_seen_through_clipping():
    model = around(torch.tanh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with Tracker(model) as tracker:
        for step in range(1, 40):
            penalty = model[0].weight.sum() * 100 * (step == 30)
            (mean_square(model(torch.randn(8, 16))) + penalty - penalty.detach()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    (finding,) = tracker.run.findings()
    assert (finding.kind, finding.step, finding.module) == ("spike", 30, "0")


@pytest.mark.parametrize(
    ("dtype", "rate", "words"),
    [(torch.float32, 1, "Lower the learning rate"), (torch.bfloat16, 1e-6, "lost to rounding")],
)
def test_updates_of_the_wrong_size(dtype, rate, words):
    model = around(torch.tanh).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    (finding,) = trained(model, 3, optimizer, lambda _: torch.randn(8, 16, dtype=dtype)).findings()
    assert (finding.kind, finding.step) == ("update_ratio", 1)
    assert words in finding.message


def test_a_warm_up_is_not_too_small():
    model = around(torch.tanh)
    optimizer = torch.optim.AdamW(model.parameters())
    with Tracker(model, every=1) as tracker:
        for rate in (0, 1e-12, 1e-6, 1e-3, 1e-3, 1e-12, 0):
            optimizer.param_groups[0]["lr"] = rate
            mean_square(model(torch.randn(8, 16))).backward()
            optimizer.step()
            assert tracker.run.findings() == []


def test_values_close_to_overflow_unless_a_bounded_op_absorbs_them():
    batch = torch.randn(8, 16).half()
    (finding,) = probed(around(lambda x: x * 20_000 / 20_000).half(), batch)
    assert where(finding) == ("range", "1", "mul", "fwd")
    assert probed(around(lambda x: x + (x.relu() * 20_000).tanh()).half(), batch) == []


@pytest.mark.parametrize("factor", [1e-5, 1e-12])
def test_flushed_gradients(factor):
    model, batch = around(torch.tanh).half(), torch.randn(8, 16).half()
    (finding,) = probed(model, batch, lambda output: mean_square(output) * factor)
    assert where(finding) == ("range", "2", "linear", "bwd")
