"""What tracking costs on a GPU: `python -m benchmarks.accelerator [DEVICE]`.

The model has distilgpt2's shape and random weights, so nothing is downloaded.
"""

from __future__ import annotations

import sys
from functools import partial

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from scalewidget.measure import Meter

from .harness import Report, interleave, timed
from .overhead import capture_time, captured_pass, training
from .workloads import Workload


def gpt2(device: torch.device, batch_size: int = 16, seq_len: int = 512) -> Workload:
    model = GPT2LMHeadModel(GPT2Config(n_layer=6)).to(device)
    tokens = torch.randint(model.config.vocab_size, (batch_size, seq_len), device=device)
    return Workload(model, lambda m: m(tokens, labels=tokens).loss)


def statistics(report: Report, device: torch.device) -> None:
    x, meter = torch.randn(25_000_000, device=device), Meter(portable=True)
    contenders = {"sum": timed(x.sum), "stats": timed(lambda: (meter.stats(x), meter.resolve()))}
    times = interleave(contenders)
    report.add("Stats of 25M float32 / torch.sum", times["stats"] / times["sum"])


def capture(report: Report, workload: Workload) -> None:
    capture_time(report, "GPT-2", workload, limit=None)
    if not torch.accelerator.is_available():
        return
    passes = {"plain": workload.forward_backward, "captured": partial(captured_pass, workload)}

    def peak(name: str) -> float:
        torch.accelerator.reset_peak_memory_stats()
        passes[name]()
        return torch.accelerator.max_memory_allocated()

    peaks = interleave({name: partial(peak, name) for name in passes}, rounds=3)
    report.add("  its peak memory", peaks["captured"] / peaks["plain"])


def main(device: torch.device | None) -> int:
    if device is None:
        print("Not run: there is no GPU. `cpu` as the argument tries it out on a tiny batch.")
        return 0
    build = partial(gpt2, device, 1, 8) if device.type == "cpu" else partial(gpt2, device)
    report = Report()
    statistics(report, device)
    capture(report, build())
    training(report, "GPT-2", build, turn=1 if device.type == "cpu" else 10, limit=None)
    return report.exit_code


if __name__ == "__main__":
    found = torch.accelerator.current_accelerator(check_available=True)
    sys.exit(main(torch.device(sys.argv[1]) if sys.argv[1:] else found))
