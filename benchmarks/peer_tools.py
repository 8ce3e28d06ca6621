"""Each tool, set up as its users would set it up to see statistics during training.

A tool takes a workload and a scratch folder. Besides a training step, it gives the number of
activations whose gradient it measured, which shows that it did the work it is timed for.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .workloads import Workload

#: The Makefile installs the peers here. They use the environment's own torch.
PEERS = Path(sys.prefix, "peers")


class Tracked(NamedTuple):
    step: Callable[[], object]
    gradients: Callable[[], int] = lambda: 0


def untracked(workload: Workload, folder: str) -> Tracked:
    return Tracked(workload.step)


def scalewidget(workload: Workload, folder: str, every: int | None = None) -> Tracked:
    from scalewidget import Tracker

    run = Tracker(workload.model, every=every).run
    query = "kind == 'activation' and direction == 'bwd'"
    return Tracked(workload.step, lambda: len(run.scales().query(query)))


class _Traceable(nn.Module):
    """Dynamo starts no trace in torch's own classes, so a bare `Sequential` would go unmeasured."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


def unit_scaling(workload: Workload, folder: str) -> Tracked:
    """Where Dynamo breaks a model into several graphs, it keeps one, so its count is low."""
    from unit_scaling.transforms import track_scales

    if isinstance(workload.model, nn.Sequential):
        workload.model = _Traceable(workload.model)
    workload.model = track_scales(workload.model)  # a copy
    workload.optimizer.param_groups[0]["params"] = list(workload.model.parameters())

    def gradients() -> int:
        ops = (n for n in workload.model.scales_graph().nodes if n.op.startswith("call_"))
        return sum("metrics" in n.meta and n.meta["metrics"].bwd is not None for n in ops)

    return Tracked(workload.step, gradients)


def torchlens(workload: Workload, folder: str) -> Tracked:
    """It keeps the tensors themselves. The cheapest of statistics, a norm, is taken of each."""
    import torchlens as tl

    outputs: list[Any] = []
    logs: list[Any] = []
    norms: dict[str, tuple[float, float]] = {}
    workload.model.register_forward_hook(lambda _, args, output: outputs.append(output))
    options = tl.options.CaptureOptions(save_grads=True)

    def forward(*args: Any, **kwargs: Any) -> Any:
        logs.append(tl.trace(workload.model, list(args), kwargs, capture=options))
        return outputs.pop()

    def step() -> None:
        workload.model.zero_grad()
        loss, log = workload.loss_of(forward), logs.pop()
        log.log_backward(loss)
        workload.optimizer.step()
        for op in log.saved_grad_ops:
            norms[op.label] = op.out.norm().item(), op.grad.norm().item()
        log.cleanup()

    return Tracked(step, norms.__len__)


def tensorboard(workload: Workload, folder: str) -> Tracked:
    """Histograms of each parameter and each leaf module's output, and of their gradients."""
    from torch.utils.tensorboard import SummaryWriter

    writer, steps, now, seen = SummaryWriter(folder), itertools.count(1), 0, set()

    def on_gradient(path: str, gradient: Tensor) -> None:
        writer.add_histogram(f"{path}/output_gradient", gradient, now)
        seen.add(path)

    def on_output(path: str, module: nn.Module, args: tuple, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            writer.add_histogram(f"{path}/output", output, now)
            output.register_hook(partial(on_gradient, path))

    for path, module in workload.model.named_modules():
        if not list(module.children()):
            module.register_forward_hook(partial(on_output, path))

    def step() -> None:
        nonlocal now
        now = next(steps)
        workload.step()
        for name, parameter in workload.model.named_parameters():
            writer.add_histogram(name, parameter, now)
            writer.add_histogram(f"{name}/gradient", parameter.grad, now)

    return Tracked(step, seen.__len__)


def debug_underflow_overflow(workload: Workload, folder: str) -> Tracked:
    """Forward only: it has no way to see a gradient."""
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(workload.model)
    return Tracked(workload.step)


TOOLS: dict[str, Callable[[Workload, str], Tracked]] = {
    "untracked": untracked,
    "scalewidget": scalewidget,
    "scalewidget every=1": partial(scalewidget, every=1),
    "unit_scaling": unit_scaling,
    "torchlens": torchlens,
    "TensorBoard": tensorboard,
    "DebugUnderflowOverflow": debug_underflow_overflow,
}
#: The peers that record the gradient of each op.
OP_LEVEL = ("unit_scaling", "torchlens")


def set_up(tool: str, workload: Workload, folder: str) -> Tracked:
    """Plain SGD adds next to nothing to a step, so a step is a forward and a backward pass."""
    sys.path.insert(0, str(PEERS))
    workload.optimizer = torch.optim.SGD(workload.model.parameters(), lr=1e-5)
    return TOOLS[tool](workload, folder)
