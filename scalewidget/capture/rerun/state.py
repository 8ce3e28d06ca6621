"""Lets a pass of our own run on the user's model and leave no mark.

Everything that can be reached from the model's attributes is noted first, and put back afterwards.
What a function reaches by itself, through a global or a closure, is not.
"""

from __future__ import annotations

import array
import enum
import functools
import numbers
import random
import threading
import types
import weakref
from collections import deque
from collections.abc import Iterable
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...measure.adapters import encoded, is_readable
from ...torch_api.modules import own_buffers
from ...torch_api.replicas import replica_devices
from ...torch_api.tensors import base_of, storage_of
from ...torch_api.undo import Undo
from ...torch_api.unseen import subclass_ops
from ..objects import native_base, own_dict, set_slots, slot_values
from ..tree import accelerators
from ..values import ATOMS

#: Tensors and arrays are copied in advance up to this size in all. Larger tensors are copied only
#: when an op is about to write to one.
MAX_COPIED_BYTES = 64 * 2**20
MAX_OBJECTS = 1_000_000

_CONSTANT = (numbers.Number, str, bytes, enum.Enum, np.generic, np.dtype, type, torch.finfo)
#: These hold nothing that a forward pass changes, and some lead to half the process.
_INERT = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, weakref.ref, np.ufunc)
_INERT_PACKAGES = (
    *("scalewidget.", "logging.", "re.", "pathlib.", "typing.", "inspect.", "datetime."),
    *("tokenizers.", "lightning.", "pytorch_lightning.", "lightning_fabric."),
    *("torch._dynamo.", "torch._ops.", "torch.fx.", "torch.distributed.", "torch.cuda."),
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)


class Unreplayable(Exception):
    """Why a step can't be run again, as the end of a sentence."""


def is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANT) or type(value).__module__.startswith("tokenizers")


