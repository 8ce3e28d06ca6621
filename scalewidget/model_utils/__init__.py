"""The model utilities of the Cerebras Model Zoo, for PyTorch."""

from .initializers import create_initializer
from .losses import scale_loss_value
from .positions import gather_last_tokens, reshape_gather
from .sharding import shard_dataset
from .vocabulary import get_vocab_size

__all__ = [
    "create_initializer",
    "gather_last_tokens",
    "get_vocab_size",
    "reshape_gather",
    "scale_loss_value",
    "shard_dataset",
]
