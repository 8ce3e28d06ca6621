"""Plants one fault at a random place, and says what the top finding must be.

The expected module comes from where the fault was planted, never from what was measured.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .diagnosis_models import Subject

STEPS = 24


@dataclass
class Plan:
    """A run of `STEPS` steps, which the fault may change."""

    subject: Subject
    step: int = 0
    #: Extra optimizer settings, by module path. None leaves the module out.
    groups: dict[str, dict | None] = field(default_factory=dict)
    autocast: bool = False

    def module(self, path: str) -> nn.Module:
        return self.subject.model.get_submodule(path)

    def after(self, path: str, change: Callable[[Tensor], Tensor]) -> None:
        """Adds ops to the end of a module's own forward."""
        module = self.module(path)
        forward = module.forward
        module.forward = lambda *args, **kwargs: change(forward(*args, **kwargs))


@dataclass(frozen=True)
class Expected:
    how: str
    #: The finding's module must be exactly this.
    module: str
    op: str | None = None
    direction: str | None = None
    step: int | None = None


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def non_finite(plan: Plan, rng: random.Random) -> Expected:
    """From one step on, between captures. The op always runs, and is harmless until then."""
    path, step = rng.choice(plan.subject.layers), rng.randint(2, STEPS - 2)

    def on(then: float, before: float) -> float:
        return then if plan.step >= step else before

    def zero_first(x: Tensor) -> Tensor:
        return (x * x + 1) * torch.where(torch.arange(x.shape[-1]) == 0, on(0, 1), 1)

    ops: list[tuple[str, str, Callable[[Tensor], Tensor]]] = [
        ("log", "fwd", lambda x: (x * x + on(-1e3, 1)).log()),
        ("sqrt", "fwd", lambda x: (x * x + on(-1e3, 1)).sqrt()),
        ("exp", "fwd", lambda x: (x.tanh() + on(200, 0)).exp() * x.sign()),
        ("div", "fwd", lambda x: (x.cos() / zero_first(x)) * x.sin()),
        ("sqrt", "bwd", lambda x: zero_first(x).sqrt()),
        ("acos", "bwd", lambda x: (1 - zero_first(x).tanh()).acos()),
        ("log", "bwd", lambda x: torch.where((y := zero_first(x)) > 0, y.log(), 0)),
    ]
    op, direction, change = rng.choice(ops)
    plan.after(path, lambda x: x + 0.01 * change(x))
    return Expected(f"{op} {direction}", path, op, direction, step)


def overflow(plan: Plan, rng: random.Random) -> Expected:
    """Under float16 autocast, weights that fit give a result that does not."""
    # In a recurrent cell tanh absorbs the overflow, and an output projection's input is too small.
    layers = [p for p in plan.subject.layers if not p.endswith(("read", "recur", "c_proj"))]
    path = rng.choice(layers or [plan.subject.head])
    layer = plan.module(path)
    plan.autocast = True
    with torch.no_grad():
        layer.weight.copy_(layer.weight.sign() * rng.uniform(50_000, 65_000))
        if layer.bias is not None:
            layer.bias.fill_(65_000)
    op = {"Conv1D": "addmm", "Conv2d": "conv2d", "Linear": "linear"}[type(layer).__name__]
    return Expected("float16 overflow", path, op, "fwd", 1)


def _in_dtype(plan: Plan, path: str, dtype: torch.dtype) -> None:
    module = plan.module(path).to(dtype)
    forward = module.forward
    module.forward = lambda x: forward(x.to(dtype)).float()


def optimizer(plan: Plan, rng: random.Random) -> Expected:
    path = rng.choice(plan.subject.layers)
    if rng.random() < 0.5:
        _in_dtype(plan, path, torch.float16)
        return Expected("AdamW on a float16 layer", path, step=1)
    plan.groups[path] = {"weight_decay": float("inf")}
    return Expected("infinite weight decay", path, step=1)


