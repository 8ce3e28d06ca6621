"""Lets the real `nn.DataParallel` run on the CPU, as if it had several devices.

Its own `forward`, `replicate`, `scatter`, `gather` and threads all run. Only the copies between
devices are stood in for, by autograd functions that hide their ops as torch's C++ does.
"""

import contextlib
import sys

import torch
from torch import nn


class Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, devices, *tensors):
        ctx.count = len(tensors)
        with torch._C.DisableTorchFunction():  # the first device's copies share memory
            copies = [t.clone() if device else t.view_as(t) for device in devices for t in tensors]
            needed = ctx.needs_input_grad[1:] * len(devices)
            ctx.mark_non_differentiable(*(t for t, n in zip(copies, needed, strict=True) if not n))
        return tuple(copies)

    @staticmethod
    def backward(ctx, *gradients):
        return None, *(sum(gradients[at :: ctx.count]) for at in range(ctx.count))


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, devices, sizes, dim, tensor):
        with torch._C.DisableTorchFunction():
            return tuple(part.clone() for part in tensor.chunk(len(devices), dim))

    @staticmethod
    def backward(ctx, *gradients):
        return None, None, None, torch.cat(gradients)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, device, dim, *tensors):
        with torch._C.DisableTorchFunction():
            ctx.shapes = [tensor.shape for tensor in tensors]
            return torch.cat([torch.atleast_1d(tensor) for tensor in tensors])

    @staticmethod
    def backward(ctx, gradient):
        parts = gradient.split([shape[0] if shape else 1 for shape in ctx.shapes])
        return None, None, *(p.reshape(shape) for p, shape in zip(parts, ctx.shapes, strict=True))


def _copies(tensors, devices, detach=False):
    if not tensors:
        return []
    if detach:
        with torch._C.DisableTorchFunction():
            return [[t.detach().clone() if device else t for t in tensors] for device in devices]
    flat = Broadcast.apply(devices, *tensors)
    return [flat[at : at + len(tensors)] for at in range(0, len(flat), len(tensors))]


def _accelerator(check_available=False):
    return None if check_available else torch.device("cpu")


def simulate(patch):
    """`patch` is pytest's monkeypatch."""

    def nothing(*args, **kwargs):
        return contextlib.nullcontext()

    parallel = {
        name: sys.modules[f"torch.nn.parallel.{name}"]
        for name in ("replicate", "scatter_gather", "parallel_apply", "data_parallel")
    }
    patch.setattr(parallel["replicate"], "_broadcast_coalesced_reshape", _copies)
    patch.setattr(parallel["scatter_gather"], "Scatter", Scatter)
    patch.setattr(parallel["scatter_gather"], "Gather", Gather)
    patch.setattr(torch.accelerator, "current_accelerator", _accelerator, raising=False)
    for owner, names in {
        torch.accelerator: ("current_stream", "device_index"),
        torch.cuda: ("current_stream", "device", "stream"),
    }.items():
        for name in names:
            patch.setattr(owner, name, nothing, raising=False)


def data_parallel(module, devices=3):
    wrapper = nn.DataParallel(module)
    wrapper.device_ids, wrapper.output_device, wrapper.dim = list(range(devices)), 0, 0
    wrapper.src_device_obj = torch.device("cpu")
    return wrapper
