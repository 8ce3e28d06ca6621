"""Folders of under 1 MB that try to cost much. Each function gives the rows of each rank.

`python -m tests.runs.costly [kind …]` opens, shows and diagnoses each under a cap on memory, at
several sizes. It prints the outcome, the seconds taken and the process's peak memory so far.
"""

import json
import random
import resource
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

from scalewidget import Run
from scalewidget.storage import folder
from scalewidget.storage.allowance import TooCostly
from scalewidget.storage.rows import batches
from scalewidget.storage.stream import HEADER, Row
from scalewidget.views.feed import Feed

CAP = 1 << 30
NODE = '["x","","neg","activation",[],"float32",[],true,false,false,"",%s,null]'


def row(kind, step=-1, name="", layout=-1, **detail):
    return Row(kind, step, name, layout, detail=json.dumps(detail, separators=",:").encode())


def layout(number, names, aliases=()):
    return row("layout", layout=number, names=names, aliases=aliases, shards={})


def vectors(steps, number=0, width=1, metric="weight_norm"):
    return [Row("vector", step, metric, number, np.ones(width)) for step in steps]


def trace(nodes="", count=0, steps=(1,), stats=None, **parts):
    parts = {
        "modules": "{}",
        "outputs": "{}",
        "roots": "[]",
        "functions": "[]",
        "edges": "[]",
    } | parts
    text = f'{{"nodes":[{nodes}]' + "".join(f',"{k}":{v}' for k, v in parts.items()) + "}"
    numbers = np.r_[0, np.full(2 * count, -1.0)] if stats is None else stats
    packed = {"structure": zlib.compress(text.encode()), "stats": zlib.compress(numbers.tobytes())}
    last = row("trace", origin="step", keep=True, notices=[], shards={})._replace(values=[1])
    rows = [*(Row(kind, detail=detail) for kind, detail in packed.items()), last]
    return [one._replace(step=step) for step in steps for one in rows]


def repeated(text, count):
    return ",".join([text] * int(count))


def padding(x):
    return [trace(pad="[" + repeated("[]", 2e7 * x) + "]")]


def long_text(x):
    return [trace(NODE % f'"\\ud83d\\ude00{"a" * int(6e7 * x)}"', 1)]


def lone_surrogates(x):
    return [trace(NODE % ('"' + "\\udc80\\\\" * int(7e6 * x) + '"'), 1)]


def many_tensors(x):
    return [trace(repeated(NODE % '""', 3e5 * x), int(3e5 * x))]


def many_edges(x):
    return [trace(functions='[["f","leaf",null,[]]]', edges=f"[{repeated('[0,0,[]]', 3e6 * x)}]")]


def many_producers(x):
    reader = (NODE % '""').replace("[],true", f"[{repeated('0', 8e6 * x)}],true")
    return [trace(NODE % '""' + "," + reader, 2)]


def many_traces(x):
    return [trace(repeated(NODE % '""', 3e4 * x), int(3e4 * x), range(1, 100))]


def deep_modules(x):
    return [trace(modules=json.dumps({f"{i}{'.a' * 255}": "M" for i in range(int(2e4 * x))}))]


def many_ranks(x):
    return [trace(repeated(NODE % '""', 5e3 * x), int(5e3 * x))] * 200


def ranks_far_apart(x):
    count = int(4e4 * x)
    nodes = ",".join((NODE % '""').replace('"x"', f'"{i}"') for i in range(count))

    def stats(low):
        table = np.tile([1.0, 0, 0, 0, 1, 1, 0, 1, 1, 1, low, 1], count)
        return np.r_[count, np.arange(count), np.full(count, -1), table, np.ones(count)]

    return [trace(nodes, count, stats=stats(low)) for low in (-4000, 4000)]


def ranks_at_other_steps(x):
    return [
        vectors([]) + [Row("scalar", 25 * r + s, "loss", values=[1]) for s in range(25)]
        for r in range(int(350 * x))
    ]


def deep_names(x):
    names = [f"{i}{'.' * 255}w" for i in range(int(3000 * x))]
    return [[layout(0, names), *vectors([1, 2], 0, len(names))]]


