import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SHOWS_SAVED = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
needs_saved_tensors = pytest.mark.skipif(not SHOWS_SAVED, reason="torch hides what nodes save")
HAS_TORCHSCRIPT = hasattr(torch.jit, "script") and hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="torch has dropped TorchScript")
