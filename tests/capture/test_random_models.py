"""Random compositions of branches, sharing, views, in-place ops and checkpoints."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from scalewidget import Tracker

from .truth import assert_identical, assert_row, rows_of, state_of

WIDTH = 6


class Op(nn.Module):
    """One op, so that its module's path names its row. `plain` turns off writing in place."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.plain = kind, False

    def forward(self, x, other):
        match self.kind, self.plain:
            case "relu", False:
                return x.relu_()
            case "relu", True:
                return x.relu()
            case "add", False:
                return x.add_(other)
            case "add", True:
                return x + other
            case "mul", _:
                return x * other
            case "dropout", _:
                return F.dropout(x, 0.3)
            case "flip", _:
                return x.transpose(0, 1)
            case "same", _:
                return x.view(x.shape)


class Block(nn.Module):
    def __init__(self, rng, shared, depth):
        super().__init__()
        self.plain, self.reentrant = False, rng.choice([None, None, True, False])
        self.fc = rng.choice([shared, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)])
        views = rng.choices(["flip", "same"], k=rng.randrange(3))
        self.ops = nn.ModuleList(map(Op, [*views, *rng.choices(["add", "relu"], k=1)]))
        self.ops.extend(map(Op, rng.choices(["mul", "dropout", "flip"], k=rng.randrange(3))))
        self.inner = nn.ModuleList(
            Block(rng, shared, depth - 1) for _ in range(rng.randrange(3) if depth else 0)
        )

    def forward(self, x):
        if self.plain or self.reentrant is None:
            return self.body(x)
        return checkpoint(self.body, x, use_reentrant=self.reentrant)

    def body(self, x):
        h = self.fc(x)
        for op in self.ops:
            h = op(h, x)
        for block in self.inner:
            h = block(h)
        return h.tanh()


def build(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shared = nn.Linear(WIDTH, WIDTH)
    blocks = [Block(rng, shared, 2) for _ in range(rng.randint(1, 3))]
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(3), *blocks)


def train(model, steps):
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(3, 3, WIDTH)).square().mean().backward()
        optimizer.step()
    return state_of(model)


@pytest.mark.parametrize("seed", range(25))
def test_statistics_match_a_plain_twin_and_training_is_unchanged(seed):
    model = build(seed)
    untracked, plain = copy.deepcopy(model), copy.deepcopy(model)
    tracker = Tracker(model, every=2)
    assert_identical(train(model, 3), train(untracked, 3))

    outputs = {}

    def keep(path):
        def hook(module, args, output):
            output.retain_grad()
            outputs.setdefault(path, []).append(output)

        return hook

    for path, module in plain.named_modules():
        module.plain = True
        if isinstance(module, (Op, nn.Linear)):
            module.register_forward_hook(keep(path))
    train(plain, 1)
    rows = rows_of(tracker.run, 1)
    made = tracker.run.scales(1).query("kind == 'activation' and direction == 'fwd'")
    for path, tensors in outputs.items():
        for id_, tensor in zip(made[made.module == path].id, tensors, strict=True):
            assert_row(rows, id_, "fwd", tensor)
            assert_row(rows, id_, "bwd", tensor.grad, exact=False)
    for name, parameter in plain.named_parameters():
        assert_row(rows, name, "bwd", parameter.grad, exact=False)