def deep_names_for_long(x):
    names = [f"{i}{'.' * 255}w" for i in range(int(40 * x) + 1)]
    return [[layout(0, names), *vectors(range(1, 100_000 // (len(names) + 7)), 0, len(names))]]


def many_aliases(x):
    aliases = [(f"{i}.w", 0) for i in range(int(3e4 * x))]
    return [[layout(0, ["w"], aliases), *vectors(range(1, 9000))]]


def wide_table(x):
    names = [str(i) for i in range(int(3e4 * x))]
    wide = vectors([1], 0, len(names))
    return [[layout(0, names), layout(1, ["0"]), *wide, *vectors(range(2, 8000), 1)]]


def long_name(x):
    return [[layout(0, ["w" * int(4e5 * x)]), *vectors(range(1, 9000))]]


def long_name_in_many_metrics(x):
    rows = [vectors([1], metric=str(i))[0] for i in range(int(9000 * x))]
    return [[layout(0, ["w" * 400_000]), *rows]]


def many_metrics(x):
    return [[Row("scalar", 1, str(i), values=[1]) for i in range(int(16_000 * x))]]


def backwards(x):
    rows = [vectors([step], step % 2)[0] for step in range(int(14_000 * x), 0, -1)]
    return [[layout(0, ["a"]), layout(1, ["b"]), *rows]]


def far_steps(x):
    steps = sorted(random.Random(0).sample(range(2**53), int(6000 * x)))
    losses = [Row("scalar", step, "loss", values=[step % 7]) for step in steps]
    return [[layout(0, ["a.w"]), *vectors(steps, metric="grad_norm"), *losses]]


def many_incidents(x):
    names, steps = [f"{i}.w" for i in range(1000)], range(1, int(5000 * x))
    incidents = [row("incident", step, outcome="update", reason="", ranks=[]) for step in steps]
    return [[layout(0, names), *vectors(range(1, 40), 0, 1000), *incidents]]


def many_restarts(x):
    steps = range(1, int(1200 * x))
    return [[r for s in steps for r in (Row("scalar", s, "loss", values=[1]), Row("restart", s))]]


KINDS = {
    kind.__name__: kind
    for kind in (
        *(padding, long_text, lone_surrogates, many_tensors, many_edges, many_producers),
        *(many_traces, deep_modules, many_ranks, ranks_far_apart, ranks_at_other_steps),
        *(deep_names, deep_names_for_long, many_aliases, wide_table, long_name),
        *(long_name_in_many_metrics, many_metrics, backwards, far_steps, many_incidents),
        many_restarts,
    )
}


def write(path, by_rank):
    """Each folder is filled up to nearly 1 MB, which earns it the largest allowance."""
    folder.create(path)
    streams = [
        HEADER + b"".join(batches([row("start", rank=rank, ranks=len(by_rank)), *rows]))
        for rank, rows in enumerate(by_rank)
    ]
    spare = 990_000 - sum(map(len, streams))
    assert spare > 0, spare
    streams[0] += b"".join(batches([Row("filler", detail=bytes(spare))]))
    for rank, contents in enumerate(streams):
        (path / str(folder.StreamName(rank, 0))).write_bytes(contents)


def outcome(path):
    try:
        run = Run.load(path)
    except ValueError:
        return "refused"
    Feed(run._data, run.findings).snapshot()
    if run.captured_steps:
        run.scales()
    try:
        run.history()
    except TooCostly:
        return "shown"
    return "read"


def main(kinds, sizes=(1, 0.5, 0.25, 0.1, 0.03)):
    import pandas  # noqa: F401

    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2 * CAP, used + 2 * CAP))
    for kind in kinds:
        for size in sizes:
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch), KINDS[kind](size))
                Path("/proc/self/clear_refs").write_text("5")  # resets the peak
                start = time.process_time()
                result = outcome(Path(scratch))
            peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
            print(kind, size, result, f"{time.process_time() - start:.1f}", peak >> 20, flush=True)
            if result == "read":
                break


if __name__ == "__main__":
    main(sys.argv[1:] or KINDS)
