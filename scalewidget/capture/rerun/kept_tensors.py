"""Puts back the values of the tensors that a pass of our own may write to.

Small ones are copied in advance, since batch norm, numpy and gradient hooks write with no warning.
The rest are copied when an op is about to write to them. Copies are of whole storages, byte for
byte, so that no dtype, layout or NaN matters.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...measure.adapters import is_readable
from ...torch_api.patches import around
from ...torch_api.tensors import base_of, storage_of, version_of
from ...torch_api.undo import Undo
from ...torch_api.unseen import subclass_ops

#: What is copied in advance, in all.
MAX_COPIED_BYTES = 64 * 2**20


class KeptTensors:
    def __init__(self, undo: Undo, unsure: Callable[[str], None]) -> None:
        self._undo, self._unsure = undo, unsure
        #: By their memory, the tensors that have not been copied: each with its data and version.
        self._uncopied: dict[int, list[tuple[Tensor, Tensor, int | None]]] = {}
        self._storages: list[tuple[UntypedStorage, Tensor]] = []
        self._others: list[tuple[Tensor, Tensor]] = []
        #: Whether one was written to before it had been copied.
        self.spoilt = False
        undo.add(self._put_back)

    def note(self, tensor: Tensor) -> None:
        self._undo.add(_repoint, tensor, data := tensor.data, tensor.requires_grad)
        entry = tensor, data, version_of(tensor)
        self._uncopied.setdefault(_memory_of(tensor), []).append(entry)

    def copy_small_ones(self) -> None:
        """Weights that train come last, as they are the least likely to be written to."""
        room, firsts = MAX_COPIED_BYTES, (same[0][0] for same in self._uncopied.values())
        for tensor in sorted(firsts, key=lambda t: (t.requires_grad, storage_of(t)[1])):
            memory, size = storage_of(tensor)
            if memory and size <= room and tensor.grad_fn is None:
                room -= size
                self.before_write(tensor)
        # Offloading frees a storage with no op.
        self._undo.add(around(UntypedStorage, "resize_", self._resize).retire)

    def before_write(self, target: Tensor) -> None:
        if not (same := self._uncopied.pop(_memory_of(target), None)):
            return
        if any(tensor.grad_fn is not None for tensor, _, _ in same):
            self._unsure("it changes in place a tensor that is part of an autograd graph")
        data = same[0][1]
        with subclass_ops():
            if data.is_meta:
                return
            if not storage_of(data)[0]:
                self._others += [(data, data.clone())] if is_readable(data) else []
            elif is_readable(whole := _bytes_of(data.untyped_storage())):
                self._storages.append((data.untyped_storage(), whole.clone()))

    def _resize(self, resize: Callable, storage: UntypedStorage, size: int) -> Any:
        with subclass_ops():
            self.before_write(_bytes_of(storage))
        return resize(storage, size)

    def _put_back(self) -> None:
        left = (entry for same in self._uncopied.values() for entry in same)
        self.spoilt = any(version_of(tensor) != version for tensor, _, version in left)
        with subclass_ops():
            for storage, before in self._storages:
                if storage.nbytes() != len(before):
                    storage.resize_(len(before))
                if not torch.equal(now := _bytes_of(storage), before):  # it may be read-only
                    now.copy_(before)
            for data, before in self._others:
                data.copy_(before)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _memory_of(tensor: Tensor) -> int:
    return storage_of(tensor)[0] or id(tensor)


def _repoint(tensor: Tensor, data: Tensor, required_grad: bool) -> None:
    if not required_grad and tensor.grad_fn is not None:  # an in-place op gave it a history
        (tensor if (base := base_of(tensor)) is None else base).detach_()
    if tensor.requires_grad != required_grad and tensor.is_leaf:
        tensor.requires_grad_(required_grad)
    if storage_of(data)[0] and _place(tensor) != _place(data):
        tensor.data = data


def _place(tensor: Tensor) -> tuple:
    return storage_of(tensor)[0], tensor.shape, tensor.stride(), tensor.storage_offset()
