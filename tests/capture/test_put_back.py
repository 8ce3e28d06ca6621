"""What a probe or a replay must put back, though no op announces the change."""

import datetime
import functools
import itertools
from collections import namedtuple
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from scalewidget import Tracker

from .test_containers import Plain, poisoned
from .truth import Fn, assert_identical, batch, mlp, state_of


def frozen(value):
    return nn.Parameter(value, requires_grad=False)


def hooking_itself():
    def forward(self, x):
        if not self.hooked:
            self.hooked = bool(self.net[0].weight.register_hook(lambda gradient: gradient / 2))
        return self.net(x)

    return Fn(forward, net=mlp(), hooked=False)


def with_a_hook_object():
    class Fading(Plain):
        def __call__(self, gradient):
            self.item *= 0.9
            return gradient * self.item

    model = mlp()
    model[0].weight.register_hook(Fading(1.0))
    return model


def with_statistics_as_parameters():
    def forward(self, x):
        return self.net(F.batch_norm(x, self.mean, self.variance, training=True))

    return Fn(forward, net=mlp(), mean=frozen(torch.zeros(8)), variance=frozen(torch.ones(8)))


def writing_in_backward():
    def forward(self, x):
        out = self.net(x)
        out.register_hook(
            lambda gradient: self.largest.data.add_(gradient.abs().max()) * 0 + gradient
        )
        return out

    return Fn(forward, net=mlp(), largest=frozen(torch.zeros(())))


def with_class_data():
    class Noisy(nn.Linear):
        dice, cache = np.random.default_rng(0), None

        def forward(self, x):
            if self.cache is None:
                type(self).cache = x.mean()
            return super().forward(x + self.cache + self.dice.random())

    return Noisy(8, 4)


def offloading_itself():
    def forward(self, x):
        if self.loaded:
            self.shift, self.loaded = self.table.sum().item(), False
            self.table.untyped_storage().resize_(0)
        return self.net(x + self.shift)

    model = Fn(forward, net=mlp(), loaded=True)
    model.table = torch.rand(4)
    return model


def with_a_huge_vocabulary():
    return Fn(lambda m, x: m.net(x), net=mlp(nn.BatchNorm1d(16)), words=["word"] * 1_100_000)


@pytest.mark.parametrize(
    "make",
    [
        *(hooking_itself, with_a_hook_object, with_statistics_as_parameters, writing_in_backward),
        *(with_class_data, offloading_itself, with_a_huge_vocabulary),
    ],
)
def test_training_after_a_probe_and_a_replay_is_that_of_a_twin(make):
    states = []
    for tracked in (False, True):
        torch.manual_seed(0)
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with Tracker(model, inputs=torch.ones(3, 8), every=2) if tracked else nullcontext():
            for step in (1, 2, 3):
                for _ in range(9 * (step == 2)):  # so many wasted passes that step 2 is replayed
                    model(batch()[0])
                optimizer.zero_grad()
                model(batch()[0]).square().mean().backward()
                optimizer.step()
        states.append(state_of(model))
    assert_identical(*states)


@pytest.mark.filterwarnings("ignore")
def test_odd_tensors_and_read_only_memory_are_left_alone(tmp_path):
    np.save(tmp_path / "table.npy", np.array([np.nan, 1]))
    held = [
        torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")),
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        torch.ones(2, dtype=torch.complex32),
        torch.ones(1).expand(2**20, 2**20),
    ]
    model = Fn(lambda m, x: m.net(x), net=mlp(), held=held, nested=held[1], wide=held[3])
    run = poisoned(model, inputs=batch()[0])
    assert (run._trace(3).origin, run._trace(3).notices) == ("replay", ())


def test_the_probe_says_when_it_wrote_to_what_it_had_not_copied(monkeypatch):
    monkeypatch.setattr("scalewidget.capture.rerun.kept_tensors.MAX_COPIED_BYTES", 0)
    model = Fn(lambda m, x: m.net(x), net=mlp(), held=[torch.zeros(2)])
    model.net[0].weight.register_hook(lambda _, m=model: m.held[0].add_(1).sum() and None)
    assert "too large to copy" in Tracker(model, inputs=batch()[0]).run._trace(0).notices[-1]


def test_harmless_objects_forbid_no_replay():
    held = [torch.per_tensor_affine, torch.Tensor.relu, functools.cache(abs)]
    held += [torch.nn.attention.SDPBackend.MATH]
    extras = [Path("a"), datetime.date(2000, 1, 1), {1, 2}, torch.eye(2**8).to_sparse()]
    model = Fn(lambda m, given: m.net(given[0]), net=mlp(), held=held)
    assert poisoned(model, lambda x: (x, extras))._trace(3).origin == "replay"


def test_a_named_tuples_constructor_is_not_run_again():
    made = itertools.count()

    class Batch(namedtuple("Batch", "x")):
        def __new__(cls, x):
            next(made)
            return super().__new__(cls, x)

    assert poisoned(Fn(lambda m, b: m.net(b.x), net=mlp()), Batch)._trace(3).origin == "replay"
    assert next(made) == 3


def test_a_replay_is_checked_even_if_the_loop_overwrites_the_output():
    model = Fn(lambda m, x: m.calls.append(1) or m.net(x) * len(m.calls), net=mlp(), calls=[])
    tracker = Tracker(model)
    for _ in range(9):
        model(batch()[0])
    model(batch()[0]).div_(2).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert tracker.run.captured_steps == []
    assert "other outputs" in tracker.run._data.notices["missed"]
