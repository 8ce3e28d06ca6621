import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import scalewidget
from scalewidget import Observer, ScaleWidget, TensorboardWriter, Tracker

from .conftest import flat, read_events

BLOCKS = [
    "0.self_attn.in_proj_weight",
    "0.self_attn.in_proj_bias",
    "0.self_attn.out_proj",
    "0.linear1",
    "0.linear2",
    "0.norm1",
    "1",
]


@pytest.fixture
def model():
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, 0.0), nn.Linear(4, 3))
    model[0].norm2.requires_grad_(False)
    model(torch.randn(5, 4)).square().sum().backward()
    return model


def part(model, key, kind="weights"):
    prefix = "" if key == "total_model" else f"{key}."
    chosen = [p for n, p in model.named_parameters() if f"{n}.".startswith(prefix)]
    return flat(p if kind == "weights" else p.grad for p in chosen if p.requires_grad)


def holding(*tensors):
    return Observer(nn.ParameterList(tensors))


@pytest.mark.parametrize("kind", ["weight", "gradient"])
@pytest.mark.parametrize(("strategy", "keys"), [("all", ["total_model"]), ("block", BLOCKS)])
def test_norms_tensors_and_statistics(model, kind, strategy, keys):
    observer = Observer(model)
    norms = getattr(observer, f"get_{kind}_norm")(strategy)
    tensors = getattr(observer, f"get_{kind}s")(strategy)
    statistics = observer.get_statistics(f"{kind}s", strategy)
    assert list(norms) == list(tensors) == list(statistics) == keys
    assert observer.get_something(f"{kind}_norm", strategy) == norms
    for key in keys:
        values = part(model, key, f"{kind}s")
        torch.testing.assert_close(norms[key], values.norm().float())
        assert torch.equal(flat(tensors[key]), values)
        assert not any(tensor.requires_grad for tensor in tensors[key])
        expected = [values.mean(), values.std(), values.median(), values.var()]
        expected = zip(("mean", "std", "median", "variance"), expected, strict=True)
        torch.testing.assert_close(statistics[key], {k: v.float() for k, v in expected})


def test_whole_classes_and_targets(model):
    observer = Observer(model, no_split_classes=["TransformerEncoderLayer"])
    assert list(observer.get_weights("block")) == ["0", "1"]
    assert list(observer.get_weights("block", ["MultiheadAttention"])) == [
        "0.self_attn",
        *BLOCKS[3:],
    ]
    observer = Observer(model, target_modules=["attn", "linear2"])
    assert observer.get_something_from_targets(type) == {
        "0.self_attn": nn.MultiheadAttention,
        "0.linear2": nn.Linear,
    }
    norms = observer.get_weight_norm("all")
    assert norms["0.self_attn"].item() == pytest.approx(part(model, "0.self_attn").norm().item())
    assert list(observer.log_weight_norm()) == [f"observer/weight_norm/{key}" for key in norms]


def test_module_functions_and_their_mapping(model, monkeypatch):
    names = ["weight_norm", "gradient_norm", "weights", "gradients"]
    assert Observer.function_mapping == {n: getattr(scalewidget, f"{n}_fn") for n in names}
    monkeypatch.setitem(Observer.function_mapping, "signs", lambda m: [m[1].bias * 0 + 7])
    assert Observer(model).get_statistics("signs")["total_model"]["median"] == 7


def test_scalar_keys(model):
    observer, keys = Observer(model), ["total_model", *BLOCKS]
    logged = observer.log_weight_norm() | observer.log_gradient_norm() | observer.log_statistics()
    expected = {}
    for kind in ("weight", "gradient"):
        for key in keys:
            values = part(model, key, f"{kind}s")
            expected[f"observer/{kind}_norm/{key}"] = values.norm().float()
            for name in ("mean", "std", "median"):
                expected[f"statistics/{kind}/{key}/{name}"] = getattr(values, name)().float()
    torch.testing.assert_close(logged, expected)
    assert list(observer.log_weight_norm("s/", "all", "d/")) == ["s/weight_norm/d/total_model"]
    assert list(observer.log_gradient_norm("s/", "block", ["Sequential"], "d")) == ["s/d"]
    assert next(iter(observer.log_statistics("all", None, "s/"))) == "s/weight/total_model/mean"


