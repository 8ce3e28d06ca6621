import json
import os
import struct
import threading
import zlib

import numpy as np
import pyarrow as pa
import pytest

from scalewidget import Run, Tracker
from scalewidget.storage import folder, stream, traces
from scalewidget.storage.stream import Row, batch_bytes

from .samples import loss_at, net, series, stream_bytes, write_steps

NAME = "rank-0.part-0.arrows"


@pytest.fixture
def holding(tmp_path):
    """Loads a folder whose one stream has the given bytes."""
    folder.create(tmp_path)

    def load(*contents):
        (tmp_path / NAME).write_bytes(b"".join(contents))
        return Run.load(tmp_path)

    return load


def test_what_is_no_run(tmp_path):
    write_steps(tmp_path / "first", [1])
    with pytest.raises(FileNotFoundError, match="no such folder"):
        Run.load(tmp_path / "second")
    with pytest.raises(ValueError, match=r"not a scalewidget run.*It holds runs: first"):
        Run.load(tmp_path)
    with pytest.raises(ValueError, match="Pass its folder"):
        Run.load(tmp_path / "first" / NAME)
    with pytest.raises(ValueError, match="must be a folder"):
        Tracker(net(), log_dir=tmp_path / "first" / NAME)


@pytest.mark.parametrize(
    ("manifest", "text"),
    [
        ('{"format": "scalewidget-run", "version": 2}', "version 2, newer.*Upgrade"),
        ('{"format": "scalewidget-run", "version": "1"}', "not a whole number"),
        ('{"format": "other", "version": 1}', "not a run's manifest"),
        ("[]", "not a run's manifest"),
        ("", "not JSON"),
        ("[" * 60_000, "not JSON"),
        (" " * 70_000, "too large"),
    ],
    ids=range(7),
)
def test_bad_manifests(tmp_path, manifest, text):
    (tmp_path / folder.MANIFEST).write_text(manifest)
    for use in (Run.load, lambda path: Tracker(net(), log_dir=path)):
        with pytest.raises(ValueError, match=text):
            use(tmp_path)
    assert os.listdir(tmp_path) == [folder.MANIFEST]


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_nothing_outside_the_folder_is_read(tmp_path):
    write_steps(tmp_path / "outside", [1])
    (run := tmp_path / "run").mkdir()
    manifest = {"format": folder.FORMAT, "version": 1, "streams": [f"../outside/{NAME}"]}
    (run / folder.MANIFEST).write_text(json.dumps(manifest))
    assert Run.load(run).steps == []
    (run / NAME).symlink_to(tmp_path / "outside" / NAME)
    with pytest.raises(ValueError, match="leads outside"):
        Run.load(run)
    (run / NAME).unlink()
    os.mkfifo(run / NAME)
    with pytest.raises(ValueError, match="not an ordinary file"):
        Run.load(run)


def test_a_stream_cut_anywhere_opens_with_its_whole_records(holding):
    parts = stream_bytes([1, 2])
    whole, ends = b"".join(parts), np.cumsum([len(part) for part in parts]).tolist()
    for size in {*range(0, len(whole), 13), *ends, len(stream.HEADER)}:
        run = holding(whole[:size])
        assert run.steps == [step for step in (1, 2) if ends[step] <= size]
        assert ("torn" in run._data.notices) == (size not in (0, *ends))


def test_zeros_left_by_a_crash_are_a_torn_end(holding):
    run = holding(*stream_bytes([1, 2]), bytes(9000))
    assert run.steps == [1, 2]
    assert "incomplete" in run._data.notices["torn"]


