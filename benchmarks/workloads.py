"""The models, batches and steps that the overhead benchmarks share."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass
class Workload:
    model: nn.Module
    #: Runs the forward pass of the model that it is given, and returns the loss.
    loss_of: Callable[[nn.Module], Tensor]

    def __post_init__(self) -> None:
        self.model.train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    def forward_backward(self) -> None:
        self.model.zero_grad()
        self.loss_of(self.model).backward()

    def step(self) -> None:
        self.forward_backward()
        self.optimizer.step()


def distilgpt2() -> Workload:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from scalewidget.batches import text_batch

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    batch = text_batch(model, AutoTokenizer.from_pretrained(name), batch_size=4, seq_len=128).kwargs
    return Workload(model, lambda m: m(**batch).loss)


def resnet() -> Workload:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    x, y = torch.randn(4, 3, 224, 224), torch.arange(4)
    return Workload(model, lambda m: m(x, labels=y).loss)


def mlp(layers: int = 3, width: int = 128, batch_size: int = 64) -> Workload:
    hidden = [m for _ in range(layers - 1) for m in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(width, 10))
    x, y = torch.randn(batch_size, width), torch.randint(10, (batch_size,))
    return Workload(model, lambda m: F.cross_entropy(m(x), y))


class _Bank(nn.ModuleList):
    def forward(self) -> Tensor:
        parameters = [p for layer in self for p in (layer.weight, layer.bias)]
        return torch.cat(parameters).sin().sum()


def many_parameters(modules: int = 150) -> Workload:
    """Two parameter tensors in each module, and as little other work as can be."""
    workload = Workload(_Bank(nn.LayerNorm(8) for _ in range(modules)), lambda m: m())
    workload.optimizer = torch.optim.SGD(workload.model.parameters(), lr=1e-4, fused=True)
    return workload


def peak_memory(work: Callable[[], object]) -> int:
    """The process's largest resident size while `work` runs, sampled each millisecond."""
    process, peak, running = psutil.Process(), 0, True

    def sample() -> None:
        nonlocal peak
        while running:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.001)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        running = False
        sampler.join()
    return peak
