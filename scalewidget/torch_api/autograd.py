"""The autograd engine and its graph."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .undo import Undo

#: The sequence number of the next autograd node, which ties each node to the op that made it.
next_sequence: Callable[[], int] = torch._C._autograd._get_sequence_nr


def in_backward() -> bool:
    """Whether autograd's engine is running this thread's code, whoever started it."""
    return torch._C._current_graph_task_id() != -1


def backward_can_follow() -> bool:
    """Whether gradients are on, or are off only inside the forward of an `autograd.Function`.

    A re-entrant checkpoint is such a function. Unlike `no_grad`, it turns forward mode off too.
    """
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def in_transform() -> bool:
    """Whether vmap, jacrev or the like is running, where tensors can be neither read nor held."""
    return torch._C._are_functorch_transforms_active()


def sequence_of(node: Any) -> int:
    return node._sequence_nr()


def grad_fn_of(tensor: Tensor) -> Any:
    """None also for a view that autograd refuses to update after a write to its base."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def output_shape(node: Any, output: int) -> tuple[int, ...] | None:
    """The shape of what a node's op returned, which autograd keeps to check gradients by."""
    try:
        return tuple(node._input_metadata[output].shape)
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return None


def is_checkpoint(node: Any) -> bool:
    """A re-entrant checkpoint's node, torch's or a copy of it, holds the function to rerun."""
    return hasattr(node, "run_function")


class Unseen(enum.Enum):
    FREED = "freed by backward"
    PACKED = "held by a hook, such as a checkpoint's"


@functools.cache
def _saved_attributes(node_type: Any) -> list[tuple[str, str]]:
    names = dir(node_type)
    raw = [(n.removeprefix("_raw_saved_"), n) for n in names if n.startswith("_raw_saved_")]
    rest = [(n.removeprefix("_saved_"), n) for n in names if n.startswith("_saved_")]
    return sorted({**dict(rest), **dict(raw)}.items())


def saved_by(node: Any) -> Iterator[tuple[str, Any]]:
    """What a node saved, without unpacking it: that would make a checkpoint recompute."""
    for name, attribute in _saved_attributes(node.__class__):
        try:
            value = getattr(node, attribute)
        except RuntimeError:
            yield name, Unseen.FREED
            continue
        if not attribute.startswith("_raw"):
            yield name, value
            continue
        several = isinstance(value, tuple)
        for i, saved in enumerate(value if several else [value]):
            label = f"{name}[{i}]" if several else name
            if getattr(saved, "unpack_hook", True) is not None:
                yield label, Unseen.PACKED
            elif saved.data is not None:
                yield label, saved.data
            else:
                try:
                    saved.unpack()  # gives None for a tensor that was never needed
                except RuntimeError:
                    yield label, Unseen.FREED


def set_gradients_aside(leaves: Iterable[Tensor], undo: Undo) -> None:
    """Empties each `.grad`, and silences the hooks that follow it, which may step an optimizer."""
    for leaf in leaves:
        undo.add(setattr, leaf, "grad", leaf.grad)
        leaf.grad = None
        if hooks := leaf._post_accumulate_grad_hooks:
            undo.add(hooks.update, dict(hooks))
            hooks.clear()


def current_scale(scaler: Any) -> Tensor | float:
    """A scaler's factor. The public `get_scale` waits for the device."""
    scale = getattr(scaler, "_scale", None)
    return scale if isinstance(scale, Tensor) else scaler.get_scale()
