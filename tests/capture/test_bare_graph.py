"""`ScaleWidget.from_tensor`, against gradients worked out by hand."""

import pytest
import torch

from scalewidget import ScaleWidget


def expression():
    x = torch.tensor([1.0, 3.0], requires_grad=True)
    square = x * x
    return (5 * square).sum(), {"x": x, "square": square}


def explore(loss, names=None):
    """The mean of each measured tensor by id and direction, and the notices."""
    run = ScaleWidget.from_tensor(loss, names).run
    means = run.scales().dropna(subset="mean").set_index(["id", "direction"])["mean"]
    return means.to_dict(), " ".join(run._trace(None).notices)


def test_values_and_gradients():
    means, notices = explore(*expression())
    assert means == {
        **{("x", "fwd"): 2, (":mul#0", "fwd"): 5, (":sum#0", "fwd"): 50},
        **{("x", "bwd"): 20, (":mul#0", "bwd"): 5, (":mul#1", "bwd"): 1, (":sum#0", "bwd"): 1},
    }
    assert not notices


def test_the_graph_and_the_gradients_are_left_as_they_were():
    loss, names = expression()
    names["square"].retain_grad()
    explore(loss, names)
    assert [tensor.grad for tensor in names.values()] == [None, None]
    loss.backward()
    assert [tensor.grad.tolist() for tensor in names.values()] == [[10, 30], [5, 5]]


def test_a_freed_graph_shows_what_is_known():
    loss, names = expression()
    loss.backward()
    means, notices = explore(loss, names)
    assert {key: mean for key, mean in means.items() if key[1] == "bwd"} == {("x", "bwd"): 20}
    assert "already freed" in notices


def test_a_tensor_with_no_graph_says_so():
    means, notices = explore(torch.full((2,), 3.0))
    assert list(means.values()) == [3]
    assert "no graph" in notices


def test_a_non_scalar_is_summed():
    x = torch.ones(3, requires_grad=True)
    means, notices = explore(4 * x, {"x": x})
    assert means["x", "bwd"] == 4
    assert "sum" in notices


def test_a_leaf_alone():
    x = torch.tensor(2.0, requires_grad=True)
    assert explore(x, {"x": x})[0] == {("x", "fwd"): 2, ("x", "bwd"): 1}


@pytest.mark.parametrize("names", [{"x": 1.0}, {0: torch.ones(1)}])
def test_bad_names(names):
    with pytest.raises(TypeError, match="must map names to tensors"):
        ScaleWidget.from_tensor(expression()[0], names)
