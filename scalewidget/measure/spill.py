"""A nameless temporary file that holds CPU chunks until they are read back."""

from __future__ import annotations

import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

import torch
from torch import Tensor

from ..torch_api.tensors import address_of


class Spill:
    """Takes up to `limit` bytes, and never more than half of the disk's free space."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._file: IO[bytes] | None = None

    def write(self, chunks: Iterable[Tensor], nbytes: int) -> int | None:
        """Stores flat chunks of `nbytes` in all. Gives their offset, or None if they don't fit."""
        try:
            if self._file is None and nbytes <= self._room:
                folder = _folder()
                self._room = min(self._room, shutil.disk_usage(folder).free // 2)
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            if self._file is None or nbytes > self._room:
                return None
            offset = self._file.tell()
            for chunk in chunks:
                self._file.write(_memory(chunk))
            self._file.flush()
        except OSError:
            self._room = -1
            return None
        self._room -= nbytes
        return offset

    def read(self, offset: int, like: Tensor) -> Tensor:
        """The chunk at `offset`. Raises OSError if it is not all there."""
        chunk = torch.empty_like(like)
        assert self._file is not None
        self._file.seek(offset)
        if self._file.readinto(_memory(chunk)) != chunk.nbytes:  # type: ignore[attr-defined]
            raise OSError("The temporary file was cut short.")
        return chunk

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # it flushes, which fails again on a full disk
                self._file.close()


def _folder() -> str:
    # /tmp is memory on many systems, which would defeat the purpose.
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()


def _memory(chunk: Tensor) -> memoryview:
    return memoryview((ctypes.c_char * chunk.nbytes).from_address(address_of(chunk)))
