"""One tool training one model, in an interpreter of its own, told what to do by lines of JSON.

`multiprocessing` would not do: torchlens refuses to run in its children.
"""

from __future__ import annotations

import gc
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from typing import Any

import torch

from . import workloads
from .harness import timed
from .peer_tools import set_up


class ToolError(Exception):
    pass


class Process:
    """Starts loading at once. `ask` calls a method of its `_Trainee`."""

    def __init__(self, tool: str, workload: str, *sizes: int) -> None:
        code = f"from {__name__} import serve; serve{(tool, workload, *sizes)!r}"
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        quiet = os.environ | {
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }
        self._child = subprocess.Popen([sys.executable, "-c", code], text=True, env=quiet, **pipes)

    def ask(self, *request: Any) -> float:
        try:
            print(json.dumps(request), file=self._child.stdin, flush=True)
            result, error = json.loads(self._child.stdout.readline())
        except (OSError, ValueError):
            error = f"its process ended with status {self._child.wait()}"
        if error:
            raise ToolError(error)
        return result

    def close(self) -> None:
        self._child.communicate()


class _Trainee:
    def __init__(self, tool: str, workload: workloads.Workload, folder: str) -> None:
        self._arguments = tool, workload, folder

    def ready(self) -> float:
        return 0

    def start(self) -> float:
        """The seconds to import the tool, attach it and run a first step."""
        start = time.perf_counter()
        self._tracked = set_up(*self._arguments)
        self._tracked.step()
        seconds = time.perf_counter() - start
        gc.collect()  # what the imports left is no part of a step
        return seconds

    def train(self, steps: int) -> float:
        seconds = timed(self._tracked.step, calls=steps)()
        time.sleep(0.01)  # until this process's OpenMP threads have stopped spinning
        return seconds

    def gradients(self) -> float:
        return self._tracked.gradients()

    def peak_megabytes(self) -> float:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def serve(tool: str, workload: str, *sizes: int) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a tool prints must not be taken for a reply
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if workload == "mlp":  # its turns are shorter than the wait for an idle process's threads
        torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        trainee = _Trainee(tool, getattr(workloads, workload)(*sizes), folder)
        for line in sys.stdin:
            method, *args = json.loads(line)
            try:
                reply = getattr(trainee, method)(*args), ""
            except Exception as error:
                reply = None, " ".join(f"{type(error).__name__}: {error}".split())[:400]
            print(json.dumps(reply), file=replies, flush=True)
