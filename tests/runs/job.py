"""One rank of the jobs that `test_distributed.py` starts, and the training that they share."""

import json
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scalewidget import Tracker

STEPS, MICRO_BATCHES, ROWS = 5, 2, 8
CLIP = 0.05


class Net(nn.Module):
    """Over two ranks, 5 and 7 rows make uneven shards, and 1 row leaves a rank an empty one."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(7, 5)
        self.block = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.again = nn.Linear(7, 5)
        self.again.weight = self.embed.weight
        self.head = nn.Linear(5, 1)

    def forward(self, x):
        hidden = self.embed(x)
        return self.head(hidden + self.block(hidden) + self.again(x.sin()))


def fresh_net():
    torch.manual_seed(0)
    return Net()


def batch(step, micro_batch):
    return torch.randn(ROWS, 7, generator=torch.Generator().manual_seed(10 * step + micro_batch))


def wrapped(model, way):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if way == "ddp":
        return DistributedDataParallel(model)
    shape = {"fsdp": (2,), "hsdp-sharded": (1, 2), "hsdp-replicated": (2, 1)}[way]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    fully_shard(model.block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@contextmanager
def no_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def train(model, bad_step=None):
    rank = dist.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        for micro_batch in range(MICRO_BATCHES):
            x = batch(step, micro_batch).chunk(2)[rank]
            if (step, rank) == (bad_step, 1):
                x[0, 0] = torch.nan
            with no_sync(model) if micro_batch < MICRO_BATCHES - 1 else nullcontext():
                (model(x).square().mean() / MICRO_BATCHES).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()


def observed(model):
    """Trains, and gives the collectives that were started and this rank's final weights."""
    group = dist.group.WORLD
    before = group._get_sequence_number_for_group()
    train(model)
    local = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
    return group._get_sequence_number_for_group() - before, [p.tolist() for p in local]


def main(folder):
    facts = {}
    for way in ("ddp", "fsdp"):
        facts[f"{way} untracked"] = observed(wrapped(fresh_net(), way))
        with Tracker(model := wrapped(fresh_net(), way), log_dir=folder / way, every=2):
            facts[f"{way} tracked"] = observed(model)
        for every in (3, 100):
            path = folder / f"{way}-nan-{every}"
            with Tracker(model := wrapped(fresh_net(), way), log_dir=path, every=every):
                train(model, bad_step=3)
        try:
            Tracker(model, inputs=batch(0, 0))
        except ValueError as error:
            facts[f"{way} probe"] = str(error)
    for way in ("hsdp-sharded", "hsdp-replicated"):
        with Tracker(model := wrapped(fresh_net(), way), log_dir=folder / way, every=2):
            train(model)
    with Tracker(model := fresh_net(), log_dir=folder / "sharded-later", every=2):
        train(wrapped(model, "fsdp"))
    for _ in range(2):
        with Tracker(model := wrapped(fresh_net(), "ddp"), log_dir=folder / "restarted") as tracker:
            train(model)
            tracker.record(rank=dist.get_rank())
        dist.barrier()
    (folder / f"facts-{dist.get_rank()}.json").write_text(json.dumps(facts))


def let_fsdp_run_on_the_cpu():
    """In torch 2.6 it needs a GPU's streams and NCCL's average, and trips the version check."""
    if hasattr(torch.cpu.Stream, "record_event"):
        return nullcontext()
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    _fsdp_collectives._get_gradient_divide_factors = lambda *_: (1, 2)  # always two ranks
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: torch.cpu.Event()
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)


def run_as_a_rank(work):
    dist.init_process_group("gloo")
    with let_fsdp_run_on_the_cpu():
        work(Path(sys.argv[1]))
    # Outside the hooks: gloo's thread needs the GIL to drop a collective that was made under them,
    # and deadlocks with `destroy_process_group`, which holds it.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_as_a_rank(main)
