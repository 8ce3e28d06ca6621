"""Weights that Accelerate keeps on disk or on another device.

Such a weight is a meta tensor, but for the time that its module runs: a hook then loads it into a
new `Parameter`, which the tape names by its place in the module.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from ...measure import Unmeasured
from ...measure.adapters import stored
from .library import Library


class _Offloaded(stored.Storage):
    def values(self, parameter: Tensor) -> Unmeasured:
        return Unmeasured(
            "Accelerate has offloaded it, so it has values only while its module runs."
        )


class Accelerate(Library):
    package = "accelerate.hooks"
    movers = (
        "accelerate.hooks",
        "accelerate.utils.modeling",
        "accelerate.utils.offload",
        "accelerate.utils.operations",
    )

    def adopt(self, modules: Sequence[nn.Module]) -> bool:
        if not any("_hf_hook" in vars(module) for module in modules):
            return False
        for parameter in modules[0].parameters():
            if type(parameter) is nn.Parameter and parameter.is_meta:
                stored.declare(parameter, _Offloaded())
        return True
