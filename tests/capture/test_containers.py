"""Batches, outputs and model state in every kind of container: tracking changes none of them."""

import array
import dataclasses
import itertools
import random
import threading
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Mapping, MutableMapping
from contextlib import nullcontext
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from scalewidget import Tracker

from .truth import Fn, assert_identical, batch, close, mlp, rows_of, series, state_of

Named = namedtuple("Named", "item")


class Fields(MutableMapping):
    """A shallow copy shares `fields`. It counts its reads, so that ours would show."""

    def __init__(self, **fields):
        self.fields, self.reads = fields, [0]

    def __getitem__(self, key):
        self.reads[0] += 1
        return self.fields[key]

    def __setitem__(self, key, value):
        self.fields[key] = value

    def __delitem__(self, key):
        del self.fields[key]

    def __iter__(self):
        raise NotImplementedError

    def __len__(self):
        return len(self.fields)


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Stack(list):
    def __init__(self, only, *, name):
        super().__init__([only])
        self.name = name


class Attributes(dict):
    __getattr__ = dict.__getitem__  # so `hasattr` raises KeyError


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    item: object


class Slotted:
    __slots__ = ("item", "unset")

    def __init__(self, item):
        self.item = item


class Plain:
    def __init__(self, item):
        self.item = item


def first(box):
    return box[0]


def by_key(box):
    return box["item"]


def by_name(box):
    return box.item


#: How to put one item in each container, and how to get it out.
BOXES = [
    (lambda x: (x, "text"), first),
    (lambda x: [x, None, 3], first),
    (lambda x: deque([x]), first),
    (lambda x: Pair(x, None), first),
    (lambda x: Stack(x, name="stack"), first),
    (lambda x: UserList([x]), first),
    (lambda x: {"item": x, 7: [1, 2]}, by_key),
    (lambda x: OrderedDict(item=x), by_key),
    (lambda x: defaultdict(list, item=x), by_key),
    (lambda x: UserDict(item=x), by_key),
    (lambda x: Fields(item=x), by_key),
    (lambda x: Attributes(item=x), by_key),
    (lambda x: MappingProxyType({"item": x}), by_key),
    (Named, by_name),
    (Frozen, by_name),
    (lambda x: SimpleNamespace(item=x), by_name),
]
#: A model may hold these too, but a batch in one is not copied.
OBJECTS = [(Slotted, by_name), (Plain, by_name)]

#: How to make a piece of state, and how to advance it and read it.
COUNTERS = [
    (lambda: [0], lambda s: s.__setitem__(0, s[0] + 1) or s[0]),
    (list, lambda s: s.append(1) or len(s)),
    (set, lambda s: s.add(len(s)) or len(s)),
    (OrderedDict, lambda s: s.update({len(s): 1}) or len(s)),
    (bytearray, lambda s: s.append(1) or len(s)),
    (lambda: array.array("d"), lambda s: s.append(1) or len(s)),
    (lambda: Slotted(0), lambda s: setattr(s, "item", s.item + 1) or s.item),
    (lambda: Plain(0), lambda s: setattr(s, "item", s.item + 1) or s.item),
    (lambda: torch.zeros(()), lambda s: s.add_(1).item()),
    (lambda: torch.zeros(4)[1:3], lambda s: torch.add(s, 1, out=s)[0].item()),
    (lambda: torch.zeros(1), lambda s: np.add(s.numpy(), 1, out=s.numpy())[0].item()),
    (lambda: np.zeros(2), lambda s: np.add(s, 1, out=s)[0].item()),
    (lambda: random.Random(0), lambda s: s.random()),
    (lambda: np.random.default_rng(0), lambda s: s.random()),
    (lambda: torch.Generator().manual_seed(0), lambda s: torch.rand((), generator=s).item()),
]


class Nest:
    def __init__(self, dice, kinds):
        self.boxes = dice.choices(kinds, k=dice.randint(0, 3))

    def wrap(self, value):
        for put, _ in self.boxes:
            value = put(value)
        return value

    def unwrap(self, value):
        for _, get in reversed(self.boxes):
            value = get(value)
        return value


def trained(seed, tracked):
    dice = random.Random(seed)
    inputs, outputs = Nest(dice, BOXES), Nest(dice, BOXES)
    counters = [(Nest(dice, BOXES + OBJECTS), *kind) for kind in dice.sample(COUNTERS, 3)]

    def advance(model):
        held = zip(counters, model.state, strict=True)
        return [step(nest.unwrap(state)) for (nest, _, step), state in held]

    def forward(self, given):
        shift = sum(advance(self)) * (1e-9 if seed % 2 else 1)
        return outputs.wrap(self.net(inputs.unwrap(given) + shift))

    torch.manual_seed(seed)
    state = [nest.wrap(make()) for nest, make, _ in counters]
    model = Fn(forward, net=mlp(nn.BatchNorm1d(16), nn.Dropout(0.2)), state=state)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01), []
    probe = {"inputs": (inputs.wrap(torch.ones(3, 8)),)}
    with Tracker(model, every=2, **probe) if tracked else nullcontext() as tracker:
        for step in (1, 2, 3):
            for _ in range(9 * (step == 2)):  # so many wasted passes that step 2 is replayed
                model(inputs.wrap(batch()[0]))
            x = batch()[0].requires_grad_()
            given = inputs.wrap(x)
            optimizer.zero_grad()
            loss = outputs.unwrap(model(given)).square().mean()
            loss.backward()
            if step == 3:  # and a NaN in one gradient, for which step 3 is
                loss = outputs.unwrap(model(given))[0, 0] * torch.nan
                loss.backward(inputs=[model.net[-1].bias])
            optimizer.step()
            assert inputs.unwrap(given) is x
            seen.append((x.detach(), x.grad, given.reads if type(given) is Fields else 0))
    return (state_of(model), seen, advance(model)), tracker


