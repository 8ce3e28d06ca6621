"""Every kind of tensor gives its true values, or the reason why it can't."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from scalewidget.measure import Unmeasured, WeightCopies, describe, is_measurable, unobserved

from .truth import ABSENT, as_float64, assert_stats, close_to, true_norm

pytestmark = pytest.mark.usefixtures("small_chunks")


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} was seen")


class Halved(torch.Tensor):
    """Stores half of each value, and has no memory of its own."""

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        tensor.stored = values / 2
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda t: t.stored * 2, args), **(kwargs or {}))


class Secretive(Halved):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise TypeError("no ops")


class Packed(Secretive):
    def dequantize(self):
        return self.stored * 2


def same(tensor):
    return tensor, tensor


def dense(tensor):
    return tensor, tensor.to_dense()


def decoded(tensor):
    return tensor, tensor.dequantize()


def magnitudes(tensor):
    return tensor, tensor.to(torch.complex128).abs()


def nested(x, layout):
    rows = [x[:3], x[10:40]]
    return torch.nested.nested_tensor(rows, layout=layout), torch.cat(rows)


def with_holes(x):
    starts, lengths = torch.tensor([0, 10, 60]), torch.tensor([3, 30])
    return torch.nested.nested_tensor_from_jagged(x, starts, lengths), torch.cat([x[:3], x[10:40]])


def per_channel(x):
    scales, zeros = torch.linspace(0.01, 0.1, 50), torch.zeros(50, dtype=torch.long)
    return decoded(torch.quantize_per_channel(x, scales, zeros, 1, torch.qint8))


KINDS = {
    "empty": lambda x: same(x[:0]),
    "empty and expanded": lambda x: same(x[:1].expand(0, 7, 50)),
    "no dimensions": lambda x: same(x[3, 4]),
    "parameter": lambda x: same(torch.nn.Parameter(x)),
    "offset": lambda x: same(x.flatten()[1:]),
    "transposed": lambda x: same(x.t()),
    "channels last": lambda x: same(x.view(6, 10, 5, 10).to(memory_format=torch.channels_last)),
    "sliced": lambda x: same(x[:, 1:]),
    "sliced with long rows": lambda x: same(x.view(2, 1500)[:, 1:]),
    "strided": lambda x: same(x.flatten()[::2]),
    "overlapping": lambda x: same(x.flatten().unfold(0, 5, 2)),
    "expanded": lambda x: same(x[:, None, 3:].expand(60, 4, 47)),
    "expanded scalar": lambda x: same(x[3, 4].expand(100, 100)),
    "negated view": lambda x: same(torch._neg_view(x)),
    "float8 e4m3": lambda x: same(x.to(torch.float8_e4m3fn)),
    "float8 e5m2": lambda x: same((x * 3e4).to(torch.float8_e5m2).t()),
    "complex": lambda x: magnitudes(torch.complex(x, x.flip(0))),
    "complex at its limit": lambda x: magnitudes(torch.full((3,), 3e38 + 3e38j)),
    "conjugated": lambda x: magnitudes(torch.complex(x, x.flip(0)).conj()),
    "complex half": lambda x: magnitudes(torch.complex(x.half(), x.half())),
    "quantised": lambda x: decoded(torch.quantize_per_tensor(x, 0.05, 100, torch.quint8)),
    "quantised to 4 bits": lambda x: decoded(torch.quantize_per_tensor(x, 0.5, 8, torch.quint4x2)),
    "quantised per channel": per_channel,
    "sparse": lambda x: dense(x.relu().to_sparse()),
    "sparse rows": lambda x: dense((x * (x[:, :1] > 0)).to_sparse(1)),
    "sparse with repeats": lambda x: dense(torch.sparse_coo_tensor([[1, 1, 4]], x[0, :3], (9,))),
    "sparse and all zero": lambda x: dense((x * 0).to_sparse()),
    "csr": lambda x: dense(x.relu().to_sparse_csr()),
    "bsc": lambda x: dense(x.tril().to_sparse_bsc((10, 10))),
    "mkldnn": lambda x: (x.to_mkldnn() if torch.backends.mkldnn.is_available() else x, x),
    "nested": lambda x: nested(x, torch.strided),
    "jagged": lambda x: nested(x, torch.jagged),
    "jagged with holes": with_holes,
    "symbolic zero": lambda x: (torch._efficientzerotensor(x.shape), x * 0),
    "subclass": lambda x: (x.as_subclass(Tagged), x),
    "wrapper subclass": lambda x: (Halved(x), x),
    "dequantising subclass": lambda x: (Packed(x), x),
}


def make(builder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls many of these kinds beta, or deprecated
        return builder(torch.randn(60, 50))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_true_values(measure, kind):
    tensor, plain = make(KINDS[kind])
    values = as_float64(plain)
    assert is_measurable(tensor)
    assert describe(tensor)[1]
    assert_stats(measure.stats(tensor), values)
    with unobserved():
        assert measure.norms([tensor]) == [close_to(true_norm(values))]


def freed(x, keep=0):
    view = x[1:]
    x.untyped_storage().resize_(keep)
    return view


def fake(x):
    return FakeTensorMode().from_tensor(x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("builder", "reason"),
    [
        (lambda x: x.to("meta"), "meta"),
        (fake, "fake"),
        (lambda x: torch.nn.LazyLinear(3).weight, "initialised"),
        (freed, "freed"),
        (lambda x: freed(x, keep=1000), "freed"),
        (Secretive, "Secretive"),
        (lambda x: x.long(), "floating-point"),
        pytest.param(
            lambda x: x.view(torch.float4_e2m1fn_x2),
            "could not read",
            marks=pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="no float4"),
        ),
    ],
)
def test_what_has_no_values_says_why(measure, builder, reason):
    tensor = make(builder)
    found = measure.stats(tensor)
    assert isinstance(found, Unmeasured)
    assert reason in found.reason
    assert measure.norms([tensor, torch.ones(4)]) == [ABSENT, 2]
    copies = WeightCopies(measure.meter)
    copies.take([tensor])
    assert measure.value(copies.distances([tensor])).tolist() == [ABSENT]


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_transform(measure, transform):
    outer, found = torch.randn(8, 9)[:, 1:], []

    def function(x):
        found.extend([measure.stats(x), measure.stats(outer), describe(x)])
        return x.sum()

    transform(function)(torch.ones(3))
    assert "torch.func" in found[0].reason
    assert_stats(found[1], as_float64(outer))
    assert found[2][1] == "float32"


def test_a_dtensor_is_its_local_shard(measure):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        shard = torch.randn(5, 6)
        whole = DTensor.from_local(shard, init_device_mesh("cpu", (4,)), [Shard(0)])
        assert describe(whole) == ((20, 6), "float32")
        assert_stats(measure.stats(whole), as_float64(shard))
        copies = WeightCopies(measure.meter)
        copies.take([whole])
        shard += 1
        assert measure.value(copies.distances([whole])).tolist() == [close_to(np.sqrt(30))]
    finally:
        dist.destroy_process_group()


def test_describe():
    assert describe(torch.ones(2, 3, dtype=torch.bfloat16)) == ((2, 3), "bfloat16")
    assert describe(torch.nn.Parameter(torch.ones(2))) == ((2,), "float32")
    assert describe(torch.nn.LazyLinear(3).weight) == ((), "float32")
    for kind in ("nested", "jagged"):
        assert describe(make(KINDS[kind])[0]) == ((2, -1, 50), "float32")


def test_indices_and_flags_are_not_measurable():
    assert not is_measurable(torch.arange(3))
    assert not is_measurable(torch.ones(3, dtype=torch.bool))
