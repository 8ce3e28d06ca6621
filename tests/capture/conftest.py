import pytest
import torch

from scalewidget import tracker


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    torch.manual_seed(0)
    yield
    for attached in list(tracker._attached.values()):
        attached.detach()
    left = torch.overrides._get_current_function_mode_stack()
    for _ in left:
        torch._C._pop_torch_function_stack()
    assert left == []
