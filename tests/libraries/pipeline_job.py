"""Trains under each pipeline schedule twice, untracked and tracked. Run under torchrun."""

import json
import os
import sys
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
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
    "v-shaped": ("ScheduleZBVZeroBubble", 2, "V"),
}
#: For four ranks: two pipelines, each with half of the batch.
DOUBLED = {"fsdp": ("Schedule1F1B", 1, "fsdp")}


def fresh_layers():
    torch.manual_seed(0)
    return {f"layer{at}": nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for at in range(LAYERS)}


def batch(step):
    return torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(step))


def train(name, folder, mesh):
    """With no folder it is untracked. Gives the schedule's losses, and the last weights."""
    kind, local, how = (SCHEDULES | DOUBLED)[name]
    rank, ranks = mesh["stages"].get_local_rank(), mesh["stages"].size()
    layers, count = list(fresh_layers().items()), ranks * local
    size = LAYERS // count
    own = (rank, count - 1 - rank) if how == "V" else range(rank, count, ranks)
    parts = {at: layers[at * size : (at + 1) * size] for at in own}
    modules = {at: nn.Sequential(OrderedDict(part)) for at, part in parts.items()}
    if how == "same names":
        modules = {at: nn.Sequential(*module) for at, module in modules.items()}
    if how == "fsdp":
        torch.distributed.fsdp.fully_shard(modules[rank], mesh=mesh["data"])
    model = modules[rank] if local == 1 else nn.ModuleDict({str(k): m for k, m in modules.items()})
    tracker = folder and Tracker(model, every=2, log_dir=folder)

    from torch.distributed import pipelining  # the first time, after the tracker was attached

    cpu, group = torch.device("cpu"), mesh["stages"].get_group()
    stages = [pipelining.PipelineStage(m, at, count, cpu, group=group) for at, m in modules.items()]
    options = {"scale_grads": False} if how == "scale_grads=False" else {}
    schedule = getattr(pipelining, kind)(
        stages[0] if local == 1 else stages, MICRO_BATCHES, F.mse_loss, **options
    )
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for step in range(1, STEPS + 1):
        x, y = batch(step).chunk(mesh["data"].size(), 1)[mesh["data"].get_local_rank()]
        optimizer.zero_grad()
        schedule.step(*[x] * (rank == 0), target=y, losses=(found := []))
        optimizer.step()
        losses.append([loss.item() for loss in found])
        if how != "V":  # with which torch can't evaluate
            with torch.no_grad():
                schedule.eval(*[x] * (rank == 0), target=y)
    if tracker:
        tracker.detach()
    weights = [p.to_local() if how == "fsdp" else p for p in model.parameters()]
    return {"losses": losses, "weights": [weight.tolist() for weight in weights]}


def main(folder, *names):
    torch.distributed.init_process_group("gloo")
    folder = Path(folder)
    shape = torch.distributed.get_world_size() // 2, 2
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "stages"))
    results = {name: [train(name, path, mesh) for path in (folder / name, None)] for name in names}
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
