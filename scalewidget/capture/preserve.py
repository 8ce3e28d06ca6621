"""Lets a pass of our own run on the user's model and leave no mark."""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..measure import lns
from ..measure import torch_private as private


class RandomState:
    """Torch's generators, for the CPU and the given devices."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = [(d, torch.get_device_module(d).get_rng_state(d)) for d in devices]

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)


def accelerators(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {t.device for t in tensors if t.device.type not in ("cpu", "meta")}


class Preserved:
    """The parameters' values, copied only when an op is about to overwrite one."""

    def __init__(self, model: nn.Module) -> None:
        self._data = [(p, p.data) for p in model.parameters() if not is_lazy(p)]
        self._by_memory: dict[int, list[Tensor]] = {}
        for _, data in self._data:
            self._by_memory.setdefault(private.storage_of(data)[0], []).append(data)
        self._by_memory.pop(0, None)
        self._copies: list[tuple[Tensor, Tensor]] = []
        for module in model.modules():  # the one torch op that writes a weight unannounced
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
                self.before_write(module.weight)

    def before_write(self, target: Tensor) -> None:
        for data in self._by_memory.pop(private.storage_of(target)[0], ()):
            self._copies.append((data, data.clone()))

    def restore(self) -> None:
        for data, before in self._copies:
            data.copy_(before)
        for parameter, data in self._data:
            if private.storage_of(parameter) != private.storage_of(data):
                parameter.data = data


def _stand_in(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) not in copies:
        if isinstance(value, torch.Generator):
            copies[id(value)] = value.clone_state()
        elif isinstance(value, (random.Random, np.random.Generator, np.random.RandomState)):
            copies[id(value)] = copy.deepcopy(value)
        elif type(value) is Tensor and not value.requires_grad and lns.base_of(value) is None:
            copies[id(value)] = value.clone()
    return copies.get(id(value), value)


@contextmanager
def preserved(model: nn.Module) -> Iterator[Preserved]:
    """Puts back every random generator, attribute, forward hook, buffer and parameter at the end.

    The pass runs on copies of the buffers, so a graph that saved the real ones stays valid. It
    also gets copies of the tensors and generators that modules hold as plain attributes.
    """
    generators = RandomState(accelerators([*model.parameters(), *model.buffers()]))
    python, numpy = random.getstate(), np.random.get_state()
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    containers: list[tuple[Any, Any]] = [
        (held, held.copy())
        for _, saved in attributes
        # Hugging Face classifiers note in their config what kind of labels they first saw.
        for held in (*saved.values(), getattr(saved.get("config"), "__dict__", None))
        if held is not None and type(held) in (dict, list, set, deque)
    ]
    # transformers adds hooks in a first forward, and would add them again once its flag is undone.
    containers += [(t, t.copy()) for m, _ in attributes for t in private.forward_hook_tables(m)]
    buffers = [(m, name, b) for m, _ in attributes for name, b in private.own_buffers(m).items()]
    parameters = Preserved(model)
    try:
        copies: dict[int, Any] = {
            id(b): b.detach().clone() for _, _, b in buffers if b is not None and not is_lazy(b)
        }
        for module, name, buffer in buffers:
            private.own_buffers(module)[name] = copies.get(id(buffer), buffer)
        for module, saved in attributes:
            vars(module).update({k: _stand_in(v, copies) for k, v in saved.items()})
        with lns.wrappers_kept(held for _, saved in attributes for held in saved.values()):
            yield parameters
    finally:
        for module, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
        for held, before in containers:
            held.clear()
            held.update(before) if isinstance(held, (dict, set)) else held.extend(before)
        for module, name, buffer in buffers:
            private.own_buffers(module)[name] = buffer
        parameters.restore()
        generators.restore()
        random.setstate(python)
        np.random.set_state(numpy)
