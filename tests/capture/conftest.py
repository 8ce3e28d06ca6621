import pytest
import torch

from scalewidget import tracker


@pytest.fixture(autouse=True)
def _seeded_and_tidy(recwarn):
    """Tracking hides its own errors behind a warning, which here fails the test."""
    torch.manual_seed(0)
    yield
    for attached in list(tracker._attached.values()):
        attached.detach()
    assert [str(w.message) for w in recwarn if "Tracking stopped" in str(w.message)] == []
    left = torch.overrides._get_current_function_mode_stack()
    for _ in left:
        torch._C._pop_torch_function_stack()
    assert left == []
