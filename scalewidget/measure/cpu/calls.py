"""Writes a job, has a worker run it, and reads the result. None means that there is no kernel."""

from __future__ import annotations

import struct
from array import array

import numpy as np
from numpy.typing import NDArray

from ...data.stats import Stats
from ..bins import DOUBLE, SINGLE
from ..spans import Span
from . import jobs, threads
from .compiler import compiled

#: The entry for a tensor that the kernel is to skip.
EMPTY_ENTRY = (0, 0, jobs.FLOAT32, 0)

_FORMS = [(form, form.bins) for form in (SINGLE, DOUBLE)]
_MOMENTS = struct.Struct("6d")


def stats(span: Span) -> Stats | None:
    address, numel, kind = span
    form, bin_count = _FORMS[kind == jobs.FLOAT64]
    worker = compiled("stats_worker", form.bits)
    if worker is None:
        return None
    end = jobs.BINS + bin_count
    job = array("q", (0, 0, address, numel, kind))
    job.frombytes(bytes(8 * (end + (numel // jobs.BLOCK + 1) * jobs.ROW - len(job))))
    threads.run(worker, job.buffer_info()[0], numel)

    counts = numel, job[jobs.BINS], job[end - 1], job[end - 2]
    first = job[jobs.FIRST_BIN]
    if not first:
        return Stats(*counts, 0.0, 0.0, 0.0, 0.0, 0.0) if job[jobs.BINS] else Stats(*counts)
    used = np.frombuffer(job, np.int64, job[jobs.LAST_BIN] + 1 - first, 8 * (jobs.BINS + first))
    moments: tuple[float, float, float, float, float, float]
    moments = _MOMENTS.unpack_from(job, 8 * jobs.MOMENTS)
    return Stats(*counts, *moments, form.exponent_of(first), used.copy())


def norms(entries: list[int]) -> NDArray[np.float64] | None:
    """`entries` has, for each tensor, its span and then the address of one to subtract, or 0."""
    worker = compiled("norms_worker")
    if worker is None:
        return None
    count, numel = len(entries) // jobs.ENTRY, sum(entries[1 :: jobs.ENTRY])
    job = array("q", (0, 0, count, *entries))
    start = len(job)
    job.frombytes(bytes(8 * (2 * count + numel // jobs.PIECE)))
    threads.run(worker, job.buffer_info()[0], numel)
    return np.frombuffer(job[start : start + count])
