"""`nn.DataParallel`, which never calls the module that it wraps, only copies of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .dynamo import never_compile, uncompiled
from .patches import Patch, around

if TYPE_CHECKING:
    from .intercept import Call, Watcher


def wrap_data_parallel(active: Callable[[], Iterable[Watcher]], new: type[Call]) -> list[Patch]:
    """Tells watchers of each copy, and of the wrapper's call as if it were its module's."""

    def replicate(original: Callable, module: nn.Module) -> nn.Module:
        replica = original(module)
        for watcher in active():
            watcher.replicated(module, replica)
        return replica

    def forward(original: Callable, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if len(wrapper.device_ids) < 2:  # it calls the module itself
            return original(wrapper, *args, **kwargs)
        call, key = new(args, kwargs, wrapper.module), id(uncompiled(wrapper.module))
        call.replicated = True
        told = [watcher for watcher in active() if key in watcher.listening]
        try:
            for watcher in told:
                watcher.enter(call)
            output = original(wrapper, *args, **kwargs)
            for watcher in reversed(told):
                watcher.leave(call, output)
            return output
        except BaseException:
            for watcher in reversed(told):
                watcher.failed(call)
            raise

    patches = [around(nn.DataParallel, "forward", never_compile(forward, recursive=False))]
    if hasattr(nn.Module, "_replicate_for_data_parallel"):
        wrapper = never_compile(replicate)
        patches.append(around(nn.Module, "_replicate_for_data_parallel", wrapper))
    return patches


def replica_devices(modules: Iterable[nn.Module]) -> set[torch.device]:
    """The accelerators on which copies of these modules will run."""
    return {
        torch.device(module.src_device_obj.type, index)
        for module in modules
        if isinstance(module, nn.DataParallel)
        for index in module.device_ids
        if module.src_device_obj.type != "cpu"
    }
