"""Expected values from plain PyTorch in float64, and the small models that the tests share."""

import math
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.nn import functional as F


def expected(*tensors):
    x = torch.cat([t.detach().double().flatten() for t in tensors])
    finite = x[x.isfinite()]
    return {
        "numel": x.numel(),
        "zeros": int((x == 0).sum()),
        "nans": int(x.isnan().sum()),
        "infs": int(x.isinf().sum()),
        "min": finite.min().item(),
        "max": finite.max().item(),
        "abs_min": finite.abs().min().item(),
        "abs_max": finite.abs().max().item(),
        "mean": finite.mean().item(),
        "mean_abs": finite.abs().mean().item(),
        "rms": finite.square().mean().sqrt().item(),
        "std": finite.std().item() if len(finite) > 1 else math.nan,
    }


def assert_matches(row, want, exact=True):
    """Within the documented tolerances. `exact=False`: the values came by another route."""
    for name, value in want.items():
        if name in ("numel", "nans", "infs") or (exact and name not in ("mean", *MOMENTS)):
            assert row[name] == value, (row.name, name)
        elif name in MOMENTS:
            assert row[name] == pytest.approx(value, rel=1e-5, nan_ok=True), (row.name, name)
        elif name != "zeros":
            unit = want["mean_abs" if name == "mean" else "abs_max"]
            assert abs(row[name] - value) <= 1e-5 * unit, (row.name, name)


MOMENTS = ("mean_abs", "rms", "std")


def rows_of(run, step=None):
    return run.scales(step).set_index(["id", "direction"])


def assert_row(rows, id_, direction, *tensors, exact=True):
    assert_matches(rows.loc[id_, direction], expected(*tensors), exact)


def assert_same_rows(got, want):
    assert list(got.index) == list(want.index)
    for key, row in want.iterrows():
        numbers = {n: row[n] for n in ("numel", "min", "max", "abs_max", "mean", *MOMENTS)}
        assert_matches(got.loc[key], numbers, exact=False)


def leaf_truth(model, run_backward, parents_too=False):
    """What plain hooks see of each leaf module's first output and each parameter, both ways."""
    truth, handles = defaultdict(dict), []

    def watch(path):
        def hook(module, args, output):
            while isinstance(output, tuple) and output:
                output = next((o for o in output if getattr(o, "ndim", 1)), output[0])  # no loss
            if isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel():
                found = truth[path] = {"fwd": expected(output)}
                if output.requires_grad:
                    output.register_hook(lambda g: found.update(bwd=expected(g)))

        return hook

    for path, module in model.named_modules():
        if parents_too or not list(module.children()):
            handles.append(module.register_forward_hook(watch(path)))
    loss = run_backward()
    for handle in handles:
        handle.remove()
    parameters = {}
    for name, p in model.named_parameters():
        parameters[name] = {"fwd": expected(p)}
        if p.grad is not None:
            parameters[name]["bwd"] = expected(p.grad)
        p.grad = None
    return loss, dict(truth), parameters


def assert_trace_matches(run, outputs, parameters):
    trace, rows = run._trace(None), rows_of(run)
    assert {n.id for n in trace.nodes if n.kind == "parameter"} == set(parameters)
    by_id = {trace.nodes[trace.outputs[path]].id: found for path, found in outputs.items()}
    for id_, found in (by_id | parameters).items():
        for direction, want in found.items():
            assert_matches(rows.loc[id_, direction], want)


def norm(tensors):
    return math.sqrt(sum(t.detach().double().square().sum().item() for t in tensors))


def series(run, metric, name=""):
    frame = run.history(metrics=metric, names=name)
    return dict(zip(frame.step, frame.value, strict=True))


def close(values, first=1):
    return pytest.approx(dict(enumerate(values, first)), rel=1e-5)


def mlp(*extra):
    return nn.Sequential(nn.Linear(8, 16), *extra, nn.Tanh(), nn.Linear(16, 4))


def batch(size=6):
    return torch.randn(size, 8), torch.randint(4, (size,))


def train(model, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(steps):
        x, y = batch()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def state_of(model):
    grads = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
    tensors = {n: t.clone() for n, t in (*model.named_parameters(), *model.named_buffers())}
    return tensors, grads, torch.get_rng_state(), [m.training for m in model.modules()]


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


class Fn(nn.Module):
    """A model from a function `f(self, …)` and named members."""

    def __init__(self, f, **members):
        super().__init__()
        self.f = f
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.f(self, *args, **kwargs)
