"""Starts real ranks on this machine, over gloo."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def run_ranks(job, count, path, *arguments, timeout=400):
    """Runs the module `job` on each rank, with the folder `path` as its first argument."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", "-m", job.__name__, path),
        *arguments,
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    assert "Tracking stopped" not in done.stderr
    return path
