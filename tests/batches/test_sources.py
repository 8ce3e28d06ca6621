import csv
import gzip
import io
import json
import random
import tracemalloc
from itertools import product

import datasets
import huggingface_hub
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scalewidget.batches import json_records
from scalewidget.batches.sources import open_texts

A, B = "The ferry leaves at six, in the dark.", "Café crème; it is not bread."
TABLE = {"id": [1, 2], "Text": [A, B]}


def read(texts=None, path=None, name=None, **options):
    return list(open_texts(texts, path, name, seq_len=8, **options))


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


FILES = {
    "bom-crlf.txt": f"\ufeff{A}\r\n\r\n{B}\r\n",
    "cr.TXT": f"{A}\r{B}",
    "utf16.txt": f"{A}\n{B}".encode("utf-16"),
    "utf16-unmarked.txt": f"{A}\n{B}".encode("utf-16-le"),
    "utf32.txt": f"{A}\n{B}".encode("utf-32"),
    "utf16-big.txt": f"\ufeff{A}\n{B}".encode("utf-16-be"),
    "zipped.txt.gz": gzip.compress(f"{A}\n{B}".encode()),
    "excel.csv": f'\ufeffid;Text\r\n1;{A}\r\n;\r\n\r\n2;"{B}"\r\n',
    "hint.csv": f"sep=|\nid|text\n1|{A}\n2|{B}\n",
    "title.csv": f'My export,,\n,,\nid,Remark,stars\n1,"{A}",5\n2,{B},4\n',
    "groups.csv": f'key,answers\nid,remark\n1,"{A}"\n2,{B}\n',
    "spaced.csv": f'id, text\n1, "{A}"\n2, "{B}"\n',
    "one-column.csv": f"text\n{A}\n{B}\n",
    "one-named-column.csv": f'remark\n"{A}"\n{B}\n',
    "no-header.csv": f'1,"{A}"\n2,{B}\n',
    "only-prose.csv": f"{A}\n{B}\n",
    "joined.csv": f'id,text\n1,"{A}"\nid,text\n2,{B}\0\n',
    "tabs.tsv": f"label\tsentence\nsea\t{A}\nfood\t{B}\n",
    "title-no-header.csv": f'My export\n\n"{A}",1\n{B},2\n"",3\n',
    "tabs-named-csv.csv": f"1\t{A}\n2\t{B}\n",
    "decimal-commas.csv": f'0,5;{A}\n1,5;"{B}"\n',
    "comment-no-header.csv": f'# Source: a survey\n"{A}",1\n{B},2\n',
    "short-rows.csv": f'score;remark;day\n0,5;"{A}";Monday\n1,5;"{B}"\n',
    "strings.json": json.dumps([A, B]),
    "records.json": json.dumps([{"Text": A}, {"Text": None}, {"Text": B}], indent=2),
    "columns.json": json.dumps(TABLE),
    "wrapped.json": json.dumps({"version": "v1", "data": [{"text": A}, {"text": B}]}),
    "nan.json": json.dumps([{"text": A, "x": float("nan")}, {"text": B}]),
    "sheet.json": json.dumps([["id", "Text"], [1, A], [2, B]]),
    "nested.json": json.dumps({"book": {"title": "Two lines", "text": [A, B]}}),
    "lines.jsonl": f'\ufeff{{"body": "{A}"}}\r\n\r\n{{"body": "{B}"}}',
    "chat.jsonl": json.dumps({"messages": [{"role": "user", "content": t} for t in (A, B)]}),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, tmp_path):
    assert read(path=saved(tmp_path, name, FILES[name])) == [A, B]


TEXTS = [A, B, *(f"This is sentence number {i} of the corpus." for i in range(10))]
INDEXES = {
    "numbers": range(12),
    "shuffled": [5, 11, 3, 0, 1, 2, 10, 4, 9, 8, 7, 6],
    "names": [f"row {i}" for i in range(12)],
    "dates": pd.date_range("2024-01-01", periods=12),
}


@pytest.mark.filterwarnings("ignore:.*epoch")
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "values"])
def test_every_orient_of_pandas(orient, tmp_path):
    path = tmp_path / "a.json"
    for index, name, rows in product(INDEXES.values(), ("text", "remark", 0), (12, 2)):
        frame = pd.DataFrame({"label": range(12), name: TEXTS}, index=index)[:rows]
        if rows > 2 or name == "text":  # a square table may give no sign of which way it lies
            frame.to_json(path, orient=orient)
            assert read(path=path) == TEXTS[:rows], (index, name, rows)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_column_of_a_pandas_file_is_chosen_by_its_name(orient, tmp_path):
    frame = pd.DataFrame({"question": [A, None, A], "answer": [B, A, None], "ids": [[1], [], [2]]})
    path = saved(tmp_path, "a.json", frame.to_json(orient=orient))
    assert read(path=path, name="answer") == [B, A]
    with pytest.raises(ValueError, match=r"unclear.*'question', 'answer'"):
        read(path=path)


