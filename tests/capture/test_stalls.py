"""Loops in which backward passes go by and no step is seen."""

import copy

import pytest
import torch

from scalewidget import Tracker
from scalewidget.capture.loop.stalls import KEY, PATIENCE

from .truth import batch, mlp, rows_of, series, train


def _backward(model, times):
    for _ in range(times):
        model(batch()[0]).square().mean().backward()


def _notice(tracker):
    """As a dashboard has it in the middle of a cell, when nothing asks for the run."""
    return tracker._data.notices.get(KEY, "")


@pytest.mark.parametrize("clears", [True, False])
def test_an_optimizer_of_master_copies_gets_a_notice_that_says_what_to_call(clears):
    tracker = Tracker(model := mlp())
    masters = torch.optim.SGD([p.detach().clone() for p in model.parameters()], 0.1)
    for _ in range(PATIENCE):
        assert not _notice(tracker)
        _backward(model, 1)
        masters.step()
        if clears:
            model.zero_grad()
    assert "call .step()" in _notice(tracker)
    with pytest.warns(Warning, match=r"call \.step\(\)") as warned:
        rows = [rows_of(tracker.run) for _ in range(2)]
    assert ("0.weight", "bwd") in rows[1].index
    assert len(warned) == 1
    tracker.step()
    assert not _notice(tracker)


@pytest.mark.parametrize(("passes", "told"), [(1, False), (2, True)])
def test_a_short_loop_gets_it_when_the_run_is_read(passes, told):
    tracker = Tracker(model := mlp())
    _backward(model, passes)
    assert series(tracker.run, "loss") == {}
    assert ("call .step()" in _notice(tracker)) == told


def test_training_a_copy_gets_a_notice_until_the_model_itself_trains():
    tracker = Tracker(model := mlp())
    train(copy.deepcopy(model), PATIENCE)
    assert "none has reached this model" in _notice(tracker)
    train(model, 1)
    train(copy.deepcopy(model), 4 * PATIENCE)
    assert not _notice(tracker)


def test_long_accumulation_is_doubted_only_before_its_first_step():
    tracker = Tracker(model := mlp(), every=100)
    optimizer, notices = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(3):
        _backward(model, 2 * PATIENCE)
        notices.append(bool(_notice(tracker)))
        optimizer.step()
        optimizer.zero_grad()
        assert not _notice(tracker)
    assert notices == [True, False, False]


def test_steps_that_stop_being_seen():
    tracker = Tracker(model := mlp())
    train(model, 3)
    _backward(model, 2 * PATIENCE)
    assert "since step 3" in _notice(tracker)
