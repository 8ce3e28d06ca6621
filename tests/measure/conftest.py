import pytest
import torch

from scalewidget.measure import Meter, chunks


class Resolving:
    """A meter whose calls give values, not pending results."""

    def __init__(self, portable):
        self.meter = Meter(portable=portable)
        self.portable = portable

    def value(self, pending):
        assert pending.ready or self.portable
        self.meter.resolve()
        return pending.value

    def stats(self, tensor):
        return self.value(self.meter.stats(tensor))

    def norms(self, tensors):
        return self.value(self.meter.norms(tensors)).tolist()

    def scalar(self, tensor):
        return self.value(self.meter.scalar(tensor))


@pytest.fixture(params=[False, True], ids=["kernel", "portable"], scope="module")
def measure(request):
    return Resolving(request.param)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK", 1000)
    return 1000


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