@pytest.mark.parametrize("orient", ["index", "records", "split", "table"])
def test_a_series_of_pandas(orient, tmp_path):
    content = pd.Series([A, None, B]).to_json(orient=orient)
    assert read(path=saved(tmp_path, "a.json", content)) == [A, B]


QUOTES = {
    "opens": {1: '"An open quote, and no end.'},
    "opens the first line": {0: '"An open quote, and no end.'},
    "opens twice": {1: '"One begins here.', 4: '"So does another.'},
    "spans rows": {1: '"A speech begins.', 4: 'And here it ends."'},
    "speech": {
        1: '"Wait," she said to him.',
        2: '"All of this is quoted."',
        3: 'A 5" disk of old.',
    },
}


@pytest.mark.parametrize("name", QUOTES)
@pytest.mark.parametrize("header", ["id\ttext\n", "id\tremark\n", "My export\n\nid\ttext\n", ""])
@pytest.mark.parametrize("before", [0, 300])
def test_quotes_are_text_in_a_tsv_that_quotes_nothing(name, header, before, tmp_path):
    texts = [A] * before + [QUOTES[name].get(i, text) for i, text in enumerate(TEXTS)]
    content = header + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts))
    assert read(path=saved(tmp_path, "a.tsv", content)) == texts


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("header", [False, ["text", "label"], ["remark", "label"]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_pandas_writes_is_read_back(name, separator, header, quoting, tmp_path):
    for form in ("Q:\t{}", '"{}" is what he said.', "{}\nAnd a second line."):
        texts = [form.format(text) for text in TEXTS]
        frame = pd.DataFrame({"text": texts, "label": range(12)})
        frame.to_csv(tmp_path / name, sep=separator, header=header, index=False, quoting=quoting)
        assert read(path=tmp_path / name) == texts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("l'été à Noël où ça", "cp1252"), ("\x1b[31mred\x1b[0m log", "utf-8"), ("今日は", "utf-8")],
)
def test_text_that_misleads_encoding_detectors(text, encoding, tmp_path):
    content = f"{text}\n".encode(encoding) * 110_000
    assert set(read(path=saved(tmp_path, "a.txt", content))) == {text}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text", ["Паром уходит в шесть, в темноте.", "├── src │ └── a.py", "cafÃ© is how it was typed"]
)
def test_unicode_is_never_taken_for_a_code_page(text, encoding, tmp_path):
    content = f"{A}\n{text}\n".encode(encoding)
    source = open_texts(None, saved(tmp_path, "a.txt", content), None, seq_len=8)
    assert (list(source), source.notices) == ([A, text], [])


