"""Reads a stored run again, on a thread, for as long as someone is watching it."""

from __future__ import annotations

import threading
from dataclasses import replace

from ..data.records import Notice
from .allowance import TooCostly
from .stored import StoredRun

POLL_SECONDS = 0.5


class Follower:
    def __init__(self, stored: StoredRun) -> None:
        self._stored = stored
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._work, name="scalewidget-follow", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        data = self._stored.data
        data.add(replace(data.status, state="stored"))

    def _work(self) -> None:
        """A network file system can fail, or show a half-written file, and recover."""
        data, failures = self._stored.data, 0
        while not self._stopped.wait(POLL_SECONDS * min(2**failures, 20)):
            try:
                self._stored.refresh()
                trouble, failures = "", 0
            except TooCostly as error:  # a part was skipped, so what comes later would mislead
                data.add(Notice("follow", str(error)))
                return
            except (OSError, ValueError) as error:
                trouble, failures = f"The run can't be read any further. {error}", failures + 1
            if trouble != data.notices.get("follow", ""):
                data.add(Notice("follow", trouble))
