"""Trains under each pipeline schedule twice, untracked and tracked. Run under torchrun."""

import json
import os
import sys
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from scalewidget import Tracker

STEPS, MICRO_BATCHES, LAYERS, RATE = 3, 4, 4, 0.1
#: By name: the schedule, the stages on each rank, and how the job differs.
SCHEDULES = {
    "gpipe": ("ScheduleGPipe", 1, ""),
    "1f1b": ("Schedule1F1B", 1, ""),
    "interleaved": ("ScheduleInterleaved1F1B", 2, ""),
    "zero-bubble": ("ScheduleInterleavedZeroBubble", 2, ""),
    "summed": ("ScheduleGPipe", 1, "scale_grads=False"),
    "same-names": ("Schedule1F1B", 1, "same names"),
}


def fresh_layers():
    torch.manual_seed(0)
    return {f"layer{at}": nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for at in range(LAYERS)}


def batch(step):
    return torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(step))


def train(name, folder):
    """With no folder it is untracked. Gives the schedule's losses, and the last weights."""
    kind, local, how = SCHEDULES[name]
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    layers, count = list(fresh_layers().items()), ranks * local
    size = LAYERS // count
    parts = {at: layers[at * size : (at + 1) * size] for at in range(rank, count, ranks)}
    modules = {at: nn.Sequential(OrderedDict(part)) for at, part in parts.items()}
    if how == "same names":
        modules = {at: nn.Sequential(*module) for at, module in modules.items()}
    model = modules[rank] if local == 1 else nn.ModuleDict({str(k): m for k, m in modules.items()})
    tracker = folder and Tracker(model, every=2, log_dir=folder)

    from torch.distributed import pipelining  # the first time, after the tracker was attached

    cpu = torch.device("cpu")
    stages = [pipelining.PipelineStage(module, at, count, cpu) for at, module in modules.items()]
    options = {"scale_grads": False} if how == "scale_grads=False" else {}
    schedule = getattr(pipelining, kind)(
        stages[0] if local == 1 else stages, MICRO_BATCHES, F.mse_loss, **options
    )
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for step in range(1, STEPS + 1):
        x, y = batch(step)
        optimizer.zero_grad()
        schedule.step(*[x] * (rank == 0), target=y, losses=(found := []))
        optimizer.step()
        losses.append([loss.item() for loss in found])
    if tracker:
        tracker.detach()
    return {"losses": losses, "weights": [p.tolist() for p in model.parameters()]}


def main(folder):
    torch.distributed.init_process_group("gloo")
    folder = Path(folder)
    results = {name: [train(name, path) for path in (folder / name, None)] for name in SCHEDULES}
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
