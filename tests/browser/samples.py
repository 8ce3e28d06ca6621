"""Runs built from plain records, for kernels that need no torch and no model."""

import numpy as np

from scalewidget.data.records import ModelInfo, Scalar
from scalewidget.data.run_data import RunData
from scalewidget.data.stats import Stats
from scalewidget.data.trace import Node, Source, Trace
from scalewidget.views.dashboard import Dashboard
from scalewidget.views.feed import Feed


def stats_of(values):
    values = np.asarray(values, float)
    counts = {"nans": int(np.isnan(values).sum()), "infs": int(np.isinf(values).sum())}
    finite = values[np.isfinite(values)]
    if not finite.size:
        return Stats(numel=values.size, **counts)
    sizes = np.abs(finite[finite != 0])
    exponents = np.frexp(sizes)[1] - 1
    low = int(exponents.min()) if sizes.size else 0
    return Stats(
        numel=values.size,
        zeros=finite.size - sizes.size,
        **counts,
        mean=finite.mean(),
        mean_abs=np.abs(finite).mean(),
        spread=finite.std(),
        min=finite.min(),
        max=finite.max(),
        abs_min_nonzero=sizes.min() if sizes.size else np.nan,
        exp_low=low,
        exp_counts=np.bincount(exponents - low),
    )


def stack_trace(blocks=3, step=0, scale=1.0):
    """Residual blocks of four tensors each. Activations are about `scale`."""
    random = np.random.default_rng(0)
    nodes = [Node(":input#0", "", "input", "input", (8, 32), "float32", label="x")]
    outputs, modules = {}, {"": "Stack", "blocks": "ModuleList"}
    source = Source("model.py", 12, "return x + self.linear(x).relu()")
    for i in range(blocks):
        block, x = f"blocks.{i}", len(nodes) - 1
        linear = f"{block}.linear"
        facts = {"dtype": "float32", "requires_grad": True}
        op = {**facts, "kind": "activation", "shape": (8, 32), "source": source}
        nodes += [
            Node(f"{linear}.weight", linear, "parameter", "parameter", (32, 32), **facts),
            Node(f"{linear}:linear#0", linear, "linear", producers=(x, x + 1), **op),
            Node(f"{block}:relu#0", block, "relu", producers=(x + 2,), **op),
            Node(f"{block}:add#0", block, "add", producers=(x, x + 3), **op),
        ]
        outputs |= {linear: x + 2, block: x + 4}
        modules |= {linear: "Linear", block: "Block"}

    def around(size):
        choices = [stats_of(random.normal(0, size * 2 ** (i / 8), 256)) for i in range(-8, 8)]
        return tuple(choices[i] for i in random.integers(0, 16, len(nodes)))

    roots = (len(nodes) - 1,)
    return Trace(step, tuple(nodes), around(scale), around(1e-4), modules, outputs, roots)


class Sample(Dashboard):
    """A dashboard that publishes only when it is told to."""

    def __init__(self, *records, **traits):
        self.data = RunData()
        self.data.add(ModelInfo("Stack", 3072, 3072, ("float32",), ("cpu",)), *records)
        super().__init__(self.data, **traits)
        self.feed, self.seq, self.messages = Feed(self.data), 0, []
        self.on_msg(lambda _widget, message, _buffers: self.messages.append(message))
        self.send_snapshot()

    def send_snapshot(self):
        self.seq += 1
        self._snapshot = {"seq": self.seq, "frames": self.feed.snapshot()}

    def advance(self, step, *records, lost=False):
        self.data.add(Scalar(step, "loss", 1 / step), *records)
        self.seq += 1
        update = {"seq": self.seq, "frames": self.feed.increment()}
        if not lost:
            self._increment = update
