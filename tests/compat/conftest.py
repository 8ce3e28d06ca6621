import json

import datasets
import matplotlib
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from scalewidget import sample_text

from ..batches.conftest import bare_tokenizer, seeded, tokenizer  # noqa: F401

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def no_dataset_hub(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def corpus(tmp_path):
    """A dataset folder whose test split has headings and blanks among its long texts."""
    paragraphs = [" ".join(p.split()) for p in sample_text().split("\n\n")]
    test = [text for i, p in enumerate(paragraphs) for text in ("", f"= Part {i} =", p)]
    folder = tmp_path / "corpus"
    folder.mkdir()
    for split, texts in {"test": test, "train": ["Not this split. " * 60] * 9}.items():
        lines = (json.dumps({"text": text}) for text in texts)
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    return str(folder)


def read_events(folder):
    """By TensorBoard's own reader: {tag: {step: value}}, for scalars and for histograms."""
    reader = EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()
    tags = reader.Tags()
    return (
        {t: {e.step: e.value for e in reader.Scalars(t)} for t in tags["scalars"]},
        {t: {e.step: e.histogram_value for e in reader.Histograms(t)} for t in tags["histograms"]},
    )


def flat(tensors):
    return torch.cat([t.detach().to_dense().double().flatten() for t in tensors])
