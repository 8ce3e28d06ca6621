"""The step machine from lists of events: first with no model, then with real instruments."""

import gc
import random
import weakref
from contextlib import suppress
from itertools import count
from typing import get_args

import pytest
import torch

from scalewidget import Tracker
from scalewidget.capture.loop.instrument import Instrument
from scalewidget.capture.loop.machine import HOOKS, Machine
from scalewidget.capture.loop.phases import RESTING, TRANSITIONS, Event
from scalewidget.capture.loop.step import Backward, Pass, Update
from scalewidget.data.layout import Layout

from .truth import batch, mlp, series, train

LAYOUT, OPTIMIZERS = Layout(("w",)), (object(), object())


class Diary:
    """Subscribes to every hook, and raises at the `fail_at`-th call."""

    def __init__(self, fail_at=None):
        self.heard, self._calls, self._fail_at = [], count(), fail_at

    def __getattr__(self, hook):
        def hear(step, *_):
            self.heard.append((hook, step.number))
            if hook != "reset" and next(self._calls) == self._fail_at:
                raise KeyboardInterrupt

        return hear

    def steps(self, hook):
        return [number for heard, number in self.heard if heard == hook]


def send(machine, event, optimizer=0):
    pass_ = Pass(machine.coming, None, "", event != "evaluated", 0)
    update = Update(LAYOUT, [], OPTIMIZERS[optimizer])
    facts = {
        **dict.fromkeys(("call", "return", "evaluated"), (pass_, None)),
        **dict.fromkeys(("update", "update_in_backward"), (update,)),
        "backward": (Backward([], LAYOUT, []),),
        "output_gradient": (pass_, 0, None),
        "manual_step": (Update(LAYOUT, []),),
        "reduced": ([], None),
    }
    machine.send(event, *facts.get(event, ()))


def after(events):
    diary, phases = Diary(), []
    machine = Machine([diary])
    for word in events.split():
        send(machine, word.rstrip("2"), word.endswith("2"))
        phases.append(machine.phase)
    return diary, " ".join(phases)


def test_a_usual_step():
    diary, phases = after("call return backward output_gradient reached update updated")
    assert phases == "forward loss backward backward gradients update idle"
    assert [hook for hook, _ in diary.heard] == [
        *("pass_began", "pass_ended", "backward_began", "output_reached", "backward_ended"),
        *("gradients_received", "passes_closing", "passes_closed", "before_update"),
        *("after_update", "step_ended", "step_changed"),
    ]


@pytest.mark.parametrize(
    ("events", "ended", "backwards"),
    [
        ("backward reached backward reached update updated", [1], [1, 1]),
        ("backward reached update updated update2 updated", [1], [1]),
        ("backward reached update updated update updated", [1, 2], [1]),
        ("backward reached update updated backward reached update2 updated", [1, 2], [1, 2]),
        ("backward missed update updated backward missed update2 updated", [1], []),
        ("backward reached update call return backward reached updated", [1], [1]),
        ("backward update_in_backward reached backward update_in_backward reached", [1, 2], [1, 2]),
        ("call backward reached update updated evaluated", [1], [1]),
        ("backward reached manual_step manual_step", [1, 2], [1]),
        ("backward reached update updated manual_step", [1], [1]),
    ],
)
def test_which_events_make_a_step(events, ended, backwards):
    diary, phases = after(events)
    assert (diary.steps("step_ended"), diary.steps("backward_ended")) == (ended, backwards)
    assert phases.endswith("idle")


def test_every_event_has_a_transition_and_every_hook_a_default():
    assert set(TRANSITIONS) == set(get_args(Event))
    assert set(HOOKS) <= set(vars(Instrument))


@pytest.mark.parametrize("seed", range(4))
def test_any_events_with_an_exception_anywhere_end_idle(seed):
    dice, failures = random.Random(seed), 0
    for _ in range(500):
        diary = Diary(fail_at=dice.randrange(40))
        machine = Machine([diary])
        for event in dice.choices(list(TRANSITIONS), k=60):
            resets = len(diary.steps("reset"))
            try:
                send(machine, event, dice.randrange(2))
            except KeyboardInterrupt:
                failures += 1
                assert (machine.phase, machine.backward, machine.update) == ("idle", None, None)
                assert len(diary.steps("reset")) == resets + 1
        while machine.phase not in RESTING:
            closing = {"forward": "return", "backward": "reached", "update": "updated"}
            with suppress(KeyboardInterrupt):
                send(machine, closing[machine.phase])
        ended = diary.steps("step_ended")
        assert ended == sorted(set(ended))
        with suppress(KeyboardInterrupt):
            for event in ("backward", "reached", "update", "updated"):
                send(machine, event)
        assert machine.phase == "idle"
    assert failures > 300


class Trip(BaseException):
    pass


@pytest.mark.parametrize("every", [1, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_a_random_loop_with_exceptions_leaves_no_mode_hook_or_tensor(seed, every):
    """Exceptions come from the model, its gradient hooks, the optimizer and each of our hooks."""
    dice, model, made = random.Random(seed), mlp(), []
    optimizer, tracker = torch.optim.SGD(model.parameters(), lr=0.01), Tracker(model, every=every)
    machine, risk = tracker._session.machine, 0.0

    def trip(*_):
        if dice.random() < risk:
            raise Trip

    model[1].register_forward_hook(trip)
    model[0].weight.register_hook(trip)
    optimizer.register_step_pre_hook(trip)
    for hook in set(HOOKS) - {"reset"}:
        machine._hooks[hook].insert(dice.randint(0, len(machine._hooks[hook])), trip)
    leaf, losses = torch.randn(6, 8, requires_grad=True), []

    def forward():
        x = torch.randn(2**14, 8) if dice.random() < 0.1 else batch()[0]  # borrowed, or copied
        output = model(leaf if dice.random() < 0.2 else x)
        made.extend(weakref.ref(t.untyped_storage()) for t in (x, output))
        losses.append(output.square().mean())

    def evaluate():
        with torch.no_grad():
            model(batch()[0])

    def backward():
        losses and losses.pop(dice.randrange(len(losses))).backward()

    def update():
        losses.clear()
        optimizer.step()

    def captured():
        with tracker.capture():
            forward()

    actions = [forward, forward, evaluate, backward, backward, update, captured, losses.clear]
    for _ in range(25):
        risk = 0.04
        for action in dice.choices([*actions, optimizer.zero_grad], k=12):
            with suppress(Trip):
                action()
        risk = 0
        losses.clear()
        expected = train(model, 1, optimizer)
        assert machine.phase == "idle"
        assert torch._C._len_torch_function_stack() == 0
        assert not leaf._backward_hooks
        if any(ref() is not None for ref in made):
            gc.collect()  # a traceback's frames hold one another
        assert not any(ref() is not None for ref in made)
        assert list(series(tracker.run, "loss").values())[-1:] == pytest.approx(expected)
