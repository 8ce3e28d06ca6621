import gc
import io
import logging
import math
import sys

import numpy as np
import pytest
import torch
from torch import nn

from scalewidget import Observer, TensorboardWriter, Tracker
from scalewidget.torch_api import intercept

from .conftest import flat, read_events


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.rnn = nn.Linear(3, 4), nn.Linear(4, 4), nn.RNN(4, 2)
        self.first.bias.requires_grad_(False)
        for module in self.children():
            module.should_log_activations = True

    def forward(self, x):
        return self.rnn(self.second(self.first(x)))[0].square().mean()


def assert_histogram_of(histogram, tensor):
    values = flat([tensor]).numpy()
    facts = [histogram.num, histogram.min, histogram.max, histogram.sum, histogram.sum_squares]
    expected = [len(values), values.min(), values.max(), values.sum(), values @ values]
    assert facts == pytest.approx(expected, rel=1e-5, abs=1e-6)
    counts, edges = np.histogram(values, len(histogram.bucket))
    assert (histogram.bucket, histogram.bucket_limit) == (counts.tolist(), edges[1:].tolist())


@pytest.mark.parametrize("counted_by_user", [False, True])
def test_two_epochs_write_every_tag_at_its_steps(tmp_path, counted_by_user):
    model, step, expected, tensors = Net(), 0, {}, {}
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    counter = (lambda: step) if counted_by_user else None
    writer = TensorboardWriter(tmp_path, 2, 3, 2, True, True, counter)
    writer.enable_activation_logging(model)
    writer.enable_activation_logging(model)

    def expect(tag, value):
        expected.setdefault(tag, {})[step] = pytest.approx(float(value), rel=1e-5, abs=1e-7)

    for sizes in ([1, 2, 3], [5, 5, 8]):
        writer.reset_epoch()
        for index, size in enumerate(sizes):
            step += 1
            x = torch.randn(size + 2, 3)
            optimizer.zero_grad()
            loss = model(x)
            loss.backward()
            due = writer.should_log_this_batch(), writer.should_log_histograms_this_batch()
            assert due == (step % 2 == 0, step % 3 == 0)
            tensors["first", step] = x @ model.first.weight.T + model.first.bias
            before = {name: p.detach().clone() for name, p in model.named_parameters()}
            optimizer.step()
            updates = {name: p.detach() - before[name] for name, p in model.named_parameters()}
            tensors["second.weight", step] = model.second.weight.clone()
            group = [{"tokens": {"ids": x[:size]}, "name": "a"}, (x[size:],)]
            writer.log_batch(model, optimizer, 1.5, {"loss": loss, "acc": 0.5}, group, updates)

            if index % 2 == 0:
                expect("current_batch_size", size + 2)
                expect("mean_batch_size", np.mean(sizes[: index + 1]) + 2)
            for name, p in model.named_parameters():
                if due[1]:
                    expect(
                        f"gradient_update/{name}", flat([updates[name]]).norm() / flat([p]).norm()
                    )
                if due[0]:
                    expect(f"learning_rate/{name}", 0.25 * p.requires_grad)
                    for kind, t in (("parameter", p), ("gradient", p.grad))[: 1 + p.requires_grad]:
                        expect(f"{kind}_mean/{name}", flat([t]).mean())
                        expect(f"{kind}_std/{name}", flat([t]).std())
            if due[0]:
                expect("loss/loss_train", loss.item())
                expect("epoch_metrics/loss", loss.item())
                expect("epoch_metrics/acc", 0.5)
                expect("gradient_norm", 1.5)
        writer.add_train_scalar("after_the_epoch", 9)
        expect("after_the_epoch", 9)
    writer.close()

    scalars, histograms = read_events(tmp_path / "log/train")
    assert scalars == expected
    assert {tag: list(steps) for tag, steps in histograms.items()} == {
        **{f"parameter_histogram/{name}": [3, 6] for name, _ in model.named_parameters()},
        **{f"activation_histogram/{m}": [3, 6] for m in ("first", "second", "rnn_0", "rnn_1")},
    }
    assert histograms["activation_histogram/first"][6].max == pytest.approx(
        tensors["first", 6].max().item()
    )
    assert_histogram_of(
        histograms["parameter_histogram/second.weight"][3], tensors["second.weight", 3]
    )


def test_switched_off_statistics_and_chosen_histograms(tmp_path):
    model = Net()
    model.get_parameters_for_histogram_tensorboard_logging = lambda: ["first.weight"]
    with TensorboardWriter(tmp_path, 1, 1, should_log_parameter_statistics=False) as writer:
        writer.log_batch(model, torch.optim.SGD(model.parameters()), 1, {"loss": 2}, [], None)
    scalars, histograms = read_events(tmp_path / "log/train")
    assert scalars == {"loss/loss_train": {1: 2}, "epoch_metrics/loss": {1: 2}}
    assert list(histograms) == ["parameter_histogram/first.weight"]


