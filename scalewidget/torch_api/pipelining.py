"""The private parts of `torch.distributed.pipelining`, which must have been imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .features import Loss, need
from .patches import Patch, around

PACKAGE = "torch.distributed.pipelining.schedules"


def schedule_class() -> Any:
    return need("distributed.pipelining.schedules._PipelineSchedule", Loss.PIPELINE, ())


def divisor_of(schedule: Any) -> int:
    """What a schedule divides its gradients by, once all its micro-batches have run."""
    return schedule._n_microbatches if getattr(schedule, "scale_grads", False) else 1


def wrap_stages(
    forward: Callable, backward: Callable, reduce: Callable, rehearse: Callable
) -> tuple[list[Patch], bool]:
    """Wraps the methods of all stages, as `around` does. Also says whether `reduce` will be called.

    Args:
        forward: Runs a micro-batch. Its first argument is that micro-batch's number.
        backward: Its arguments are "full", "input" or "weight", and a dict with "stage_output".
        reduce: Gives the gradients their final values, after the stage's last backward pass.
        rehearse: May run the stage on made-up values, to learn its shapes.
    """
    stage = sys.modules["torch.distributed.pipelining.stage"].PipelineStage
    reducers = [name for name in ("perform_reduce_grad", "scale_grads") if hasattr(stage, name)]
    wrappers = {
        "forward_one_chunk": forward,
        "backward_maybe_with_nosync": backward,
        "_prepare_forward_infra": rehearse,
        "_prepare_backward_infra": rehearse,
        **dict.fromkeys(reducers[:1], reduce),
    }
    patches = [
        around(owner, name, wrapper)
        for name, wrapper in wrappers.items()
        for owner in [kind for kind in stage.__mro__ if name in vars(kind)][:1]
    ]
    return patches, bool(reducers)
