"""A recorded forward and backward pass of our own, which training never notices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..measure import Meter, Pending, lns
from ..measure import torch_private as private
from . import intercept
from .autograd_walk import leaf_of, reachable
from .preserve import preserved
from .recorder import Recorder
from .tree import ModelTree


def _reraise(error: Exception) -> None:
    raise error


@contextmanager
def side_pass(tree: ModelTree, meter: Meter, explicit: bool = True) -> Iterator[Recorder]:
    """Records the model calls made in the block, then puts the model back as it was."""
    model = tree.root
    assert model is not None
    recorder = Recorder(tree, meter, _reraise, explicit)
    with (
        torch.inference_mode(False),
        intercept.only(recorder),
        preserved(model) as parameters,
        private.compilation_off(model),
    ):
        tree.parameters()
        recorder.guard_writes(parameters.before_write)
        try:
            yield recorder
        finally:
            recorder.close()
    meter.resolve()


def side_backward(
    recorder: Recorder,
    tree: ModelTree,
    roots: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    earlier: Sequence[Tensor | None] = (),
    scale: Pending[float] | None = None,
) -> list[Tensor | None]:
    """Runs backward, touching no `.grad`. Returns the parameters' gradients, plus `earlier`."""
    recorder.pause()
    nodes = reachable(roots)
    leaves = [leaf for leaf in map(leaf_of, nodes) if leaf is not None]
    parameters = tree.parameters()
    recorder.begin_backward(roots, scale)
    with _gradients_aside([*leaves, *parameters]), lns.totals_aside(leaves, roots, seeds) as starts:
        results: Sequence[Tensor | None] = [None] * len(leaves)
        if any(map(private.is_checkpoint, nodes)):  # re-entrant ones refuse `autograd.grad`
            torch.autograd.backward(roots, starts)
        else:
            results = torch.autograd.grad(roots, leaves, starts, allow_unused=True)
        found = dict(zip(map(id, leaves), results, strict=True))
        gradients = [_sum(found.get(id(p)), p.grad) for p in parameters]
    recorder.end_backward(True)
    for i, before in enumerate(earlier):
        gradients[i] = _sum(before, gradients[i])
    recorder.end_micro_batch(lns.gradients_of(parameters, gradients), scale)
    return gradients


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


@contextmanager
def _gradients_aside(leaves: list[Tensor]) -> Iterator[None]:
    """Checkpoints and reversible layers run a backward of their own, which writes to `.grad`."""
    before = [(leaf, leaf.grad) for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        with private.accumulation_hooks_off(leaves):
            yield
    finally:
        for leaf, gradient in before:
            leaf.grad = gradient
