from types import SimpleNamespace

import datasets
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

from scalewidget import model_utils
from scalewidget.model_utils import (
    gather_last_tokens,
    get_vocab_size,
    reshape_gather,
    scale_loss_value,
    shard_dataset,
)

STATES = torch.arange(12.0).view(2, 3, 2)
NUMBERS = datasets.Dataset.from_dict({"n": list(range(8))})


class Stream(IterableDataset):
    def __iter__(self):
        return iter(NUMBERS)


def test_public_names():
    assert model_utils.__all__ == [
        "create_initializer",
        "gather_last_tokens",
        "get_vocab_size",
        "reshape_gather",
        "scale_loss_value",
        "shard_dataset",
    ]


def test_gathering_picks_positions_and_passes_gradients():
    states = STATES.clone().requires_grad_()
    last = gather_last_tokens(states, torch.tensor([3, 1], dtype=torch.uint8))
    assert last.tolist() == [[4, 5], [6, 7]]
    last.sum().backward()
    assert states.grad[..., 0].tolist() == [[0, 0, 1], [1, 0, 0]]
    positions = [[2, 0], [1, 1]]
    assert reshape_gather(STATES, positions).tolist() == [[[4, 5], [0, 1]], [[8, 9], [8, 9]]]
    assert reshape_gather(STATES, positions, False).tolist() == [[4, 5], [0, 1], [8, 9], [8, 9]]


@pytest.mark.parametrize(
    ("gather", "positions", "message"),
    [
        (gather_last_tokens, [3, 0], r"input_seq_lens\[1\] is 0, .* from 1 to 3"),
        (gather_last_tokens, [4, 1], r"\[0\] is 4"),
        (gather_last_tokens, [1], r"shape \[2\], not \[1\]"),
        (reshape_gather, [[0], [3]], r"positions\[1, 0\] is 3, .* from 0 to 2"),
        (reshape_gather, [[-1], [0]], "is -1"),
    ],
)
def test_positions_out_of_range(gather, positions, message):
    with pytest.raises(ValueError, match=message):
        gather(STATES, positions)


@pytest.mark.parametrize(
    ("scale_type", "expected"),
    [("num_masked", 6 / 3.00001), ("num_cls", 6 / 3.00001), ("batch_size", 1.5), (None, 6)],
)
def test_loss_scaling(scale_type, expected):
    arguments = torch.tensor(6.0).double(), torch.tensor([[1, 0], [1, 1]]), scale_type, 4
    assert scale_loss_value(*arguments, None).item() == pytest.approx(expected, rel=1e-12)
    assert scale_loss_value(*arguments).dtype == torch.float32


def test_loss_scaling_in_float16_and_with_bad_input():
    loss, weights = torch.tensor(2.0**15).half(), torch.ones(2**17).half()
    assert scale_loss_value(loss, weights, "num_masked", 1, torch.float16) == 0.25
    assert scale_loss_value(loss * 0, weights * 0, "num_cls", 1) == 0
    with pytest.raises(ValueError, match="'num_masked', 'num_cls', 'batch_size', None"):
        scale_loss_value(loss, weights, "num_mask", 1)
    with pytest.raises(ValueError, match="batch_size must be above 0"):
        scale_loss_value(loss, weights, "batch_size", 0)


@pytest.mark.parametrize("context", [dict, SimpleNamespace])
@pytest.mark.parametrize(
    "dataset", [list(NUMBERS), Stream(), NUMBERS, NUMBERS.to_iterable_dataset(num_shards=3)]
)
def test_shards_take_items_in_turn(dataset, context):
    def shard(count, index):
        return shard_dataset(
            dataset, False, context(num_input_pipelines=count, input_pipeline_id=index)
        )

    shards = [shard(3, index) for index in range(3)]
    for _ in range(2):
        assert [[item["n"] for item in s] for s in shards] == [[0, 3, 6], [1, 4, 7], [2, 5]]
    assert not list(shard(10, 9))
    with pytest.raises(ValueError, match="is 3, but there are 3 pipelines"):
        shard(3, 3)


def test_shards_follow_the_process_group_only_if_asked(monkeypatch):
    dataset = TensorDataset(torch.arange(5))
    assert shard_dataset(dataset, True) is dataset
    for name, value in {"is_initialized": True, "get_world_size": 2, "get_rank": 1}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert shard_dataset(dataset, False) is dataset
    assert shard_dataset(dataset, True)[1] == (3,)
    assert (
        len(shard_dataset(dataset, True, {"num_input_pipelines": 1, "input_pipeline_id": 0})) == 5
    )


@pytest.mark.parametrize(
    ("text", "lines"),
    [("", 0), ("\n", 1), ("a\n\nb\n", 3), ("a\n語", 2), ("a\r\nb\r\n", 2), ("a\u2028b\x85\n", 1)],
)
def test_vocabulary_size(tmp_path, text, lines):
    path = tmp_path / "vocab.txt"
    path.write_bytes(text.encode())
    assert get_vocab_size(path) == get_vocab_size(str(path), lines) == lines
    with pytest.raises(ValueError, match=f"is 7, but .* has {lines} lines"):
        get_vocab_size(path, 7)
