"""The cost of measuring tensors: `python -m benchmarks.stats`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from scalewidget.measure import Meter

from .harness import Report, interleave, timed


def against_sum(report: Report, meter: Meter) -> None:
    """A sum is as fast as memory allows."""
    x = torch.randn(25_000_000)
    stats, norm = timed(lambda: meter.stats(x)), timed(lambda: meter.norms([x]))
    times = interleave({"sum": timed(x.sum), "stats": stats, "norm": norm}, rounds=25)
    report.add("Stats of 25M float32 / torch.sum", times["stats"] / times["sum"], at_most=4)
    report.add("Norm of 25M float32 / torch.sum", times["norm"] / times["sum"])


def between_matmuls(report: Report, meter: Meter) -> None:
    """As in a capture: torch has just written the tensor, and its threads are still spinning."""
    left, right = torch.randn(512, 768), torch.randn(768, 3072)
    x = left @ right
    kinds: dict[str, Callable[[], Tensor]] = {
        "float32": x.clone,
        "float32 over 80 exponents": partial(torch.mul, x, torch.randn_like(x).mul(6).exp()),
        "float32, 99% of rows zero": partial(torch.mul, x, torch.rand(512, 1) < 0.01),
        "float32, half -inf": partial(x.masked_fill, x < 0, -torch.inf),
        "float32, strided": lambda: x.clone()[:, :768],
        "bfloat16": x.bfloat16,
        "float16": x.half,
        "float64": x.double,
    }

    def per_element(make: Callable[[], Tensor]) -> float:
        torch.mm(left, right)
        tensor = make()
        return timed(lambda: meter.stats(tensor))() / tensor.numel()

    times = interleave({name: partial(per_element, make) for name, make in kinds.items()})
    for name, samples in times.items():
        report.add(f"Stats per element, {name}", samples * 1e9, "ns")


def small_calls(report: Report, meter: Meter) -> None:
    tensors = [torch.randn(32, 32) for _ in range(6)]
    loss = tensors[0].sum()
    contenders = {
        "Stats of 1,024 values": lambda: meter.stats(tensors[0]),
        "Norms of 6 such tensors": lambda: meter.norms(tensors),
        "A scalar": lambda: meter.scalar(loss),
    }
    times = interleave({name: timed(work, calls=200) for name, work in contenders.items()})
    for name, samples in times.items():
        report.add(name, samples * 1e6, "µs")


def main() -> int:
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    report, meter = Report(), Meter()
    for part in (against_sum, between_matmuls, small_calls):
        part(report, meter)
    return report.exit_code


if __name__ == "__main__":
    sys.exit(main())
