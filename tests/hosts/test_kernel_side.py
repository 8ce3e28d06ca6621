"""What Python does differently under Colab, VS Code and marimo, seen with stand-ins for them."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from IPython.core.events import EventManager, available_events
from torch import nn

from scalewidget import ScaleWidget, hosts
from scalewidget.data.records import Scalar
from scalewidget.data.run_data import RunData
from scalewidget.views import publisher, still
from scalewidget.views.feed import Feed
from tests.views.test_feed import decode, receive


@pytest.fixture
def shell(monkeypatch):
    shell = SimpleNamespace(events=EventManager(None, available_events), user_ns={}, kernel=None)
    monkeypatch.setattr(hosts, "ipython_shell", lambda: shell)
    return shell


@pytest.fixture
def clock(monkeypatch):
    """The publisher's clock, which moves only when it is set."""
    clock = SimpleNamespace(now=100.0, time=time.time, sleep=time.sleep, thread_time=time.time)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(publisher, "time", clock)
    return clock


class Page:
    """A run, and the losses that a page has of it if it hears only from the main thread."""

    def __init__(self):
        self.data, self.losses, self.updates = RunData(), {}, 0
        self.dropped, self.interrupt = threading.Event(), False
        self.publisher = publisher.MainThreadPublisher(Feed(self.data), self._hear, lambda _: None)
        self.publisher.snapshot()
        self.data.sinks.append(self.publisher)

    def _hear(self, _is_snapshot, update):
        if threading.current_thread() is not threading.main_thread():
            self.dropped.set()
        elif self.interrupt:
            self.interrupt = False
            raise KeyboardInterrupt
        else:
            self.updates += 1
            self.losses = receive(self.losses, update["frames"])

    def train(self, *steps):
        for step in steps:
            self.data.add(Scalar(step, "loss", step))


def test_in_colab_a_training_loop_is_sent_from_its_own_thread(colab, shell, monkeypatch):
    monkeypatch.setattr(still, "PAUSE", 0.01)
    model, steps, pictures = nn.Linear(4, 1), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def hear(change):
        if threading.current_thread() is threading.main_thread():
            steps.append(decode(change.new["frames"][-1])["step"])

    def publish(bundle, **_):
        pictures.append((threading.current_thread(), bundle.get("text/plain")))

    widget = ScaleWidget(model)
    widget.observe(hear, ["_snapshot", "_increment"])
    widget._still.display(SimpleNamespace(display_pub=SimpleNamespace(publish=publish)))
    done, deadline = 0, time.monotonic() + 60
    while len(set(steps)) < 8:
        assert time.monotonic() < deadline
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        done += 1
    shell.events.trigger("post_run_cell", None)
    assert steps[-1] == done
    assert [thread for thread, _ in pictures] == [threading.main_thread()] * 2
    assert f"step {done} " in pictures[-1][1]
    widget.close()
    assert shell.events.callbacks["post_run_cell"] == []


def test_every_part_of_a_slow_step_is_sent_at_once(clock):
    page = Page()
    for first in (1, 4, 7):
        clock.now += 2
        page.train(first, first + 1, first + 2)
        assert max(page.losses) == first + 2


def test_a_fast_loop_is_sent_five_times_a_second_and_its_end_after_the_cell(clock):
    page = Page()
    for step in range(1, 1001):
        clock.now += 0.004
        page.train(step)
    assert 20 <= page.updates <= 26
    assert not page.dropped.wait(0.5)
    page.publisher.flush()
    assert page.losses == {step: step for step in range(1, 1001)}


@pytest.mark.parametrize("then", ["a step", "the cell's end"])
def test_what_another_thread_sent_is_sent_again(clock, then):
    page = Page()
    threading.Thread(target=page.train, args=(1, 2, 3)).start()
    assert page.dropped.wait(30)
    with page.publisher._sending:
        assert page.losses == {}
    page.train(4) if then == "a step" else page.publisher.flush()
    assert {1, 2, 3} <= page.losses.keys()
    page.publisher.close()


def test_ctrl_c_during_an_update_loses_nothing(clock):
    page = Page()
    for step in range(1, 21):
        page.train(step)
    clock.now += 0.2
    page.interrupt = True
    with pytest.raises(KeyboardInterrupt):
        page.train(21)
    clock.now += 0.2
    page.train(22)
    assert page.losses.keys() == set(range(1, 23))


def test_in_vs_code_each_dashboard_brings_its_own_files_and_takes_them_away(shell):
    shared = ScaleWidget(nn.Linear(2, 2))
    shell.user_ns["__vsc_ipynb_file__"] = "notebook.ipynb"
    first, second = ScaleWidget(nn.Linear(2, 2)), ScaleWidget(nn.Linear(2, 2))
    assert len({each.get_state()["_assets"] for each in (shared, first, second)}) == 3
    assert first._digest == second._digest
    first.close()
    shared.close()
    assert [each._assets.comm is None for each in (shared, first, second)] == [False, True, False]
    second.close()


def test_a_marimo_without_its_private_hooks_still_tells_of_the_first_cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "marimo", SimpleNamespace(running_in_notebook=lambda: True))
    monkeypatch.setitem(sys.modules, "marimo._runtime.context", SimpleNamespace())
    heard = []

    async def cell():
        hosts.after_each_cell(lambda: heard.append("wanted"))
        hosts.after_each_cell(lambda: heard.append("stopped"))()
        assert heard == []

    with ThreadPoolExecutor() as pool:  # Playwright may have a loop running on this thread
        pool.submit(asyncio.run, cell()).result()
    assert heard == ["wanted"]
