import math

import pytest
import torch

from scalewidget.model_utils import create_initializer

#: A kernel with fan_in 600 and fan_out 1,200.
SHAPE = (200, 100, 3, 2)
CUT = 0.87962566


def scaling(**settings):
    return {"name": "variance_scaling", **settings}


@pytest.mark.parametrize(
    ("spec", "mean", "std", "reach"),
    [
        ("uniform", 0, 0.05 / math.sqrt(3), 0.05),
        ({"name": "uniform", "minval": 1, "maxval": 3}, 2, 1 / math.sqrt(3), 1),
        ("normal", 0, 0.05, None),
        ({"name": "normal", "mean": -4, "stddev": 2}, -4, 2, None),
        ("truncated_normal", 0, 0.05 * CUT, 0.1),
        ({"name": "truncated_normal", "mean": 7, "stddev": 3}, 7, 3 * CUT, 6),
        ("glorot_uniform", 0, 1 / 30, math.sqrt(3 / 900)),
        ("glorot_normal", 0, 1 / 30, 2 / 30 / CUT),
        ("variance_scaling", 0, 600**-0.5, 2 * 600**-0.5 / CUT),
        (scaling(scale=3, mode="fan_out", distribution="untruncated_normal"), 0, 1 / 20, None),
        (scaling(scale=4, mode="fan_avg", distribution="uniform"), 0, 1 / 15, math.sqrt(12 / 900)),
    ],
)
def test_distributions(spec, mean, std, reach):
    weight = torch.nn.Parameter(torch.empty(SHAPE))
    assert create_initializer(spec, seed=0)(weight) is weight
    values = weight.detach().double()
    assert values.mean().item() == pytest.approx(mean, abs=0.02 * std)
    assert values.std().item() == pytest.approx(std, rel=0.01)
    furthest = (values - mean).abs().max().item()
    assert furthest > 3.5 * std if reach is None else 0.995 < furthest / reach < 1.000001


def test_constants_vectors_and_other_dtypes():
    assert create_initializer("constant")(torch.ones(2)).tolist() == [0, 0]
    assert create_initializer({"name": "constant", "value": 3})(torch.ones(1).long()).item() == 3
    glorot = create_initializer("glorot_uniform", 0)
    vector = glorot(torch.empty(30_000, dtype=torch.bfloat16))
    assert vector.abs().max().item() == pytest.approx(0.01, rel=0.01)
    assert glorot(torch.empty(0, 4)).shape == (0, 4)


def test_a_seed_starts_a_private_stream():
    state = torch.get_rng_state()
    first, again, other = (create_initializer("glorot_normal", seed) for seed in (0, 0, 1))
    values = first(torch.empty(4, 4))
    assert torch.equal(values, again(torch.empty(4, 4)))
    assert not torch.equal(values, other(torch.empty(4, 4)))
    assert not torch.equal(values, first(torch.empty(4, 4)))
    assert torch.equal(torch.get_rng_state(), state)
    create_initializer("normal")(values)
    assert not torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("xavier", "'constant', 'uniform', 'normal', 'truncated_normal', 'glorot_uniform'"),
        ({"stddev": 1}, "Unknown initializer None"),
        ({"name": "normal", "std": 1}, "Did you mean 'stddev'"),
        (scaling(mode="fanin"), "'fan_in', 'fan_out', 'fan_avg'"),
        (scaling(distribution="cauchy"), "'truncated_normal', 'untruncated_normal', 'uniform'"),
        (scaling(scale=0), "above 0"),
        ({"name": "normal", "stddev": -1}, "at least 0"),
        ({"name": "normal", "mean": math.nan}, "finite"),
        ({"name": "uniform", "minval": 1}, r"minval \(1\) is above maxval \(0.05\)"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(ValueError, match=message):
        create_initializer(spec)
