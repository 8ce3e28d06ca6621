"""Tracks one small model again and again, each time with one of torch's private names hidden.

Run it as a child process: it imports scalewidget anew for each name, and prints a JSON object from
the hidden name to what was measured. "" hides nothing, and "all" hides every name at once.
"""

import contextlib
import json
import pkgutil
import sys
import warnings
from types import ModuleType
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

#: These are read from objects, so they are not among the names that scalewidget looks up.
ON_OBJECTS = [
    f"torch.nn.Module.{name}"
    for name in ("_parameters", "_modules", "_buffers", "_compiled_call_impl")
]
#: These never touch torch, and are slow to load.
KEPT = ("scalewidget.data", "scalewidget.measure.backends.cpu.compiler")


class Hidden:
    """An attribute that scalewidget can't see. torch itself still can, as if it were renamed."""

    def __init__(self, name, value):
        self.name, self.value = name, value

    def __get__(self, instance, owner):
        if sys._getframe(1).f_globals["__name__"].startswith(("scalewidget.", "pkgutil")):
            raise AttributeError(self.name)
        if isinstance(instance, (ModuleType, nn.Module)) and self.name in vars(instance):
            return vars(instance)[self.name]
        bind = getattr(self.value, "__get__", None)
        return bind(instance, owner) if bind else self.value

    def __set__(self, instance, value):
        vars(instance)[self.name] = value


def hide(path, stack):
    home, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(home)
    hidden = Hidden(name, getattr(owner, name, None))
    if isinstance(owner, ModuleType):
        stack.callback(setattr, owner, "__class__", type(owner))
        owner.__class__ = type("Hiding", (type(owner),), {name: hidden})
    else:
        stack.enter_context(mock.patch.object(owner, name, hidden, create=True))


class Model(nn.Module):
    """It has views, a write in place, a buffer, a checkpoint and one of torch's Python ops."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x):
        x = self.norm(checkpoint(self.first, x[1:], use_reentrant=False).relu_())
        return {"out": self.attention(x, x, x)[0][1:]}


def train(attach):
    """Two steps of two micro-batches, with the true losses and gradient norms."""
    torch.manual_seed(0)
    model, batches = Model(), torch.randn(2, 2, 6, 4)
    tracker, optimizer = attach(model, batches[0, 0]), torch.optim.SGD(model.parameters(), 0.1)
    truth = {"loss": [], "grad_norm": []}
    for step in batches:
        optimizer.zero_grad()
        losses = []
        for x in step:
            losses.append(model(x)["out"].square().mean())
            losses[-1].backward()
        gradients = torch.cat([p.grad.double().flatten() for p in model.parameters()])
        truth["loss"].append(sum(loss.item() for loss in losses))
        truth["grad_norm"].append(gradients.norm().item())
        optimizer.step()
    state = [tensor.tolist() for tensor in model.state_dict().values()]
    return tracker, model, {"truth": truth, "state": state}


def tracked(paths):
    for name in [name for name in sys.modules if name.startswith("scalewidget")]:
        if not name.startswith(KEPT):
            del sys.modules[name]
    vars(sys).pop("_scalewidget", None)
    with contextlib.ExitStack() as stack:
        for path in paths:
            hide(path, stack)
        from scalewidget import Tracker

        tracker, _model, result = train(lambda model, x: Tracker(model, inputs=x, every=1))
        tracker.detach()
    run, history = tracker.run, tracker.run.history(names="")
    for metric in result["truth"]:
        result[metric] = history[(history.metric == metric) & (history.step > 0)].value.tolist()
    for name, step in (("probe", 0), ("rows", 2)):
        rows = run.scales(step).itertuples() if step in run.captured_steps else ()
        result[name] = {f"{row.id} {row.direction}": row.rms for row in rows}
    return {**result, "notices": " ".join(run._data.notices.values())}


def main():
    warnings.simplefilter("ignore")
    results = {"untracked": train(lambda model, x: None)[2]}
    with mock.patch("pkgutil.resolve_name", wraps=pkgutil.resolve_name) as lookups:
        results[""] = tracked([])
    asked = {call.args[0] for call in lookups.call_args_list if call.args[0].startswith("torch.")}
    from scalewidget.torch_api.features import find

    paths = [path for path in sorted(asked) if find(path.removeprefix("torch.")) is not None]
    for path in [*paths, *ON_OBJECTS]:
        results[path] = tracked([path])
    results["all"] = tracked([*paths, *ON_OBJECTS])
    print(json.dumps(results))


if __name__ == "__main__":
    main()
