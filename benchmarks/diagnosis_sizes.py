"""Runs that can be made larger in one way each, for measuring how the cost of diagnosis grows.

Each function takes a size and gives a run's data. Most have a fault, because a rule does most of
its work only once it has found something.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from scalewidget import Tracker
from scalewidget.data.layout import Layout
from scalewidget.data.records import Incident, Restart, Scalar, Vector
from scalewidget.data.run_data import RunData


class Net(nn.Module):
    def __init__(self, layers: int, forward: Callable[[nn.ModuleList, Tensor], Tensor]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(layers))
        self.function = forward

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.layers, x)


def probed(model: nn.Module, dtype: torch.dtype = torch.float32, scale: float = 1) -> RunData:
    def loss(output: Tensor) -> Tensor:
        return output.float().mean() * scale

    inputs = torch.rand(8, 4, dtype=dtype) + 1
    with Tracker(model.to(dtype), inputs=inputs, loss_fn=loss) as tracker:
        return tracker.run._data


def repeated(op: Callable[[Tensor], Tensor], times: int, x: Tensor) -> Tensor:
    for _ in range(times):
        x = op(x)
    return x


def identities(layers: int) -> nn.Sequential:
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(layers)))
    for parameter in model.parameters():
        nn.init.eye_(parameter)
    return model


def healthy_layers(size: int) -> RunData:
    return probed(identities(size))


def ops_after_a_dead_layer(size: int) -> RunData:
    return probed(
        Net(1, lambda f, x: repeated(lambda h: (h + 1).tanh(), size, (f[0](x) - 99).relu()))
    )


def dead_layers(size: int) -> RunData:
    """Each is in a module of its own, and further than the last from any weights."""
    dead = (Net(0, lambda _, x: (x - 99).relu() + 1) for _ in range(size))
    return probed(nn.Sequential(nn.Linear(4, 4), *dead))


def nan_rows(size: int) -> RunData:
    return probed(nn.Sequential(Net(0, lambda _, x: (-x).log()), identities(size)))


def nan_gradients(size: int) -> RunData:
    """Every branch makes a NaN of its own in the backward pass."""
    return probed(Net(size, lambda fs, x: sum((f(x) * 0).sqrt() for f in fs)))


def nan_gradients_behind_one_op(size: int) -> RunData:
    """Hooks spoil every weight's gradient. One op reads them all, and so does a long side chain."""

    def forward(layers: nn.ModuleList, x: Tensor) -> Tensor:
        weights = torch.cat([layer.weight for layer in layers])
        repeated(torch.sin, size, weights[:4])
        return x @ weights.T

    model = Net(size, forward)
    for layer in model.layers:
        layer.bias.requires_grad_(False)
        layer.weight.register_hook(lambda gradient: gradient * math.nan)
    return probed(model)


def vanishing_beside_constants(size: int) -> RunData:
    """Between the layers where the gradient fades lies a long chain of ops that have none."""
    fade = Net(0, lambda _, x: x * 1e-7 + repeated(torch.cos, size, torch.ones(4)))
    return probed(nn.Sequential(identities(3), fade, identities(3)))


def flushed_layers(size: int) -> RunData:
    return probed(identities(size), torch.float16, 1e-12)


def unused_parameters(size: int) -> RunData:
    return probed(Net(size, lambda layers, x: layers[0](x)))


def ranks(size: int) -> RunData:
    trace, data = nan_rows(4).traces[0], RunData()
    data.add(replace(trace, by_rank=dict.fromkeys(range(size), trace)))
    return data


def history(steps: int, parameters: int) -> RunData:
    """Gradient norms with a spike in every hundred steps."""
    data, rng = RunData(), np.random.default_rng(0)
    layout = Layout(tuple(f"layers.{i}.weight" for i in range(parameters)))
    for step in range(1, steps + 1):
        norms = rng.lognormal(0, 0.1, parameters) * (1 if step % 100 else 50)
        data.add(Vector(step, "grad_norm", layout, norms), Scalar(step, "loss", 1.0))
    return data


def broken_updates(size: int) -> RunData:
    """Every other update breaks a weight, and the loop then puts it right."""
    data, layout = RunData(), Layout(tuple(f"layers.{i}.weight" for i in range(20)))
    for step in range(1, 2 * size + 1):
        data.add(Vector(step, "weight_norm", layout, np.full(20, 1.0 if step % 2 else math.nan)))
        if not step % 2:
            data.add(Incident(step, "update"))
    return data


def restarts(size: int) -> RunData:
    """Jobs of twenty steps, each of which ends in a spike."""
    data = RunData()
    for step in range(1, 20 * size + 1):
        data.add(Scalar(step, "loss", 1.0 if step % 20 else 9.0))
        if not step % 20:
            data.add(Restart(step))
    return data


#: By name: the run, and the kind of its first finding.
SIZES: dict[str, tuple[Callable[[int], RunData], str | None]] = {
    "healthy layers": (healthy_layers, None),
    "ops after a dead layer": (ops_after_a_dead_layer, "dead"),
    "dead layers": (dead_layers, "dead"),
    "NaN rows": (nan_rows, "non_finite"),
    "NaN gradients": (nan_gradients, "non_finite"),
    "NaN gradients behind one op": (nan_gradients_behind_one_op, "non_finite"),
    "constants beside a vanishing gradient": (vanishing_beside_constants, "vanishing_gradient"),
    "flushed layers": (flushed_layers, "range"),
    "unused parameters": (unused_parameters, "no_gradient"),
    "ranks": (ranks, "non_finite"),
    "steps": (lambda size: history(10 * size, 20), "spike"),
    "parameters in a spike": (lambda size: history(100, size), "spike"),
    "restarts": (restarts, "spike"),
    "broken updates": (broken_updates, "optimizer"),
}
