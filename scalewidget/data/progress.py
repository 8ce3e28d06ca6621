"""A line that counts the seconds while something slow loads, and stays silent when it is quick.

It is written from a thread because the slow parts (importing `datasets`, asking the hub) block in
one call and report nothing.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

INTERVAL_SECONDS = 1.0


@contextmanager
def progress(label: str) -> Iterator[None]:
    done = threading.Event()
    start = time.monotonic()

    def tick() -> None:
        line = ""
        while not done.wait(INTERVAL_SECONDS):
            line = f"{label}… {time.monotonic() - start:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(file=sys.stderr, flush=True)

    thread = threading.Thread(target=tick, name="scalewidget-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
