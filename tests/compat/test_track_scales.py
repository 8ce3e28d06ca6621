import copy
import gc
import operator

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from scalewidget import (
    Tracker,
    graph_to_dataframe,
    prune_non_float_tensors,
    prune_same_scale_tensors,
    prune_selected_nodes,
    track_scales,
)
from scalewidget.torch_api import intercept

METRICS = {
    "mean_abs": "mean absolute value",
    "abs_mean": "absolute mean value",
    "std": "standard deviation",
    "abs_max": "absolute maximum",
    "abs_min": "absolute minimum",
    "numel": "number of elements",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, inputs, labels):
        x = self.table(inputs)
        y = x + self.down(F.gelu(self.up(x)))
        logits = y.view(-1, 8)
        return logits, F.cross_entropy(logits, labels)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def batch():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(20, (3, 5), generator=generator), torch.arange(15) % 8


def graph_of(model, *args):
    tracked = track_scales(model)
    output = tracked(*args)
    (output[1] if isinstance(output, tuple) else output).backward()
    return tracked.scales_graph()


def rows_of(graph):
    return graph_to_dataframe(graph).set_index(["layer", "direction"])


def links(graph):
    return {node.id: [graph.nodes[i].id for i in node.producers] for node in graph.nodes}


def assert_same_metrics(row, data):
    for short, full in METRICS.items():
        floor = 1e-5 * data.mean_abs if short == "abs_mean" else 0
        assert row[full] == pytest.approx(getattr(data, short), rel=1e-4, abs=floor, nan_ok=True)


@pytest.mark.filterwarnings("ignore:std")
def test_every_tensor_and_the_pruning_match_unit_scaling():
    import unit_scaling.transforms as original

    model = Net()
    theirs = original.track_scales(copy.deepcopy(model))
    theirs(*batch())[1].backward()
    expected = original.prune_non_float_tensors(theirs.scales_graph())
    found = graph_of(model, *batch())
    pairs = [
        (expected, found),
        (original.prune_same_scale_tensors(expected), prune_same_scale_tensors(found)),
    ]
    for (their_graph, graph), count in zip(pairs, (12, 11), strict=True):
        nodes = [n for n in their_graph.nodes if "metrics" in n.meta]
        table = graph_to_dataframe(graph)
        assert len(nodes) == count == len(table) / 2
        for weights in (True, False):
            metrics = [n.meta["metrics"] for n in nodes if n.meta["requires_grad"] == weights]
            rows = table[table["weight tensor"] == weights].to_dict("records")
            for both, fwd, bwd in zip(metrics, rows[::2], rows[1::2], strict=True):
                assert_same_metrics(fwd, both.fwd)
                assert_same_metrics(bwd, both.bwd)


@pytest.mark.filterwarnings("ignore")
def test_distilgpt2_parameters_match_unit_scaling():
    import unit_scaling.transforms as original

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.loss_type = "ForCausalLM"
    ids = torch.tensor([[464, 5046, 286, 790, 11192, 273, 6067, 13]])
    arguments = {"input_ids": ids, "labels": ids, "use_cache": False}
    theirs = original.track_scales(model)
    theirs(**arguments).loss.backward()
    tracked = track_scales(model)
    tracked(**arguments).loss.backward()
    rows = rows_of(tracked.scales_graph())

    expected = {
        n.name.replace("_modules", "").replace("_parameters", "").strip("_"): n.meta["metrics"]
        for n in theirs.scales_graph().nodes
        if n.meta.get("requires_grad")
    }
    assert len(expected) == 76
    for name, _ in model.named_parameters():
        metrics = expected[f"l_self_{name.replace('.', '_')}"]
        assert_same_metrics(rows.loc[name, "fwd"], metrics.fwd)
        assert_same_metrics(rows.loc[name, "bwd"], metrics.bwd)


def test_dataframe_columns_and_a_missing_backward():
    tracked = track_scales(nn.Linear(3, 2))
    tracked(torch.ones(1, 3))
    table = graph_to_dataframe(tracked.scales_graph())
    assert list(table) == ["layer", "weight tensor", "direction", "tensor type", *METRICS.values()]
    assert list(table["layer"][::2]) == [":input#0", "weight", "bias", ":linear#0"]
    assert list(table["tensor type"]) == [
        "x",
        "grad_x",
        "w",
        "grad_w",
        "w",
        "grad_w",
        "x",
        "grad_x",
    ]
    assert list(table["direction"]) == ["fwd", "bwd"] * 4
    assert list(table["mean absolute value"].isna()) == [False, True] * 4


def test_dataframe_shows_nans_and_infinities():
    rows = rows_of(
        graph_of(Function(lambda x: (x.log().sum() + (-x).sqrt()).sum()), torch.arange(3.0))
    )
    assert rows.loc[(":log#0", "fwd"), "absolute maximum"] == float("inf")
    assert rows.loc[":sqrt#0", "fwd"][list(METRICS.values())].isna().sum() == 5


def test_float_inputs_get_gradients_but_are_not_changed():
    x = torch.tensor([1.0, -3.0])
    rows = rows_of(graph_of(Function(lambda x: x.mul_(2).square().sum()), x))
    assert rows.loc[(":input#0", "bwd"), "mean absolute value"] == 16
    assert (x.requires_grad, x.tolist()) == (False, [1, -3])


def test_gradients_are_this_pass_alone_and_still_accumulate():
    model = Net()
    model(*batch())[1].backward()
    once = model.up.weight.grad.clone()
    rows = rows_of(graph_of(model, *batch()))
    assert rows.loc[("up.weight", "bwd"), "absolute maximum"] == once.abs().max().item()
    assert torch.equal(model.up.weight.grad, 2 * once)


