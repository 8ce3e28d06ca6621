"""Against the real xlnstorch. `make test` unpacks it; expected values are its own `.value`."""

import gc

import pytest
import torch
import torch.nn.functional as F
import xlnstorch as xl
from torch import nn
from xlnstorch.nn import LNSBatchNorm1d, LNSLinear, LNSModule, LNSSequential
from xlnstorch.optim import LNSSGD, LNSAdam

from scalewidget import (
    Observer,
    ScaleWidget,
    TensorboardWriter,
    Tracker,
    graph_to_dataframe,
    make_autograd_graph,
    track_scales,
)
from scalewidget.measure.adapters import lns

from ..compat.conftest import flat, read_events
from ..marks import needs_saved_tensors

NAMES = ["first.weight", "first.bias", "second.weight", "second.bias"]


class Net(LNSModule):
    """With a tensor that is read twice, a view, and a layer in a base of its own."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = LNSLinear(3, 4), LNSLinear(4, 2, weight_f=10, bias_f=10)
        self.seen = {}

    def forward(self, x):
        hidden = self.first(x)
        active = F.relu(hidden)
        added = hidden + active
        viewed = added.view(-1, 4)
        output = self.second(viewed)
        self.seen.update(
            {
                "first:linear#0": hidden,
                ":relu#0": active,
                ":add#0": added,
                "second:view#0": viewed,
                "second:linear#0": output,
            }
        )
        return output


def batch():
    return xl.lnstensor(torch.randn(5, 3, generator=torch.Generator().manual_seed(1)))


def loss_of(output):
    return torch.sum(output * output)


def weights(model):
    found = (name.split(".") for name in NAMES)
    return [getattr(model.get_submodule(path), name) for path, name in found]


def assert_row(row, values):
    values = values.detach()
    found = [row[name] for name in ("mean", "mean_abs", "min", "max", "zeros")]
    expected = [values.mean(), values.abs().mean(), values.min(), values.max(), (values == 0).sum()]
    assert found == pytest.approx([number.item() for number in expected], rel=1e-5, abs=1e-12)
    assert (row["dtype"], row["shape"]) == ("lns", values.shape)


def assert_pass_of_a_twin(table):
    twin = Net()
    loss = loss_of(twin(batch()))
    for tensor in twin.seen.values():
        tensor.lns.retain_grad()
    loss.backward()
    expected = twin.seen | dict(zip(NAMES, weights(twin), strict=True))
    rows = table.set_index(["id", "direction"])
    assert set(table["id"]) == {*expected, ":input#0", "(loss):mul#0", "(loss):sum#0"}
    for name, tensor in expected.items():
        assert_row(rows.loc[name, "fwd"], tensor.value)
        assert_row(rows.loc[name, "bwd"], tensor.grad.value)
    assert_row(rows.loc[":input#0", "fwd"], batch().value)
    assert_row(rows.loc["(loss):sum#0", "fwd"], loss.value)
    assert rows.loc[("(loss):sum#0", "bwd"), "mean"] == 1


def expression():
    a = xl.lnstensor([2.0, -3.0, 0.0], requires_grad=True)
    b = xl.lnstensor([0.5, 4.0, 1.0], requires_grad=True)
    product = a * b
    return torch.sum(product * product + product), {"a": a, "b": b, "product": product}


@needs_saved_tensors
def test_the_graph_of_an_expression():
    loss, names = expression()
    source = make_autograd_graph([loss], params=names, show_saved=True).source
    assert source.count("LNSMulFunctionBackward") == 2
    assert source.count("->") == 8
    assert all(name in source for name in ("product", "[3] lns", "LNSSumFunctionBackward"))
    model = Net()
    source = make_autograd_graph(model(batch()), params=dict(model.named_parameters())).source
    assert all(name in source for name in NAMES)
    assert "_lns" not in source


def test_from_tensor_shows_values_and_leaves_the_graph_usable():
    loss, names = expression()
    rows = ScaleWidget.from_tensor(loss, names).run.scales().set_index(["id", "direction"])
    assert names["a"].grad is None
    names["product"].lns.retain_grad()
    loss.backward()
    assert names["a"].grad.value.tolist() == pytest.approx([1.5, -92, 1], rel=1e-5)
    for id_, tensor in {"a": names["a"], "b": names["b"], ":mul#0": names["product"]}.items():
        assert_row(rows.loc[id_, "fwd"], tensor.value)
        assert_row(rows.loc[id_, "bwd"], tensor.grad.value)
    assert_row(rows.loc[":sum#0", "fwd"], loss.value)
    assert_row(rows.loc[":add#0", "bwd"], torch.ones(3))
    freed = ScaleWidget.from_tensor(loss, names).run.scales().set_index(["id", "direction"])
    assert_row(freed.loc["a", "bwd"], names["a"].grad.value)


def test_from_tensor_across_a_change_of_base():
    model, twin = Net(), Net()
    widget = ScaleWidget.from_tensor(loss_of(model(batch())), model.named_parameters())
    rows = widget.run.scales().set_index(["id", "direction"])
    loss_of(twin(batch())).backward()
    for name, weight in zip(NAMES, weights(twin), strict=True):
        assert_row(rows.loc[name, "bwd"], weight.grad.value)
    changed = rows.loc[(":change_base#0", "bwd"), "mean_abs"]
    gradients = [weight.grad.value.abs().mean().item() for weight in weights(twin)[2:]]
    assert any(changed == pytest.approx(value, rel=1e-3) for value in gradients)


def test_the_probe_shows_values_and_leaves_gradients_alone():
    model, twin = Net(), Net()
    for net in (model, twin):
        loss_of(net(batch() * 2)).backward()
    with Tracker(model, inputs=batch(), loss_fn=loss_of) as tracker:
        assert_pass_of_a_twin(tracker.run.scales())
    for net in (model, twin):
        loss_of(net(batch())).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


def test_a_probe_with_no_loss_is_seeded_at_unit_scale():
    model = LNSSequential(LNSLinear(3, 40), LNSBatchNorm1d(40))
    running = model[1].running_mean.value
    with Tracker(model, inputs=batch()) as tracker:
        last = tracker.run.scales().iloc[-1]
    assert last["direction"] == "bwd"
    assert (last["rms"], last["mean"]) == pytest.approx((1, 0), abs=0.15)
    assert torch.equal(model[1].running_mean.value, running)


@pytest.mark.parametrize("optimizer_class", [LNSSGD, LNSAdam])
def test_training_shows_values_and_is_unchanged(optimizer_class):
    def train(model):
        optimizer, expected = optimizer_class(model.lns_parameters(), lr=0.01), {}
        for step in (1, 2, 3):
            model.zero_grad()
            loss = loss_of(model(batch()))
            loss.backward()
            before = flat(weight.value for weight in weights(model))
            optimizer.step()
            after = flat(weight.value for weight in weights(model))
            gradient = flat(weight.grad.value for weight in weights(model)).norm().item()
            expected |= {
                (step, "", "loss"): loss.item(),
                (step, "", "lr"): 0.01,
                (step, "", "weight_norm"): after.norm().item(),
                (step, "", "grad_norm"): gradient,
                (step, "", "grad_norm_unclipped"): gradient,
                (step, "second.bias", "grad_norm"): model.second.bias.grad.value.norm().item(),
            }
            if step != 2:
                expected[step, "", "update_ratio"] = ((after - before).norm() / after.norm()).item()
        return expected, loss

    model, twin = Net(), Net()
    expected, _ = train(twin)
    with ScaleWidget(model, every=3) as widget:
        _, loss = train(model)
        widget.record(mine=loss)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert_pass_of_a_twin(widget.run.scales(1))
    expected[3, "", "mine"] = loss.item()
    history = widget.run.history().set_index(["step", "name", "metric"])["value"]
    assert {key: history[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert not [finding for finding in widget.run.findings() if finding.severity == "error"]


def test_the_reference_apis_show_values(tmp_path):
    model = Net()
    tracked = track_scales(model)
    loss_of(tracked(batch())).backward()
    weight, gradient = model.first.weight.value, model.first.weight.grad.value
    table = graph_to_dataframe(tracked.scales_graph())
    found = table[table["layer"] == "first.weight"]["absolute maximum"].tolist()
    assert found == [weight.abs().max().item(), gradient.abs().max().item()]
    observer = Observer(model)
    total = flat(w.grad.value for w in weights(model)).norm().item()
    assert observer.get_gradient_norm()["total_model"].item() == pytest.approx(total)
    assert torch.equal(observer.get_weights()["total_model"][0], weight)
    with TensorboardWriter(tmp_path, 1, should_log_learning_rate=True) as writer:
        writer.log_batch(model, LNSSGD(model.lns_parameters(), lr=0.5), None, {}, [], None)
    scalars, _ = read_events(tmp_path / "log/train")
    tags = ("parameter_mean", "gradient_mean", "learning_rate")
    found = [scalars[f"{tag}/first.weight"][1] for tag in tags]
    assert found == pytest.approx([weight.mean().item(), gradient.mean().item(), 0.5])


def test_nothing_is_kept_and_ordinary_names_are_left_alone():
    gc.collect()
    before = set(lns.known)
    with Tracker(model := Net(), inputs=batch()) as tracker:
        assert set(lns.known) - before
    del model, tracker
    gc.collect()
    assert set(lns.known) <= before
    plain = nn.ParameterDict({"weight_lns": torch.full((4,), 3.0)})
    with Tracker(plain) as tracker:
        tracker.step()
    norms = tracker.run.history(names="weight_lns", metrics="weight_norm")
    assert norms["value"].tolist() == [6]
