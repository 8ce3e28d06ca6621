"""Tells, by the files that it is called from, an op that torch runs for its own purposes."""

from __future__ import annotations

import os
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(__file__)
_HOUSEKEEPING = tuple(
    _TORCH + os.path.normpath(start)
    for start in (
        # These move data between ranks, through buffers that hold only part of a value.
        *("distributed/fsdp", "distributed/tensor", "distributed/_functional_collectives"),
        # Older releases try out every operator while Dynamo is imported, as a checkpoint does.
        "_dynamo/variables",
    )
)
#: Older releases make an empty tensor there, to hang the checkpoint's inputs on.
_CHECKPOINT = _TORCH + os.path.join("utils", "checkpoint.py")


def is_housekeeping(op: str, frame: FrameType | None) -> bool:
    """`frame` is the one that called a mode's `__torch_function__`."""
    if frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back  # the wrapper that `never_compile` may have added
    while frame is not None and (file := frame.f_code.co_filename).startswith(_TORCH):
        if file.startswith(_HOUSEKEEPING) or (op == "empty" and file == _CHECKPOINT):
            return True
        frame = frame.f_back
    return False