def test_histograms_match_numpy(model):
    observer = Observer(model)
    logged = observer.log_weights_distribution() | observer.log_gradients_distribution()
    logged |= observer.log_histograms(prefix="p/")
    expected = {}
    for kind in ("weights", "gradients"):
        expected |= {f"observer/{kind}/{k}": part(model, k, kind) for k in ["total_model", *BLOCKS]}
        names = [name for name, p in model.named_parameters() if p.requires_grad]
        expected |= {f"histogram/p/{kind}/{name}": part(model, name, kind) for name in names}
    assert logged.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_equal(tuple(logged[key]), np.histogram(values.numpy(), 16))
    ((key, (counts, _)),) = observer.log_distribution("weights", 3, "s/", desc="d/").items()
    assert (key, len(counts)) == ("s/weights/d/total_model", 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_dtypes_do_not_overflow(dtype):
    observer = holding(torch.full((400,), 2.0**14, dtype=dtype))
    assert observer.get_weight_norm()["total_model"] == 20 * 2**14
    assert observer.log_statistics()["statistics/weight/total_model/median"] == 2**14
    assert observer.log_histograms()["histogram/weights/0"].counts.sum() == 400


@pytest.mark.parametrize(
    "values",
    [
        [torch.tensor([1e308, -1e308, 3.0, 2.0], dtype=torch.float64)],
        [torch.tensor([1.0, math.nextafter(1, 2)], dtype=torch.float64)],
        [torch.tensor([3.0, 1.0]).expand(5, 2), torch.tensor([9.0] * 3), torch.zeros(0)],
        [torch.linspace(-1, 3, 700_001).half(), torch.tensor([1e30])],
    ],
)
def test_medians_are_exact(values):
    observer = holding(*values)
    assert observer.get_statistics("weights")["total_model"]["median"] == flat(values).median()
    (counts, _), *_ = observer.log_weights_distribution().values()
    assert counts.sum() == len(flat(values))


def test_sparse_gradients_count_their_zeros():
    table = nn.Embedding(5, 2, sparse=True)
    (table(torch.tensor([1, 1, 3])) * torch.tensor([1.0, -2])).sum().backward()
    observer, dense = Observer(table), flat([table.weight.grad])
    assert observer.get_gradient_norm()["total_model"] == dense.norm() == 5
    assert torch.equal(observer.get_gradients()["total_model"][0].flatten(), dense.float())
    found = observer.get_statistics("gradients")["total_model"]
    assert [found["std"].item(), found["median"].item()] == pytest.approx([dense.std().item(), 0])
    np.testing.assert_equal(
        observer.log_distribution("gradients")["observer/gradients/total_model"].counts,
        np.histogram(dense.numpy(), 16)[0],
    )


def test_missing_empty_and_nan_tensors():
    observer = holding(torch.zeros(0), torch.tensor([math.nan, 1, math.inf]))
    assert observer.log_gradient_norm()["observer/gradient_norm/total_model"] == 0
    assert observer.get_statistics("gradients")["total_model"]["mean"].isnan()
    assert observer.log_gradients_distribution() == {}
    logged = observer.log_statistics("all") | observer.log_weight_norm(strategy="all")
    assert [value.isnan() for value in logged.values()] == [True] * 4
    assert {k: v.counts.sum() for k, v in observer.log_histograms().items()} == {
        "histogram/weights/1": 1
    }


@pytest.mark.parametrize("kind", [Tracker, ScaleWidget])
def test_a_tracker_gets_scalars_and_histograms_in_the_same_step(kind):
    model = nn.Linear(3, 2)
    optimizer, norms = torch.optim.SGD(model.parameters(), 0.1), []
    with kind(model) as sink:
        observer = Observer(model, sink=sink)
        for _ in range(3):
            model(torch.randn(4, 3)).square().sum().backward()
            norms.append(flat(p.grad for p in model.parameters()).norm().item())
            observer.log_gradient_norm()
            optimizer.step()
            logged = observer.log_histograms()
            optimizer.zero_grad()
    history = sink.run.history(metrics="observer/gradient_norm/total_model")
    assert history["step"].tolist() == [1, 2, 3]
    assert history["value"].tolist() == pytest.approx(norms)
    held = sink.run._data.histograms["histogram/gradients/weight"]
    assert list(held) == [1, 2, 3]
    np.testing.assert_equal((held[3].counts, held[3].edges), logged["histogram/gradients/weight"])


def test_a_tensorboard_sink(model, tmp_path):
    with TensorboardWriter(tmp_path, get_batch_num_total=lambda: 7) as writer:
        observer = Observer(model, sink=writer)
        norm = observer.log_weight_norm()["observer/weight_norm/1"]
        counts = observer.log_histograms()["histogram/weights/1.weight"].counts
    scalars, histograms = read_events(tmp_path / "log/train")
    assert scalars["observer/weight_norm/1"] == {7: norm}
    assert histograms["histogram/weights/1.weight"][7].bucket == counts.tolist()


def test_any_logger_and_an_active_wandb_run(model, monkeypatch):
    calls = []
    wandb = SimpleNamespace(run=None, log=calls.append, Histogram=lambda np_histogram: "converted")
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    Observer(model).log_weight_norm()
    wandb.run = object()
    logged = Observer(model, sink=SimpleNamespace(log=calls.append)).log_weight_norm()
    Observer(model).log_distribution("weights")
    assert calls == [logged, {"observer/weights/total_model": "converted"}]


def test_bad_input(model):
    observer = Observer(model)
    for call, error, message in [
        (lambda: observer.get_weights("both"), ValueError, "one of 'all', 'block'[.]"),
        (lambda: observer.log_statistics("blocks"), ValueError, "'all', 'block', 'both'"),
        (lambda: observer.get_something("weight"), ValueError, "'weight_norm', 'gradient_norm'"),
        (lambda: observer.log_histograms(0), ValueError, "at least 1"),
        (lambda: observer.log_histograms(10**9), ValueError, "at most 10,000"),
        (lambda: observer.get_something_from_targets(type), ValueError, "target_modules="),
        (lambda: Observer(model, target_modules=["mlp"]).get_weights(), ValueError, "mlp"),
        (lambda: Observer().get_weights(), TypeError, "not NoneType"),
        (lambda: Observer(model, sink="wandb"), TypeError, "sink must be"),
    ]:
        with pytest.raises(error, match=message):
            call()
