"""One of four ranks that train a small net under tensor, sequence and 2-D parallelism."""

import json
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

from scalewidget import Tracker

from .job import run_as_a_rank

WAYS = ("tensor", "dtensors", "sequence", "2-d")
if torch.__version__ >= "2.13":  # in 2.9, this way's gradients are wrong even with no tracker
    WAYS += ("partial",)
STEPS = 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm = nn.Linear(6, 8), nn.LayerNorm(8)
        self.up, self.act, self.down = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8, bias=False)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.down(self.act(self.up(self.norm(self.embed(x))))))


def batch(step):
    return torch.randn(4, 8, 6, generator=torch.Generator().manual_seed(step))


def parallel(way):
    """The model, and this rank's part of a batch."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor import parallel as styles

    model, mesh = Net(), dist.init_device_mesh("cpu", (4,))
    plan = {"up": styles.ColwiseParallel(), "down": styles.RowwiseParallel()}
    if way == "2-d":
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        styles.parallelize_module(model, mesh["tensor"], plan)
        part = mesh["data"].get_local_rank()
        return fully_shard(model, mesh=mesh["data"]), lambda x: x.chunk(2)[part]
    if way == "dtensors":
        plan["up"] = styles.ColwiseParallel(use_local_output=False)
    elif way == "partial":
        plan["down"] = styles.RowwiseParallel(output_layouts=Partial(), use_local_output=False)
        plan["head"] = styles.ColwiseParallel(input_layouts=Partial(), output_layouts=Replicate())
    elif way == "sequence":
        to_shards = {"output_layouts": Replicate(), "desired_output_layouts": Shard(1)}
        plan["embed"] = styles.PrepareModuleOutput(**to_shards)
        plan["norm"] = styles.SequenceParallel()
        plan["up"] = styles.ColwiseParallel(input_layouts=Shard(1))
    return styles.parallelize_module(model, mesh, plan), lambda x: x


def train(model, part=lambda x: x):
    optimizer = torch.optim.SGD(model.parameters(), 0.5, foreach=False)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        model(part(batch(step)).to(model.embed.weight.dtype)).square().mean().backward()
        optimizer.step()
    return [(p.to_local() if hasattr(p, "to_local") else p).tolist() for p in model.parameters()]


def shard_a_replicas_gradient(folder):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    model, mesh = nn.Module(), dist.init_device_mesh("cpu", (4,))
    model.table = nn.Parameter(distribute_tensor(torch.ones(8), mesh, [Replicate()]))
    with Tracker(model, log_dir=folder / "misplaced") as tracker:
        model.table.grad = distribute_tensor(torch.arange(8.0), mesh, [Shard(0)])
        tracker.step()


def main(folder):
    facts = {}
    for way in WAYS:
        for tracked in (False, True):
            model, part = parallel(way)
            before = dist.group.WORLD._get_sequence_number_for_group()
            with (
                Tracker(model, log_dir=folder / way, every=2)
                if tracked
                else nullcontext() as tracker
            ):
                weights = train(model, part)
            collectives = dist.group.WORLD._get_sequence_number_for_group() - before
            facts[f"{way} {tracked}"] = weights, collectives * (way != "2-d")
        facts[f"{way} findings"] = [finding.message for finding in tracker.run.findings()]
    shard_a_replicas_gradient(folder)
    (folder / f"facts-{dist.get_rank()}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    run_as_a_rank(main)
