"""What goes over the wire: complete, bounded, and sent a few times a second at most."""

import json
import struct
import threading
import zlib

import numpy as np

from scalewidget.data.layout import Layout
from scalewidget.data.records import Scalar, Vector
from scalewidget.data.run_data import RunData
from scalewidget.views.feed import Feed
from scalewidget.views.publisher import Publisher


def decode(frame):
    body = zlib.decompress(frame[1:]) if frame[0] else frame[1:]
    offset = 4 + struct.unpack_from("<I", body)[0]
    header = json.loads(body[4:offset])
    for name, dtype, size in header["arrays"]:
        header[name] = np.frombuffer(body, dtype, size, offset)
        offset += -(-header[name].nbytes // 8) * 8
    return header


def receive(seen, frames, metric="loss"):
    for frame in map(decode, frames):
        if frame["type"] == "series" and (frame["metric"], frame["scope"]) == (metric, "model"):
            seen = {step: value for step, value in seen.items() if step < frame["since"]}
            seen.update(zip(frame["first"], frame["low"], strict=True))
    return seen


def test_increments_add_up_to_the_run_even_when_steps_are_amended():
    data = RunData()
    feed, truth = Feed(data), {}
    seen = receive({}, feed.snapshot())
    for step, value in [(1, 5), (2, 4), (2, 3), (3, 2), (1, 9), (7, 1)]:
        truth[step] = value
        data.add(Scalar(step, "loss", value))
        seen = receive(seen, feed.increment())
        assert seen == truth
    assert feed.increment() == []


def test_messages_stay_bounded_and_keep_a_spike():
    data, layout = RunData(), Layout(tuple(f"layer{i}.weight" for i in range(300)))
    feed, ones, sizes = Feed(data), np.ones(300), []
    for step in range(1, 12_001):
        data.add(Vector(step, "grad_norm", layout, ones * (1000 if step == 4321 else 1)))
        if step % 1000 == 0:
            sizes.append(sum(map(len, feed.increment())))
    assert max(sizes[1:]) < 1_500_000
    snapshot = feed.snapshot()
    assert sum(map(len, snapshot)) < 1_500_000
    assert receive({}, snapshot, "grad_norm")[4321] == np.sqrt(300e6)
    layers = next(f for f in map(decode, snapshot) if f.get("scope") == "layers")
    (row,) = np.flatnonzero(layers["high"].reshape(-1, 600).max(1) == 1000)
    assert layers["first"][row] <= 4321 <= layers["last"][row]


def test_a_burst_of_steps_is_a_few_numbered_updates_and_the_last_arrives_unasked():
    data, updates, arrived = RunData(), [], threading.Event()

    def send(is_snapshot, update):
        updates.append(update)
        if decode(update["frames"][-1])["step"] == 5000:
            arrived.set()

    publisher = Publisher(Feed(data), send, lambda seconds: None)
    data.sinks.append(publisher)
    for step in range(1, 5001):
        data.add(Scalar(step, "loss", step))
    assert arrived.wait(30)
    publisher.close()
    assert [update["seq"] for update in updates] == list(range(1, len(updates) + 1))
    assert len(updates) < 100