class RandomState:
    """Torch's generators, for the CPU and the given devices."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = [(d, torch.get_device_module(d).get_rng_state(d)) for d in devices]

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)


class Kept:
    """The model's state and every random generator's, all of which `undo` will put back.

    If `strict`, it raises `Unreplayable` wherever it can't be sure of that.
    """

    def __init__(self, model: nn.Module, others: Any, undo: Undo, strict: bool) -> None:
        self._undo, self._strict = undo, strict
        #: An iterator that the model holds, and that a pass would advance for good.
        self.iterator: object = None
        self._room = MAX_COPIED_BYTES
        self._classes = set(nn.Module.__mro__)
        #: The tensors that have not been copied yet, by their memory.
        self._uncopied: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        devices = accelerators([*model.parameters(), *model.buffers()])
        undo.add(RandomState(devices | replica_devices(model.modules())).restore)
        undo.add(random.setstate, random.getstate())
        undo.add(np.random.set_state, np.random.get_state())
        undo.add(self._put_values_back)
        # The pass gets copies of these, so that a graph that has saved the real ones stays valid.
        tables = [t for m in model.modules() for t in (vars(m), own_buffers(m))]
        self._swapped: dict[int, Any] = {
            id(v): v for t in tables for v in t.values() if _can_swap(v)
        }
        self._note_all([model, others])
        copies = {key: tensor.clone() for key, tensor in self._swapped.items()}
        for table in tables:
            for name, value in list(table.items()):
                if id(value) in copies:
                    if not isinstance(table, dict):  # TorchScript's, which was not noted
                        undo.add(table.__setitem__, name, value)
                    table[name] = copies[id(value)]
        for module in model.modules():  # the one torch op that writes a weight unannounced
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
                self.before_write(module.weight)

    def before_write(self, target: Tensor) -> None:
        for tensor, data in self._uncopied.pop(_memory_of(target), ()):
            if tensor.grad_fn is not None:
                self._unsure("it changes in place a tensor that is part of an autograd graph")
            if is_readable(data) and not data.is_meta:
                with subclass_ops():
                    self._copies.append((data, data.clone()))

    def _unsure(self, why: str) -> None:
        if self._strict:
            raise Unreplayable(f"we could not put the model back as it was: {why}")

    def _note_all(self, found: list[Any]) -> None:
        seen: dict[int, object] = {}
        while found:
            if type(value := found.pop()) not in ATOMS and id(value) not in seen:
                seen[id(value)] = value
                found += self._note(value)
            if len(seen) + len(found) > MAX_OBJECTS:
                self._unsure(f"it holds over {MAX_OBJECTS:,} objects")
                return

    def _note(self, value: Any) -> list[Any]:
        """Arranges for one object to be put back, and gives those that it holds."""
        kind, base = type(value), native_base(type(value))
        if issubclass(kind, Tensor):
            self._note_tensor(value)
        elif issubclass(kind, nn.Module):
            return [*self._note_class(kind), *self._note_attributes(value)]
        elif issubclass(kind, (*_CONSTANT, *_INERT, *_LOCKS)) or (
            base is not dict and f"{kind.__module__}.".startswith(_INERT_PACKAGES)
        ):
            return []
        elif any(isinstance(held, _LOCKS) for held in own_dict(value).values()):
            self._unsure(f"it holds a {kind.__name__}, which other threads may be using")
            return []
        else:
            return [*self._note_contents(value, base), *self._note_attributes(value)]
        return self._note_attributes(value)

    def _note_attributes(self, value: Any) -> list[Any]:
        if (slots := slot_values(value)) or hasattr(type(value), "__slots__"):
            self._undo.add(set_slots, value, slots)
        return [*slots.values(), own_dict(value) if type(value).__dictoffset__ else None]

    def _note_class(self, kind: type) -> list[Any]:
        """A module's class may hold a counter or a cache for all its instances."""
        found = []
        for owner in set(kind.__mro__) - self._classes:
            self._classes.add(owner)
            for name, value in vars(owner).items():
                if name[:2] != "__" and isinstance(value, (int, float, list, dict, set, Tensor)):
                    self._undo.add(_set_if_changed, owner, name, value)
                    found.append(value)
        return found

    def _note_contents(self, value: Any, base: Any) -> Iterable[Any]:
        add = self._undo.add
        if issubclass(base, dict):
            add(_refill_dict, value, base, items := dict(base.items(value)))
            return items.values()
        if base in (list, set, deque, bytearray, array.array):
            add(_refill, value, base, held := list(base.__iter__(value)))
            return held
        if issubclass(base, (tuple, frozenset)):
            return base.__iter__(value)
        if base is types.MethodType:
            return [value.__self__]
        if base is functools.partial:
            return [value.func, value.args, value.keywords]
        if base is types.MappingProxyType:
            return value.values()
        if base is torch.Generator:
            add(value.set_state, value.get_state())
        elif base is np.random.Generator:
            add(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif base is np.random.RandomState:
            add(value.set_state, value.get_state())
        elif base is native_base(random.Random):
            add(base.setstate, value, base.getstate(value))
        elif base is np.ndarray:
            return self._note_array(value)
        elif base not in (object, types.SimpleNamespace):
            self.iterator = value if hasattr(base, "__next__") else self.iterator
            self._unsure(f"it holds a {type(value).__name__}, whose state can't be saved")
        return ()

    def _note_array(self, value: np.ndarray) -> Iterable[Any]:
        if value.flags.writeable and self._fits(value.nbytes):
            self._undo.add(np.copyto, value, value.copy())
        elif value.flags.writeable:
            self._unsure(f"it holds over {MAX_COPIED_BYTES >> 20} MiB of arrays")
        return value.flat if value.dtype == object else ()

    def _note_tensor(self, tensor: Tensor) -> None:
        if is_lazy(tensor):
            return
        if not is_readable(tensor):
            self._unsure("the memory of one of its tensors has been freed, as by offloading")
        self._undo.add(_repoint, tensor, data := tensor.data, tensor.requires_grad)
        self._uncopied.setdefault(_memory_of(tensor), []).append((tensor, data))
        # Ops such as batch norm, and numpy, write to a tensor with no warning.
        unguarded = not (tensor.requires_grad or isinstance(tensor, nn.Parameter))
        memory, size = storage_of(tensor)
        if unguarded and memory and id(tensor) not in self._swapped and self._fits(size):
            self.before_write(tensor)

    def _fits(self, size: int) -> bool:
        fits = size <= self._room
        self._room -= size * fits
        return fits

    def _put_values_back(self) -> None:
        with subclass_ops():
            for data, before in reversed(self._copies):
                if is_readable(data) and not (storage_of(data)[0] and torch.equal(data, before)):
                    _distinct(data).copy_(_distinct(before, like=data))


def _can_swap(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and not (is_lazy(value) or value.requires_grad or isinstance(value, nn.Parameter))
        and encoded.encoding_of(value) is None
        and storage_of(value)[1] <= MAX_COPIED_BYTES
        and is_readable(value)
    )


def _memory_of(tensor: Tensor) -> int:
    return storage_of(tensor)[0] or id(tensor)


def _distinct(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Without the dimensions along which `like` is expanded, since those can't be written to."""
    like = tensor if like is None else like
    if not storage_of(like)[0] or all(like.stride()):
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in like.stride())]


def _repoint(tensor: Tensor, data: Tensor, required_grad: bool) -> None:
    if not required_grad and tensor.grad_fn is not None:  # an in-place op gave it a history
        (tensor if (base := base_of(tensor)) is None else base).detach_()
    if tensor.requires_grad != required_grad and tensor.is_leaf:
        tensor.requires_grad_(required_grad)
    if storage_of(data)[0] and not (
        storage_of(tensor)[0] == storage_of(data)[0]
        and (tensor.shape, tensor.stride()) == (data.shape, data.stride())
        and tensor.storage_offset() == data.storage_offset()
    ):
        tensor.data = data


def _set_if_changed(owner: type, name: str, value: Any) -> None:
    if vars(owner).get(name) is not value:
        setattr(owner, name, value)


def _refill(container: Any, base: Any, items: list[Any]) -> None:
    now = list(base.__iter__(container))
    if len(now) != len(items) or not all(map(is_, now, items)):
        if base is array.array:
            container[:] = array.array(container.typecode, items)
        else:
            base.clear(container)
            (base.update if base is set else base.extend)(container, items)


def _refill_dict(table: Any, base: Any, items: dict) -> None:
    if list(base.keys(table)) != list(items):
        base.clear(table)
    for key, item in items.items():
        if base.get(table, key, table) is not item:
            base.__setitem__(table, key, item)
