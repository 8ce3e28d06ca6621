"""Looks up torch's private names, and keeps account of what is lost for want of one.

A guard asks whether a name is there, never which version torch is. Each tracker shows `notices()`.
"""

from __future__ import annotations

import enum
import pkgutil
from typing import Any

import torch


class Loss(enum.Enum):
    """What can't be done without some name. The text ends a notice."""

    OPS = (
        "ops and activations are not recorded, and there is no probe or replay. Losses, norms and "
        "the parameters' own rows are still measured"
    )
    OWN_PASSES = "there is no probe, and a bad step is not replayed"
    COMPILE = "a compiled model may be compiled again, and run more slowly, while it is tracked"
    TRANSFORMS = "tracking may stop if the model is called under vmap or another torch.func call"
    ODD_TENSORS = "fake tensors and autograd's all-zero placeholders can't be measured"
    CHECKPOINT = "a model called inside a re-entrant checkpoint is taken to be evaluating"
    WRITES = "a backward pass of another model may be counted as one of this model's"
    SHAPES = "the graph's edges show no shapes"
    PIPELINE = "a pipeline's loss may be shown as the sum over its micro-batches, not their mean"
    FSDP = "parameters that FSDP has gathered may show no gradient"


_missing: dict[Loss, dict[str, None]] = {}


def find(path: str) -> Any:
    """What `torch.<path>` names, or None."""
    try:
        return pkgutil.resolve_name(f"torch.{path}")
    except (AttributeError, ImportError):
        return None


def need(path: str, loss: Loss, instead: Any = None) -> Any:
    """What `torch.<path>` names. If there is no such thing, notes the loss and gives `instead`."""
    if (found := find(path)) is None:
        lose(loss, f"torch.{path}")
    return instead if found is None else found


def lose(loss: Loss, name: str) -> None:
    _missing.setdefault(loss, {})[name] = None


def can_record_ops() -> bool:
    return Loss.OPS not in _missing


def can_run_own_passes() -> bool:
    """Whether a probe or a replay can be made without leaving a mark on the model."""
    return can_record_ops() and Loss.OWN_PASSES not in _missing


def notices() -> list[str]:
    return [
        f"This torch ({torch.__version__}) has no {' or '.join(names)}, so {loss.value}."
        for loss, names in _missing.items()
    ]
