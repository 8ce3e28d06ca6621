"""Holds results on their devices, then brings them all to the host with one copy per device."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..torch_api.unseen import plain_ops
from .results import Pending

T = TypeVar("T")
_READY = Pending(True)


class Parcel(Generic[T]):
    """A small int32 vector of our own on some device, and how to read it on the host."""

    __slots__ = ("read", "stream", "words")

    def __init__(self, words: Tensor, read: Callable[[NDArray[np.int32]], T]) -> None:
        self.words = words
        self.read = read
        self.stream = torch.cuda.current_stream(words.device) if words.is_cuda else None


class Transfers:
    """Any thread may add to it, also while another one resolves."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Pending[Any], Sequence[Any], Callable[..., Any]]] = deque()
        self._resolving = threading.RLock()

    def combine(self, parts: Sequence[Any], finish: Callable[[list[Any]], T]) -> Pending[T]:
        """`finish(parts)`, with each `Parcel` replaced by its content. At once if there is none."""
        if not any(isinstance(part, Parcel) for part in parts):
            return Pending(finish(list(parts)))
        return self._later(parts, finish)

    def marker(self) -> Pending[bool]:
        """Is ready once all that has been asked for so far is."""
        return self._later((), lambda _: True) if self._waiting else _READY

    def _later(self, parts: Sequence[Any], finish: Callable[[list[Any]], T]) -> Pending[T]:
        pending: Pending[T] = Pending()
        self._waiting.append((pending, parts, finish))
        return pending

    def resolve(self) -> None:
        if not self._waiting:
            return
        with self._resolving:
            batch = self._waiting.copy()
            parcels = [part for _, parts, _ in batch for part in parts if isinstance(part, Parcel)]
            if (
                any(p.stream is not None for p in parcels)
                and torch.cuda.is_current_stream_capturing()
            ):
                return  # a copy to the host would wreck the CUDA graph that is being recorded
            contents = _fetch(parcels)
            # An entry leaves only once it is ready, so that an interrupt loses nothing.
            for pending, parts, finish in batch:
                pending.set(finish([contents[p] if isinstance(p, Parcel) else p for p in parts]))
                self._waiting.popleft()


def _fetch(parcels: list[Parcel[Any]]) -> dict[Parcel[Any], Any]:
    by_device = defaultdict(list)
    contents = {}
    with plain_ops():
        for parcel in parcels:
            by_device[parcel.words.device].append(parcel)
        for device, group in by_device.items():
            for stream in {parcel.stream for parcel in group}:
                if stream is not None:  # orders the streams on the device; the host goes on
                    torch.cuda.current_stream(device).wait_stream(stream)
            words = torch.cat([parcel.words for parcel in group]).cpu().numpy()
            start = 0
            for parcel in group:
                end = start + parcel.words.numel()
                contents[parcel] = parcel.read(words[start:end])
                start = end
    return contents