def test_metrics_memory_and_timestep_zero(tmp_path, caplog):
    with TensorboardWriter(tmp_path) as writer, caplog.at_level(logging.INFO):
        writer.get_batch_num_total = lambda: 12
        writer.log_metrics({"f1": 0.5, "n": None}, {"f1": 0.25, "bleu": 8}, 0, True)
        writer.add_train_scalar("a", np.float32(1), timestep=0)
        writer.add_validation_scalar("b", torch.tensor([2]))
        writer.log_memory_usage({0: 2**20, 1: 2**21}, {3: 2**19})
    assert read_events(tmp_path / "log/train")[0] == {
        "f1": {0: 0.5},
        "a": {0: 1},
        "memory_usage/worker_0_cpu": {12: 1},
        "memory_usage/worker_1_cpu": {12: 2},
        "memory_usage/cpu": {12: 3},
        "memory_usage/gpu_3": {12: 0.5},
    }
    validation = {"f1": {0: 0.25}, "bleu": {0: 8}, "b": {12: 2}}
    assert read_events(tmp_path / "log/validation")[0] == validation
    lines = [" ".join(message.split()) for message in caplog.messages]
    assert {"f1 | 0.500 | 0.250", "bleu | N/A | 8.000"} <= set(lines)


def test_odd_tensors_never_raise(tmp_path):
    model = nn.ModuleDict({"table": nn.Embedding(9, 1, sparse=True), "lazy": nn.LazyLinear(2)})
    model.odd = nn.ParameterDict({"empty": torch.zeros(0), "nan": torch.tensor([math.nan, 2])})
    model.table(torch.tensor([1, 1, 4])).sum().backward()
    half = torch.tensor([1, 2, 300], dtype=torch.bfloat16)
    with TensorboardWriter(tmp_path, 1, 1, 1) as writer:
        writer.log_batch(model, None, None, {"none": torch.zeros(0)}, [], {})
        outputs = {"half": half, "ids": torch.arange(3), "nan": half * math.nan, "none": None}
        writer.log_activation_histogram(outputs, "out")
        writer.add_train_histogram("array", np.arange(4))
    scalars, histograms = read_events(tmp_path / "log/train")
    assert scalars["gradient_mean/table.weight"] == {1: 1.5}
    assert math.isnan(scalars["parameter_mean/odd.nan"][1])
    assert not [tag for tag in (*scalars, *histograms) if "empty" in tag or "none" in tag]
    assert histograms["parameter_histogram/odd.nan"][1].num == 1
    assert "out_nan" not in histograms
    assert_histogram_of(histograms["out_half"][1], half)
    assert_histogram_of(histograms["out_ids"][1], torch.arange(3))
    assert_histogram_of(histograms["array"][1], torch.arange(4))


def test_activation_logging_leaves_nothing_behind(tmp_path):
    gc.collect()
    model, before = Net(), intercept.state.watchers
    for end in (TensorboardWriter.close, lambda _: None):
        writer = TensorboardWriter(tmp_path, histogram_interval=1)
        writer.enable_activation_logging(model)
        saved = io.BytesIO()
        torch.save(model, saved)
        assert b"scalewidget" not in saved.getvalue()
        with torch.no_grad():
            model.eval()(torch.ones(2, 3))
        assert intercept.state.watchers != before
        end(writer)
        del writer
        assert intercept.state.watchers == before
    assert read_events(tmp_path / "log/train") == ({}, {})


def test_no_folder_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with TensorboardWriter(None, 1, 1, 1) as writer:
        writer.log_batch(Net(), None, None, {"loss": 1}, [], None)
    assert not list(tmp_path.iterdir())


def test_bad_input(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="summary_interval must be at least 1"):
        TensorboardWriter(tmp_path, 0)
    with pytest.raises(TypeError, match=r"'x' has shape \[2\]"):
        TensorboardWriter().add_train_scalar("x", torch.ones(2))
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ImportError, match=r"scalewidget\[tensorboard\]"):
        TensorboardWriter(tmp_path)


def test_a_run_exports_its_history_and_histograms(tmp_path):
    model, expected = Net(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with Tracker(model) as tracker:
        for step in (1, 2, 3):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 3))
            loss.backward()
            optimizer.step()
            tracker.record({"val/acc": step / 4})
            counts = Observer(model, sink=tracker).log_histograms()[
                "histogram/weights/rnn.bias_hh_l0"
            ]
            for tag, value in {
                "loss": loss.item(),
                "lr": 0.5,
                "val/acc": step / 4,
                "weight_norm": flat(model.parameters()).norm().item(),
                "weight_norm/rnn": flat(model.rnn.parameters()).norm().item(),
                "grad_norm/first.weight": flat([model.first.weight.grad]).norm().item(),
            }.items():
                expected.setdefault(tag, {})[step] = pytest.approx(value, rel=1e-5)
    tracker.run.to_tensorboard(tmp_path / "events")
    scalars, histograms = read_events(tmp_path / "events")
    assert {tag: scalars[tag] for tag in expected} == expected
    assert sum(map(len, scalars.values())) == len(tracker.run.history())
    assert histograms["histogram/weights/rnn.bias_hh_l0"][3].bucket == counts.counts.tolist()