def test_a_stream_that_is_read_ahead_keeps_its_order_and_its_errors(holding, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW", 512)
    steps = list(range(1, 101))
    parts = stream_bytes(steps)
    assert series(holding(*parts), "loss") == {step: loss_at(step) for step in steps}
    assert holding(*parts[:-1], parts[-1][:-5]).steps == steps[:-1]
    parts[70] = parts[70][:-20] + bytes(20)
    with pytest.raises(ValueError, match=rf"damaged.*byte {sum(map(len, parts[:70])):,}"):
        holding(*parts)
    assert not [t for t in threading.enumerate() if t.name.startswith("scalewidget-read")]


def test_no_flipped_bit_gives_a_wrong_value(holding):
    start, one, two = stream_bytes([1, 2])
    for at in range(0, len(one), 3):
        flipped = bytearray(one)
        flipped[at] ^= 1 << at % 8
        with pytest.raises(ValueError, match=rf"{NAME} is damaged.*byte {len(start):,}"):
            holding(start, flipped, two)


@pytest.mark.parametrize(
    "contents",
    [b"\x80\x04not arrow", b"\xff" * 5000, pa.schema([("x", pa.int8())]).serialize().to_pybytes()],
    ids=["text", "markers", "other schema"],
)
def test_other_files_are_refused(holding, contents):
    with pytest.raises(ValueError, match="does not start as a run's stream"):
        holding(contents)


def _json(value):
    return json.dumps(value).encode()


def _layout(*names, **more):
    return Row(
        "layout", layout=0, detail=_json({"names": names, "aliases": [], "shards": {}} | more)
    )


def _trace(structure):
    facts = _json({"origin": "step", "keep": False, "notices": [], "shards": {}})
    stats = Row("stats", 1, detail=zlib.compress(struct.pack("<d", 1e15)))
    return [Row("structure", 1, detail=structure), stats, Row("trace", 1, "", -1, [1], facts)]


_EMPTY = {"nodes": [], "modules": {}, "outputs": {}, "roots": [], "functions": [], "edges": []}
NONSENSE = {
    "step": [Row("scalar", 2**60, "loss", values=[1])],
    "width": [_layout("a", "b"), Row("vector", 1, "grad_norm", 0, [1])],
    "undeclared": [Row("vector", 1, "grad_norm", 5, [1])],
    "depth": [_layout("." * 10**6)],
    "pieces": [_layout("a", shards={"a": [0, 10**12]})],
    "bucket": [_layout("a"), Row("bucket", 1, "x", 0, [5, 9, 1])],
    "type": [Row("notice", name="a", detail=_json({"text": 5}))],
    "root": _trace(zlib.compress(_json(_EMPTY | {"roots": [4]}))),
    "count": _trace(zlib.compress(_json(_EMPTY))),
    "inflation": _trace(zlib.compress(bytes(2**21))),
}


@pytest.mark.parametrize("case", NONSENSE)
def test_nonsense_with_a_good_checksum_is_refused(holding, case, monkeypatch):
    monkeypatch.setattr(traces, "MAX_UNPACKED", 2**20)
    with pytest.raises(ValueError, match="is damaged: a record makes no sense"):
        holding(*stream_bytes([]), batch_bytes(NONSENSE[case]))


def test_an_absurd_number_of_ranks_is_refused(holding):
    start = Row("start", detail=_json({"rank": 0, "ranks": 10**12}))
    with pytest.raises(ValueError, match="is damaged"):
        holding(stream.HEADER, batch_bytes([start]))


def test_a_compressed_batch_is_never_inflated(holding):
    start, one, two = stream_bytes([1, 2])
    batch = pa.ipc.open_stream(stream.HEADER + one).read_next_batch()
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    pa.ipc.new_stream(sink, stream.SCHEMA, options=options).write_batch(batch)
    message = sink.getvalue().to_pybytes()[len(stream.HEADER) :]
    assert stream._measure(message, 0) == (0, 0)
    with pytest.raises(ValueError, match="is damaged"):
        holding(start, message, two)


def test_no_change_to_a_batchs_framing_escapes_as_another_error(holding):
    """The checksum is made good again, so pyarrow's checks and ours are what is left."""
    start, one, two = stream_bytes([1, 2])
    refused = 0
    for at in range(4, 140):
        message = bytearray(one[:-8])
        message[at] ^= 4 << at % 5
        try:
            holding(start, message, struct.pack("<Q", zlib.crc32(message)), two)
        except stream.Damaged:
            refused += 1
    assert refused > 80


def test_kinds_from_a_later_release_are_skipped(holding):
    start, one = stream_bytes([1])
    run = holding(start, batch_bytes([Row("novel", 9, "loss", values=[5])]), one)
    assert series(run, "loss") == {1: loss_at(1)}
