"""A DTensor is measured as this rank's own part, since measuring never starts a collective."""

from __future__ import annotations

import math

from torch import Tensor

from ...torch_api.distributed import local_shard, pending_reductions
from ..results import Unmeasured
from .parts import Elements

SUMMAND = Unmeasured(
    "Each rank holds only a summand of it (a Partial DTensor), and adding those up would take a "
    "collective."
)


def elements(tensor: Tensor) -> Elements | Unmeasured | None:
    if (shard := local_shard(tensor)) is None:
        return None
    return SUMMAND if pending_reductions(tensor) else Elements([shard])


def share_of_mean(tensor: Tensor) -> Tensor:
    """For a loss that is still spread over the ranks, a number whose mean over them is the loss.

    That is how the ranks' scalars are merged. Any other tensor is returned as it is.
    """
    if (shard := local_shard(tensor)) is None:
        return tensor
    pending = pending_reductions(tensor)
    if any(how not in ("sum", "avg") for how, _ in pending):
        return tensor
    return shard * math.prod(ranks for how, ranks in pending if how == "sum")
