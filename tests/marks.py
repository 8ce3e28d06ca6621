import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SHOWS_SAVED = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
needs_saved_tensors = pytest.mark.skipif(not SHOWS_SAVED, reason="torch hides what nodes save")