def test_other_backward_passes_are_ignored():
    model = nn.Linear(1, 1, bias=False)
    tracked = track_scales(model)
    output = tracked(torch.tensor([2.0]))
    model(torch.tensor([100.0])).backward()
    (3 * output).backward()
    assert rows_of(tracked.scales_graph()).loc[("weight", "bwd"), "absolute maximum"] == 6


def test_a_shared_weight_in_reentrant_checkpoints():
    layer = nn.Linear(4, 4)
    model = Function(lambda x: layer(checkpoint(layer, x, use_reentrant=True)).sum())
    model.layer = layer
    rows = rows_of(graph_of(model, torch.randn(2, 4)))
    expected = layer.weight.grad.abs().mean().item()
    assert rows.loc[("layer.weight", "bwd"), "mean absolute value"] == pytest.approx(expected)


def test_the_result_is_the_model_under_the_same_names():
    model = Net()
    tracked = track_scales(model).eval().double()
    assert not model.training
    assert tracked.up is model.up
    assert list(tracked.state_dict()) == list(model.state_dict())
    assert torch.equal(tracked(*batch())[0], model(*batch())[0])
    assert copy.deepcopy(tracked).up is not model.up


def test_a_tracker_on_the_same_model_is_not_disturbed():
    def train(wrap):
        torch.manual_seed(0)
        model = Net()
        optimizer, called = torch.optim.SGD(model.parameters(), 0.1), wrap(model)
        with Tracker(model, every=1) as tracker:
            for _ in range(2):
                called(*batch())[1].backward()
                optimizer.step()
                optimizer.zero_grad()
        return tracker.run.scales(2), tracker.run.history(metrics=["grad_norm", "loss"]), called

    *expected, _ = train(lambda model: model)
    scales, history, tracked = train(track_scales)
    assert scales.equals(expected[0])
    assert history.equals(expected[1])
    table = graph_to_dataframe(tracked.scales_graph())
    assert table["mean absolute value"].tolist() == scales["mean_abs"].tolist()


def test_nothing_stays_installed():
    gc.collect()
    before, tracked = intercept.state.watchers, track_scales(Net())
    tracked(*batch())[1].backward()
    assert intercept.state.watchers == before
    with pytest.raises(IndexError):
        tracked(torch.tensor([99]), None)
    with torch.no_grad():
        tracked(*batch())
    assert intercept.state.watchers == before
    _, loss = tracked(*batch())
    assert not torch.overrides._get_current_function_mode_stack()
    assert intercept.state.watchers != before
    del tracked
    assert intercept.state.watchers == before
    loss.backward()


def test_same_scale_needs_both_directions_and_one_input():
    def function(x):
        flipped = -x  # read twice, like x itself
        return (flipped.view(2, 2).sum() + (flipped * 1.001).sum()) + x.sum()

    graph = graph_of(Function(function), torch.tensor([1.0, 2, 3, 4]))
    assert set(links(graph)) == set(links(prune_same_scale_tensors(graph)))
    chain = graph_of(Function(lambda x: (-x * 1.001).view(2, 2).sum()), torch.arange(4.0))
    assert links(prune_same_scale_tensors(chain)) == {
        ":input#0": [],
        ":mul#0": [":input#0"],
        ":sum#0": [":mul#0"],
    }
    assert list(links(prune_same_scale_tensors(chain, rtol=0.01))) == [":input#0", ":sum#0"]


def test_the_op_that_makes_a_nan_is_never_same_scale():
    tracked = track_scales(Function(torch.sqrt))
    tracked(torch.tensor([1.0, -1.0]))
    assert ":sqrt#0" in links(prune_same_scale_tensors(tracked.scales_graph()))


@pytest.mark.parametrize(
    "add", [torch.add, operator.add, "add", ":add#0", torch.ops.aten.add.Tensor]
)
def test_selected_nodes_go_and_their_neighbours_are_joined(add):
    graph = graph_of(Net(), *batch())
    pruned = prune_selected_nodes(graph, [add, F.gelu, "view"])
    assert links(pruned)[":cross_entropy#0"] == ["table:embedding#0", "down:linear#0"]
    assert links(pruned)["down:linear#0"] == ["up:linear#0", "down.weight", "down.bias"]
    assert (len(pruned.nodes), len(graph.nodes)) == (9, 12)
    assert rows_of(pruned).equals(rows_of(graph).loc[rows_of(pruned).index])
    assert pruned.nodes[pruned.roots[0]].op == "cross_entropy"
    assert pruned.nodes[pruned.outputs["down"]].id == "down:linear#0"
    leaves = [n for n in pruned.graph.nodes if n.kind == "leaf"]
    assert [pruned.nodes[n.row].id for n in leaves] == [n.label for n in leaves]


def test_non_float_tensors_go():
    graph = graph_of(Function(lambda x: torch.fft.fft(x).abs().sum()), torch.arange(4.0))
    assert links(prune_non_float_tensors(graph))[":abs#0"] == [":input#0"]


def test_bad_input():
    graph = graph_of(Net(), *batch())
    with pytest.raises(TypeError, match="not a function"):
        track_scales(lambda x: x)
    with pytest.raises(ValueError, match="Call the model"):
        track_scales(Net()).scales_graph()
    with pytest.raises(TypeError, match="scales_graph"):
        graph_to_dataframe(Net())
    with pytest.raises(ValueError, match="rtol"):
        prune_same_scale_tensors(graph, -1)
    with pytest.raises(TypeError, match="A target is"):
        prune_selected_nodes(graph, [nn.ReLU])
