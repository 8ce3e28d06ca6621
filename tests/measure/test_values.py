"""Both paths against the truth, over every dtype's whole range."""

import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from .truth import ABSENT, as_float64, assert_stats, close_to, true_norm

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
INTEGERS = {2: np.int16, 4: np.int32, 8: np.int64}

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
quick = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def check(measure, tensor):
    values = as_float64(tensor)
    assert_stats(measure.stats(tensor), values)
    assert measure.norms([tensor]) == [close_to(true_norm(values))]


def random_bits(rng, n, dtype):
    raw = np.frombuffer(rng.bytes(n * dtype.itemsize), INTEGERS[dtype.itemsize])
    return torch.tensor(raw).view(dtype)


def stretch(rng, dtype):
    """A run of values of one character, at a scale anywhere in the dtype's range."""
    info = torch.finfo(dtype)
    n = int(rng.choice([1, 7, 31, 255, 256, 257, 1000, 4095, 4096, 4097, 9000]))
    normal = rng.standard_normal(n)
    shapes = [
        normal,
        np.abs(normal),
        -np.abs(normal),
        np.ones(n) * normal[0],
        np.zeros(n),
        normal * (rng.random(n) < 0.01),
        normal * 2.0 ** rng.uniform(-100, 0, n),
        1 + normal * info.eps * 2.0 ** rng.integers(-2, 12),
        np.where(rng.random(n) < rng.random(), rng.choice([np.nan, np.inf, -np.inf], n), normal),
    ]
    choice = rng.integers(len(shapes) + 1)
    if choice == len(shapes):
        return random_bits(rng, n, dtype)
    low, high = math.log2(info.tiny * info.eps), math.log2(info.max) - 1
    scale = 2.0 ** rng.choice([0, low + 4, high, rng.uniform(low, high)])
    return (torch.tensor(shapes[choice]) * scale).to(dtype)


@every_dtype
@quick
@given(seed=st.integers(0, 2**32), stretches=st.integers(1, 4))
def test_stretches_of_any_character(measure, dtype, seed, stretches):
    rng = np.random.default_rng(seed)
    check(measure, torch.cat([stretch(rng, dtype) for _ in range(stretches)]))


@pytest.mark.parametrize("width", [16, 32, 64])
@quick
@given(data=st.data())
def test_a_few_awkward_values_against_exact_arithmetic(measure, width, data):
    values = data.draw(st.lists(st.floats(width=width), max_size=40))
    check(measure, torch.tensor(values, dtype=getattr(torch, f"float{width}")))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value(measure, dtype):
    everything = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    check(measure, everything)
    check(measure, everything[everything.isfinite()])


@every_dtype
@pytest.mark.parametrize("n", [1, 5000, 70_001])
def test_constants(measure, dtype, n):
    info = torch.finfo(dtype)
    for value in (0.1, -0.0, info.max, info.min, info.tiny * info.eps, math.inf, math.nan):
        check(measure, torch.full((n,), value, dtype=dtype))


@pytest.mark.parametrize(
    ("dtype", "mean", "sigma"),
    [(torch.float32, 100, 1e-3), (torch.float32, 1e30, 1e23), (torch.float64, 1, 2e-16)],
)
def test_a_mean_far_larger_than_the_spread(measure, dtype, mean, sigma):
    check(measure, (mean + sigma * torch.randn(600_000, dtype=torch.float64)).to(dtype))


@pytest.mark.parametrize("rest", [0.0, 0.1, 5.9e-8, -5.9e-8])
def test_one_large_value_does_not_swallow_the_rest(measure, rest):
    x = torch.full((8192,), rest)
    x[0] = 1
    check(measure, x)


def test_an_attention_mask(measure):
    scores = torch.randn(8, 64, 64)
    hidden = torch.ones(64, 64, dtype=torch.bool).triu(1)
    for fill in (-math.inf, torch.finfo().min):
        check(measure, scores.masked_fill(hidden, fill))


def test_a_list_of_mixed_norms(measure):
    tensors = [torch.randn(n).to(dtype) for n in (0, 3, 70_000) for dtype in DTYPES]
    found = measure.norms([None, *tensors, torch.arange(3), None])
    expected = [true_norm(as_float64(tensor)) for tensor in tensors]
    assert found == close_to([ABSENT, *expected, ABSENT, ABSENT])
    assert measure.norms([]) == []
    assert measure.norms([None]) == [ABSENT]


@pytest.mark.parametrize("order", [(math.inf, math.nan), (math.nan, math.inf)])
def test_an_infinity_does_not_hide_a_distant_nan(measure, order):
    x = torch.ones(600_000)
    x[0], x[-1] = order
    assert math.isnan(measure.norms([x])[0])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int64, torch.bool, torch.float8_e5m2], ids=str)
def test_a_scalar_is_read_at_the_time_of_the_call(measure, dtype):
    x = torch.tensor([[0, 2**24 + 1.1 if dtype.itemsize > 2 else 3.3]], dtype=torch.float64)
    x = x.to(dtype)[:, 1]
    expected = x.item()
    pending = measure.meter.scalar(x)
    x.zero_()
    assert measure.value(pending) == expected


def test_odd_scalars(measure):
    assert measure.scalar(torch.tensor(0.0)) == 0
    assert measure.scalar(torch.tensor(-math.inf)) == -math.inf
    assert math.isnan(measure.scalar(torch.tensor(1.0, device="meta")))
    with pytest.raises(ValueError, match="one element, not 2"):
        measure.scalar(torch.ones(2))