@pytest.mark.parametrize("seed", range(60))
def test_tracked_and_untracked_training_end_alike(seed):
    (want, _), (got, tracker) = trained(seed, False), trained(seed, True)
    assert_identical(got, want)
    run = tracker.run
    assert run._trace(3).origin == "replay"
    assert ("net.0:linear#0", "bwd") in rows_of(run, 1).index
    if seed % 2:
        assert run._trace(2).origin == "replay"
    else:  # the state has moved on since the step, so a replay would show other numbers
        assert (2 in run.captured_steps) != ("other outputs" in run._data.notices.get("missed", ""))


def poisoned(model, make=lambda x: x, steps=3, **options):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    with Tracker(model, every=1000, **options) as tracker:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss = model(make(batch()[0] * (torch.nan if step == steps else 1))).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert list(series(tracker.run, "loss").values()) == pytest.approx(losses, nan_ok=True)
    return tracker.run


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (itertools.count, "count, whose state can't be saved"),
        (lambda: (n for n in range(9)), "generator, whose state can't be saved"),
        (lambda: iter(range(9)), "range_iterator, whose state can't be saved"),
    ],
)
def test_a_model_whose_state_cannot_be_saved_is_not_replayed(make, reason):
    model = Fn(lambda m, x: m.net(x) + next(m.held["source"]), net=mlp(), held={"source": make()})
    run = poisoned(model)
    assert next(model.held["source"]) == 3
    assert reason in run.findings()[0].message


def test_an_object_that_threads_share_is_not_put_back():
    shared = Plain([])
    shared.lock = threading.Lock()
    model = Fn(lambda m, x: m.shared.item.append(1) or m.net(x), net=mlp(), shared=shared)
    assert "other threads" in poisoned(model).findings()[0].message
    assert len(shared.item) == 3


def test_the_probe_says_when_it_may_have_advanced_an_iterator():
    model = Fn(lambda m, x: x + next(m.source), source=itertools.count())
    assert (
        "for good: it holds a count"
        in Tracker(model, inputs=torch.ones(1)).run._trace(0).notices[-1]
    )


def test_a_classs_own_state_and_a_hook_objects_are_put_back():
    class Counting(nn.Linear):
        calls, sizes = 0, []

        def forward(self, x):
            type(self).calls += 1
            self.sizes.append(len(x))
            return super().forward(x)

    class Watcher(Plain):
        def hook(self, *_):
            self.item += 1

    model, watcher = Counting(8, 2), Watcher(0)
    model.register_forward_hook(watcher.hook)
    assert poisoned(model)._trace(3).origin == "replay"
    assert (Counting.calls, Counting.sizes, watcher.item) == (3, [6] * 3, 3)


def test_a_nested_tensor_that_gains_a_history_loses_it_again():
    def forward(self, x):
        self.held["total"] += (out := self.net(x)).sum()
        return out

    model = Fn(forward, net=mlp(), held={"total": torch.zeros(())})
    Tracker(model, inputs=batch()[0])
    assert (model.held["total"].item(), model.held["total"].requires_grad) == (0, False)


def test_a_graph_that_the_model_keeps_is_not_freed_by_the_probe():
    model = Fn(lambda m, x: m.net(x) * m.kept, net=mlp())
    model.kept = model.net[0].weight.square().sum()
    Tracker(model, inputs=batch()[0])
    model.kept.backward()
    assert torch.equal(model.net[0].weight.grad, 2 * model.net[0].weight)


def test_replay_false_forbids_every_pass_of_our_own():
    calls = []
    model = Fn(lambda m, x: calls.append(1) or m.net(x), net=mlp())
    assert "replay=False" in poisoned(model, replay=False).findings()[0].message
    assert len(calls) == 3
    poisoned(model := Fn(model.f, net=mlp()))
    assert len(calls) == 3 + 4
    with pytest.raises(TypeError, match="replay must be True or False"):
        Tracker(model, replay="no")


def test_a_scalar_recorded_in_forward_is_not_recorded_again_by_the_replay():
    calls = itertools.count(1)
    model = Fn(lambda m, x: tracker.record(call=next(calls)) or m.net(x), net=mlp())
    tracker, optimizer = Tracker(model, every=1000), torch.optim.SGD(model.parameters())
    for scale in (1, torch.nan):
        (model(batch()[0]).sum() * scale).backward()
        optimizer.step()
    assert (next(calls), series(tracker.run, "call")) == (4, close([1, 2]))


def holding_itself(x):
    box = [x]
    box.append(box)
    return box


class Finalised(UserList):
    freed = 0

    def __del__(self):
        type(self).freed += 1


class Hostile(Mapping):
    def __init__(self, x):
        self.__dict__["x"] = x

    def __getitem__(self, key):
        return self.__dict__["x"] if key == 0 else 1 / 0

    __iter__ = __len__ = __getattr__ = __copy__ = __reduce_ex__ = lambda *_: 1 / 0


@pytest.mark.parametrize(
    "make",
    [
        holding_itself,
        lambda x: Finalised([x]),
        Hostile,
        lambda x: OrderedDict(enumerate([x, *range(11_000)])),
    ],
    ids=["holds itself", "has a finaliser", "refuses everything", "huge"],
)
def test_no_container_stops_tracking(make):
    inner = Fn(lambda m, box: make(m.net(box[0])), net=mlp())
    run = poisoned(
        Fn(lambda m, box: m.inner(box)[0], inner=inner), make, inputs=(make(batch()[0]),)
    )
    assert ("inner.net.0:linear#0", "bwd") in rows_of(run, 1).index
    assert run.findings()[0].step == 3
