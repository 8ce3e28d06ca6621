"""Writes a job, has a worker run it, and reads the result. None means that there is no kernel."""

from __future__ import annotations

import struct
from array import array

import numpy as np
from numpy.typing import NDArray

from ....data.stats import Stats
from ...bins import DOUBLE, SINGLE
from ...memory import Span
from . import jobs, threads
from .compiler import compiled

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


class RepeatedNorms:
    """A norms job for tensors of given sizes and kinds, set up once and run at every step."""

    def __init__(self, numels: list[int], kinds: list[int]) -> None:
        self.shape = numels, kinds
        self._worker, self._numel = compiled("norms_worker"), sum(numels)
        entries = [word for pair in zip(numels, kinds, strict=True) for word in (0, *pair, 0)]
        self._blank, start = _norms_job(entries)
        self._job = self._blank[:]
        self._address = self._job.buffer_info()[0]
        self._addresses = slice(jobs.ENTRIES, start, jobs.ENTRY)
        self._results = np.frombuffer(self._job, np.float64, len(numels), 8 * start)

    def __call__(self, addresses: list[int]) -> NDArray[np.float64] | None:
        if self._worker is None:
            return None
        self._job[:] = self._blank
        self._job[self._addresses] = array("q", addresses)
        threads.run(self._worker, self._address, self._numel)
        return self._results.copy()


def _norms_job(entries: list[int]) -> tuple[array[int], int]:
    """The job, and where its results start."""
    count, numel = len(entries) // jobs.ENTRY, sum(entries[1 :: jobs.ENTRY])
    job = array("q", (0, 0, count, *entries))
    start = len(job)
    job.frombytes(bytes(8 * (2 * count + numel // jobs.PIECE)))
    return job, start


def norms(entries: list[int]) -> NDArray[np.float64] | None:
    """`entries` has, for each tensor, its span and then the address of one to subtract, or 0."""
    worker = compiled("norms_worker")
    if worker is None:
        return None
    job, start = _norms_job(entries)
    threads.run(worker, job.buffer_info()[0], sum(entries[1 :: jobs.ENTRY]))
    return np.frombuffer(job[start : start + len(entries) // jobs.ENTRY])
