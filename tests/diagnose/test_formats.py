"""`format_fit` against really casting the tensors."""

import pytest
import torch
from torch import nn

from scalewidget import Tracker
from scalewidget.data.formats import FORMATS

from .models import Apply, mean_square

FP4 = torch.tensor([0, 1, 2, 4, 8, 0.5, 1.5, 3, 6], dtype=torch.float64)  # even mantissas first


def cast(values, name):
    """The magnitudes after rounding; inf where they leave the format."""
    values = values.abs().float()
    if name == "float4_e2m1fn":  # torch stores it, but can't cast to it
        rounded = FP4[(values.double().clamp(max=8)[:, None] - FP4).abs().argmin(1)]
        return rounded.where(rounded <= 6, torch.inf), 1.0
    dtype = getattr(torch, name)
    # Some casts saturate, so overflow is read from a cast of half the value.
    over = (values / 2).to(dtype).double() * 2 > torch.finfo(dtype).max
    rounded = values.to(dtype).double().nan_to_num(torch.inf, torch.inf)
    return rounded.where(~over, torch.inf), torch.finfo(dtype).smallest_normal


def fit_of(values, fmt):
    with Tracker(nn.Sequential(Apply(torch.clone)), inputs=values, backward=False) as tracker:
        return tracker.run.format_fit(fmt).iloc[0]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [0.3, 8, 45])
def test_casting_falls_within_the_bounds(name, dtype, spread):
    values = (torch.randn(20_000) * spread).clamp(-140, 127).exp2() * torch.randn(20_000).sign()
    values[:500] = 0
    values = values.to(dtype)
    rounded, normal = cast(values, name)
    row = fit_of(values, name)
    really = {
        "overflow": rounded.isinf(),
        "subnormal": (rounded > 0) & (rounded < normal),
        "flush": (rounded == 0) & (values != 0),
    }
    for column, chosen in really.items():
        share = chosen.sum().item() / len(values)
        assert row[f"{column}_min"] <= share <= row[f"{column}_max"]
        if spread > 1:
            assert row[column] == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize(
    ("value", "column"), [(65519, None), (65521, "overflow"), (2e-8, "flush"), (1e-6, "subnormal")]
)
def test_extremes_make_the_bounds_exact(value, column):
    row = fit_of(torch.full((4,), float(value)), torch.float16)
    for name in ("overflow", "subnormal", "flush"):
        assert row[name] == row[f"{name}_min"] == row[f"{name}_max"] == (name == column)


def test_the_loss_scales_that_fit():
    batch = (torch.randn(64, 64) * 2).exp2().mul(1e-4).requires_grad_()
    with Tracker(
        nn.Sequential(Apply(lambda x: x * 3)), inputs=batch, loss_fn=mean_square
    ) as tracker:
        least, greatest = tracker.run.format_fit("fp16").attrs["loss_scales"]
    output = batch * 3
    gradients = torch.cat(torch.autograd.grad(mean_square(output), [batch, output]))
    assert ((gradients * least).half() == 0).float().mean() <= 0.01
    assert ((gradients * least / 8).half() == 0).float().mean() > 0.01
    assert (gradients * greatest).half().isfinite().all()
    assert not (gradients * greatest * 2).half().isfinite().all()


@pytest.mark.parametrize(
    ("fmt", "words"), [("flaot16", "Did you mean 'float16'"), (torch.int8, "bfloat16")]
)
def test_an_unknown_format_is_refused(fmt, words):
    with pytest.raises(ValueError, match=words):
        fit_of(torch.ones(2), fmt)
