"""Runs a job on torch's own OpenMP threads.

Those threads spin for a while after each op, so a pool of ours would fight them for the cores.
Borrowing them changes no setting. Where torch has no OpenMP runtime that
offers the GNU entry point, jobs run on the calling thread.
"""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

import torch

from ....torch_api.tensors import native_library_path

#: Below this many elements, waking the other threads costs more than they save.
_WORTH_SHARING = 1 << 18
_SOFT_PAUSE = 1
_FIRST_PROCESS = os.getpid()


def prepare() -> None:
    """Call before measuring, since a torch op of ours can start the threads too."""
    _openmp_parallel()


def run(worker: Any, job_address: int, numel: int) -> None:
    """Returns when the job is finished. Big ones release the GIL meanwhile."""
    # A forked child may have a list of threads that it lacks: see `_openmp_parallel`.
    if numel >= _WORTH_SHARING and os.getpid() == _FIRST_PROCESS:
        threads, parallel = torch.get_num_threads(), _openmp_parallel()
        if threads > 1 and parallel is not None:
            # Always the whole team: for a smaller one, OpenMP would end the spare threads.
            parallel(worker.address, job_address, threads, 0)
            return
    _plain_call(worker.address, numel < _WORTH_SHARING)(job_address)


@functools.cache
def _plain_call(address: int, keep_gil: bool) -> Any:
    """A small job is over sooner than the GIL could be won back."""
    return (ctypes.PYFUNCTYPE if keep_gil else ctypes.CFUNCTYPE)(None, ctypes.c_void_p)(address)


@functools.cache
def _openmp_parallel() -> Any:
    if not torch.backends.openmp.is_available():
        return None
    try:  # searching through torch's library finds the very runtime that it is linked to
        runtime = ctypes.CDLL(native_library_path())
        parallel, pause = runtime.GOMP_parallel, runtime.omp_pause_resource_all
    except (OSError, AttributeError):
        return None
    if hasattr(os, "register_at_fork"):
        # A forked child inherits OpenMP's list of threads but not the threads, and hangs in its
        # first large op. We may be what started them, so they end before a fork. They start again
        # when they are next needed.
        os.register_at_fork(before=functools.partial(pause, _SOFT_PAUSE))
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel
