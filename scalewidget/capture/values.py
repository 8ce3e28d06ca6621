"""Finding the tensors in whatever a model takes and returns."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ..measure import lns

_PLAIN = frozenset({int, float, bool, str, type(None), slice, type(Ellipsis)})
_MAX_DEPTH = 12  # also ends the search in a container that holds itself


def _children(value: Any) -> Iterator[tuple[Any, Any]] | None:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, Mapping):
        return iter(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    return None


def tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    """The tensors in nested sequences, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        return [value]
    if lns.is_wrapper(value):
        return [lns.codes(value)]
    found: list[Tensor] = []
    if depth < _MAX_DEPTH:
        items = value if type(value) in (tuple, list) else (v for _, v in _children(value) or ())
        for item in items:
            if isinstance(item, Tensor):
                found.append(item)
            elif type(item) not in _PLAIN:
                found += tensors_in(item, depth + 1)
    return found


def named_tensors(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """As `tensors_in`, with a dotted path to each."""
    if isinstance(value, Tensor) or lns.is_wrapper(value):
        yield name, lns.codes(value)
    elif depth < _MAX_DEPTH:
        for key, item in _children(value) or ():
            yield from named_tensors(item, f"{name}.{key}" if name else str(key), depth + 1)


def map_tensors(
    value: Any, on_tensor: Callable[[Tensor], Any], on_other: Callable[[Any], Any], depth: int = 0
) -> Any:
    """A copy of the containers, with each tensor and each other object passed to a function."""
    if isinstance(value, Tensor):
        return on_tensor(value)
    if type(value) in _PLAIN:
        return value
    if type(value) in (tuple, list) and depth < _MAX_DEPTH:
        return type(value)([map_tensors(v, on_tensor, on_other, depth + 1) for v in value])
    if type(value) is dict and depth < _MAX_DEPTH:
        return {k: map_tensors(v, on_tensor, on_other, depth + 1) for k, v in value.items()}
    children = _children(value) if depth < _MAX_DEPTH else None
    if children is None:
        return on_other(value)
    mapped = {key: map_tensors(item, on_tensor, on_other, depth + 1) for key, item in children}
    if isinstance(value, (tuple, list)):
        return getattr(type(value), "_make", type(value))(list(mapped.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return mapped
    result = copy.copy(value)
    for key, item in mapped.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # the dataclass may be frozen
    return result


def returned_loss(output: Any) -> Tensor | None:
    """The output's `loss`, a scalar output, or the scalar of `(output, loss)` or `(loss, …)`."""
    if type(output) is Tensor and output.ndim:
        return None
    if isinstance(output, Tensor) or lns.is_wrapper(output):
        candidates = [output]
    elif isinstance(output, Mapping):
        return _one_number(output.get("loss"))
    elif hasattr(output, "loss"):
        return _one_number(output.loss)
    elif isinstance(output, (tuple, list)):
        candidates = [output[1], output[0]] if len(output) == 2 else list(output[:1])
    else:
        return None
    return next((c for c in map(_one_number, candidates) if c is not None and c.ndim == 0), None)


def _one_number(value: Any) -> Tensor | None:
    value = lns.codes(value)
    is_number = isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1
    return value if is_number else None