@pytest.mark.parametrize("first", [A, f"A bell \a rings. {A}"])
def test_a_file_whose_first_megabyte_is_ascii_is_utf8(first, tmp_path):
    path = saved(tmp_path, "a.txt", "\n".join([first, *[A] * 30_000, B]))
    source = open_texts(None, path, None, seq_len=8)
    assert (list(source)[-1], source.notices) == (B, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_first_megabyte_may_end_inside_a_character(encoding, tmp_path):
    for start in ("", "a", "ab", "abc"):
        text = start + "We ate 寿司 😊😊😊😊 today. " * 40_000
        path = saved(tmp_path, "a.json", f'["{text}"]'.encode(encoding))
        assert read(path=path) == [text]


def test_windows_encoding_is_read_with_a_notice(tmp_path):
    source = open_texts(None, saved(tmp_path, "a.txt", B.encode("cp1252")), None, seq_len=8)
    assert list(source) == [B]
    assert "Windows-1252" in source.notices[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f"question,answer\n{B},{B}\n", "'question', 'answer'.*dataset_name='question'"),
        ("a.csv", "id,label\n1,sea\n", "unclear which column"),
        ("a.csv", "x,y\n1,2\n", "No column.*'x', 'y'"),
        ("a.csv", f"id,text\n1,{A}\n", "line 2 has 3 cells, not 2.*quotes"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "quote opened on line 2"),
        ("a.csv", "id,text,label\n1,,by the sea\n", "no text"),
        ("a.txt", "\n \n", "no text"),
        ("a.txt", bytes(range(8)) * 9, "binary data"),
        ("a.jsonl", '{"text": "a"}\n{text: 1}\n', "line 2 is not valid JSON"),
        ("a.json", '["a", "b"', "not valid JSON"),
        ("a.parquet", "not parquet", "Could not read 'a.parquet'"),
        ("a.txt.gz", "not zipped", "Could not read 'a.txt.gz'"),
        ("a.xlsx", "PK", r"not a \.txt, \.csv"),
    ],
)
def test_unclear_files_say_why(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(path=saved(tmp_path, name, content))


def test_dataset_name_picks_a_files_column(tmp_path):
    path = saved(tmp_path, "a.csv", f'question,Answer\n"{A}",{B}\n')
    assert read(path=path, name="answer") == [B]
    with pytest.raises(ValueError, match=r"no column 'reply'.*'question', 'answer'"):
        read(path=path, name="reply")


@pytest.mark.parametrize("location", ["missing.csv", "./missing", "a/b/c"])
def test_missing_file_is_not_looked_for_on_the_hub(location):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        read(path=location)


def test_a_path_given_as_texts_is_read_not_tokenized(tmp_path):
    assert read(str(saved(tmp_path, "a.txt", A))) == [A]
    assert read("Save it as notes.txt") == ["Save it as notes.txt"]


@pytest.mark.parametrize(
    ("name", "head", "record"),
    [("a.txt", "", A), ("a.csv", "text\n", f"{A}\n"), ("a.json", "[", f'{{"text": "{A}"}},')],
)
def test_huge_files_are_streamed(name, head, record, tmp_path):
    source = open_texts(None, saved(tmp_path, name, head + record * 600_000), None, seq_len=8)
    tracemalloc.start()
    first = next(iter(source))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    source.close()
    assert first.startswith(A)
    assert peak < 5e6  # the file has over 20 MB


CELLS = st.lists(st.text('ab ,;"\n\t{}[]\\é', max_size=20).map(lambda t: f"x{t}y"), min_size=1)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(CELLS, st.sampled_from(",;\t"))
def test_any_cells_survive_csv(tmp_path_factory, cells, separator):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows([("id", "text"), *enumerate(cells)])
    assert read(path=saved(tmp_path_factory.getbasetemp(), "a.csv", out.getvalue())) == cells


@settings(max_examples=60, derandomize=True, deadline=None)
@given(CELLS, st.integers(1, 9))
def test_json_survives_any_chunk_boundary(cells, chunk):
    records = [{"text": cell, "n": -1.5e-7, "ok": False} for cell in cells]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK", chunk)
        assert list(json_records.json_records(io.StringIO(json.dumps(records)))) == records


def test_objects_that_hold_text():
    dataset, frame = datasets.Dataset.from_dict(TABLE), pd.DataFrame(TABLE)
    splits = datasets.DatasetDict(test=dataset.select([0]), train=dataset)
    lazy = (dataset.to_iterable_dataset(), iter([A, None, B]))
    for texts in (dataset, dataset["Text"], splits, frame, frame["Text"], TABLE, *lazy):
        assert read(texts) == [A, B]
    assert read(frame.to_dict()) == [A, B]
    assert read(splits, splits=["test"]) == [A]


def test_parquet_and_dataset_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    dataset = datasets.Dataset.from_dict(TABLE)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "files" / "train.parquet")
    dataset.select([0]).to_parquet(tmp_path / "files" / "test.parquet")
    state = random.getstate()
    for location in ("saved", "files", "files/train.parquet"):
        assert read(path=tmp_path / location) == [A, B]
    assert read(path=tmp_path / "files", splits=["test"]) == [A]
    assert random.getstate() == state


def test_dataset_name_picks_a_configuration(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    configs = [{"config_name": name, "data_files": f"{name}.txt"} for name in "ab"]
    saved(tmp_path, "README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    saved(tmp_path, "a.txt", A)
    saved(tmp_path, "b.txt", B)
    assert read(path=tmp_path, name="b") == [B]
    with pytest.raises(ValueError, match=r"Could not load.*'c'"):
        read(path=tmp_path, name="c")


def test_unreachable_hub_is_a_short_error(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"Salesforce/wikitext.*bundled text") as caught:
        read(path="wikitext", name="wikitext-103-v1")
    assert len(str(caught.value)) < 450
