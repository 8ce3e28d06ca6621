"""What some architectures of the zoo do, each reduced to a few lines."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from scalewidget import Tracker
from scalewidget.capture.trace.recompute import UNFOLLOWED

from .truth import Fn, assert_identical, assert_row, rows_of, state_of


class Rebuilt(torch.autograd.Function):
    """Like Reformer's layers: its backward runs the module, and a backward pass through it."""

    @staticmethod
    def forward(ctx, x, module):
        ctx.x, ctx.module = x.detach(), module
        return module(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.module(ctx.x.requires_grad_()).backward(gradient)
        return ctx.x.grad, None


def layers(forward):
    return Fn(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def test_a_backward_inside_backward_leaves_no_gradient_and_is_announced():
    model, x = layers(lambda m, x: m.b(Rebuilt.apply(m.a(x), m.b)).sum()), torch.randn(3, 4)
    twin = copy.deepcopy(model)
    twin(x).backward()
    model.b.weight.grad = torch.ones(4, 4)
    before = state_of(model)
    run = Tracker(model, inputs=x).run
    assert_identical(state_of(model), before)
    for name, parameter in twin.named_parameters():
        assert_row(rows_of(run), name, "bwd", parameter.grad, exact=False)
    assert UNFOLLOWED in run._trace(None).notices


def test_a_checkpoint_is_followed_and_so_not_announced():
    model = layers(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True).sum())
    assert Tracker(model, inputs=torch.randn(3, 4)).run._trace(None).notices == ()


def test_a_tensor_is_not_taken_for_the_replaced_buffer_whose_id_it_got():
    def forward(self, x):
        for i in range(20):
            setattr(self, f"seen{i}", None)
        return torch.stack([x + i for i in range(200)]).sum()

    model = Fn(forward)
    for i in range(20):
        model.register_buffer(f"seen{i}", torch.zeros(1))
    run = Tracker(model, inputs=torch.randn(3, requires_grad=True)).run
    assert [id_ for id_ in run.scales().id if id_.startswith("seen")] == []


def test_hooks_that_a_first_forward_adds_are_not_doubled_by_the_probe():
    def forward(self, x):
        if not hasattr(self, "hooked"):
            self.hooked = True
            self.a.register_forward_hook(lambda *call: 2 * call[-1], with_kwargs=True)
            self.b.register_forward_pre_hook(lambda _, args: 2 * args[0])
        return self.b(self.a(x))

    model, x = layers(forward), torch.randn(3, 4)
    want = copy.deepcopy(model)(x)
    Tracker(model, inputs=x)
    assert_identical(model(x), want)