def dead(plan: Plan, rng: random.Random) -> Expected:
    layer, activation = rng.choice(plan.subject.activations)
    nn.init.constant_(plan.module(layer).bias, -_log_uniform(rng, 20, 200))
    return Expected("a large negative bias", activation)


def no_gradient(plan: Plan, rng: random.Random) -> Expected:
    path = rng.choice(plan.subject.layers)
    how = rng.choice(["detach", "left out of the optimizer", "unused parameter"])
    if how == "detach":
        plan.after(path, Tensor.detach)
    elif how == "unused parameter":
        plan.module(path).extra = nn.Parameter(torch.ones(4))
    else:
        plan.groups[path] = None
    return Expected(how, path)


def vanishing_gradient(plan: Plan, rng: random.Random) -> Expected:
    path, factor = rng.choice(plan.subject.trunk), _log_uniform(rng, 1e-10, 1e-6)
    if rng.random() < 0.5:
        plan.after(path, lambda x: _ScaleGradient.apply(x, factor))
        return Expected("a Function that scales the gradient", path)
    plan.after(path, lambda x: x * factor + x.detach())
    return Expected("a tiny factor beside a detached path", path)


def exploding_gradient(plan: Plan, rng: random.Random) -> Expected:
    path, factor = rng.choice(plan.subject.trunk), _log_uniform(rng, 1e5, 1e8)
    if rng.random() < 0.5:
        plan.after(path, lambda x: _ScaleGradient.apply(x, factor))
        return Expected("a Function that scales the gradient", path)
    plan.after(path, lambda x: x + (x * factor).sin() * 0.5)
    return Expected("a sine of very high frequency", path)


def spike(plan: Plan, rng: random.Random) -> Expected:
    path, step = rng.choice(plan.subject.layers), rng.randint(12, STEPS - 2)
    size = _log_uniform(rng, 100, 10_000)

    def kick(gradient: Tensor) -> Tensor:
        noise = torch.randn_like(gradient)
        return gradient + noise * size / noise.norm() if plan.step == step else gradient

    plan.module(path).weight.register_hook(kick)
    return Expected("one huge gradient", path, step=step)


def update_ratio(plan: Plan, rng: random.Random) -> Expected:
    path = rng.choice(plan.subject.layers)
    how = rng.choice(["a huge learning rate", "a tiny learning rate", "a bfloat16 layer"])
    if how == "a huge learning rate":
        plan.groups[path] = {"lr": _log_uniform(rng, 0.3, 10)}
    elif how == "a tiny learning rate":
        plan.groups[path] = {"lr": _log_uniform(rng, 1e-14, 1e-11)}
    else:
        _in_dtype(plan, path, torch.bfloat16)
        plan.groups[path] = {"lr": _log_uniform(rng, 1e-7, 3e-6)}
    return Expected(how, path)


def value_range(plan: Plan, rng: random.Random) -> Expected:
    path = rng.choice(plan.subject.layers)
    if rng.random() < 0.5:
        peak = rng.uniform(25_000, 60_000)

        def through_float16(x: Tensor) -> Tensor:
            gain = peak / max(x.abs().max().item(), 1e-3)
            return (x * gain).half().float() / gain

        plan.after(path, through_float16)
        return Expected("close to the float16 limit", path, direction="fwd")
    module, factor = plan.module(path), _log_uniform(rng, 1e-7, 1e-6)
    forward = module.forward

    def in_float16(x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.float16):
            small = forward(x)
        return forward(x) + small.float() * factor

    module.forward = in_float16
    return Expected("a float16 gradient that is flushed", path, direction="bwd")


#: Each kind of finding, and the ways to cause it, which take turns.
FAULTS: dict[str, list[Callable[[Plan, random.Random], Expected]]] = {
    "non_finite": [non_finite, non_finite, overflow],
    "optimizer": [optimizer],
    "dead": [dead],
    "no_gradient": [no_gradient],
    "vanishing_gradient": [vanishing_gradient],
    "exploding_gradient": [exploding_gradient],
    "spike": [spike],
    "update_ratio": [update_ratio],
    "range": [value_range],
}
