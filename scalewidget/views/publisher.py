"""Sends a run's changes to a view from a background thread, a few times a second.

Training only sets a flag. The thread lives while changes keep coming, so the last step arrives
even when the loop has ended and the cell goes on. `MainThreadPublisher` is for hosts where
that thread's messages may be lost.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from .feed import Feed, Feeds

#: Seconds between updates: at least this, and enough to keep their cost to `CPU_SHARE`.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.2, 1.0
CPU_SHARE = 0.02
#: A view that opens during a busy cell gets only the snapshot and the latest increment, so the
#: snapshot is renewed: often at first, then at most at this many bytes a second.
SNAPSHOT_RATE = 200_000
#: The pauses that a `MainThreadPublisher` can save up, and so the updates that it sends in a row.
BURST = 5
#: Seconds for which its main thread must have added nothing before the background thread sends.
SILENCE = 2.0

#: Takes whether it is a snapshot, and {"seq": …, "time": the clock at sending, "frames": […]}.
Send = Callable[[bool, dict], None]


class Publisher:
    def __init__(
        self,
        feed: Feed | Feeds,
        send: Send,
        charge: Callable[[float], None],
        poke: Callable[[], None] = lambda: None,
    ) -> None:
        """`charge` is told the CPU seconds that each background update took.

        An error is raised by the next `add`, so that the run drops this sink with its one warning.
        `poke` is called to bring that about at once.
        """
        self._feed, self._send, self._charge = feed, send, charge
        self._poke = poke
        self._errors: list[Exception] = []
        self._sending = threading.RLock()
        #: Held by the background thread. The training thread takes no lock that Ctrl-C could leak.
        self._working = threading.Lock()
        self._changed = self._closed = False
        self._seq = 0
        self._snapshot_bytes = self._increment_bytes = 0
        self._snapshot_due = 0.0
        self._snapshot_pause = 2 * SHORTEST_PAUSE

    def add(self, _records: object) -> None:
        """As a `Sink`, it notes only that there is something to send."""
        if self._errors:
            raise self._errors.pop()
        self._changed = True
        if not self._working.locked() and not self._closed:
            threading.Thread(target=self._work, name="scalewidget", daemon=True).start()

    def flush(self) -> None:
        """Makes the snapshot current, if it isn't."""
        with self._sending:
            if not self._closed and (self._changed or self._increment_bytes):
                self._try(self.snapshot)

    def snapshot(self) -> None:
        with self._sending:
            self._changed = False
            self._snapshot_bytes = self._publish(True, self._feed.snapshot())
            self._increment_bytes = 0
            pause = min(self._snapshot_pause, max(self._snapshot_bytes / SNAPSHOT_RATE, 5.0))
            self._snapshot_due, self._snapshot_pause = time.monotonic() + pause, 2 * pause

    def close(self) -> None:
        self._closed = True

    def _try(self, send: Callable[[], None]) -> None:
        try:
            send()
        except Exception as error:
            self._closed = True
            self._errors.append(error)
            self._poke()

    def _update(self) -> None:
        with self._sending:
            # Renewing it when the increments outgrow it also bounds the browser's memory.
            outgrown = self._increment_bytes > max(self._snapshot_bytes, 500_000)
            if outgrown or time.monotonic() > self._snapshot_due:
                self.snapshot()
            else:
                self._changed = False
                self._increment_bytes += self._publish(False, self._feed.increment())

    def _publish(self, is_snapshot: bool, frames: list[bytes]) -> int:
        if frames and not self._closed:
            self._seq += 1
            self._send(is_snapshot, {"seq": self._seq, "time": time.time(), "frames": frames})
        return sum(map(len, frames))

    def _work(self) -> None:
        # `_changed` is read again after the release, for a change that came just before it.
        while self._changed and not self._closed and self._working.acquire(blocking=False):
            try:
                self._send_until_quiet()
            finally:
                self._working.release()

    def _send_until_quiet(self) -> None:
        pause = SHORTEST_PAUSE
        while True:
            time.sleep(pause)
            if self._closed or not self._changed:
                return
            start = time.thread_time()
            self._try(self._update)
            cost = time.thread_time() - start
            self._charge(cost)
            pause = _pause_after(cost)


class MainThreadPublisher(Publisher):
    """Sends from the main thread as training adds records, and after each cell.

    A slow step's records come in a few parts, and each is sent at once. A fast loop's are sent a
    few times a second. The background thread sends only what is left when the main thread has
    gone quiet, or a folder that is followed. That may be lost, so a snapshot comes next.
    """

    _due = _last_added = -math.inf
    #: Whether the browser may have missed an update.
    _in_doubt = False

    def add(self, records: object) -> None:
        super().add(records)
        if not _on_main_thread():
            return
        due = self._due
        self._last_added = start = time.monotonic()
        if start < due or self._closed:
            return
        try:
            self._due = math.inf  # an update may itself add a notice to the run
            self._try(self.snapshot if self._in_doubt else self._update)
        except KeyboardInterrupt:
            self._in_doubt = True  # the feed may have moved past frames that were never sent
            raise
        finally:
            pause = _pause_after(time.monotonic() - start)
            self._due = max(due, start - (BURST - 1) * pause) + pause

    def flush(self) -> None:
        self._changed |= self._in_doubt
        super().flush()

    def _update(self) -> None:
        if _on_main_thread() or time.monotonic() > self._last_added + SILENCE:
            super()._update()

    def _publish(self, is_snapshot: bool, frames: list[bytes]) -> int:
        size = super()._publish(is_snapshot, frames)
        self._in_doubt = not _on_main_thread() or (self._in_doubt and not is_snapshot)
        return size


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _pause_after(cost: float) -> float:
    return min(max(cost / CPU_SHARE, SHORTEST_PAUSE), LONGEST_PAUSE)
