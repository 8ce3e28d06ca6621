"""Dealing a dataset's items out to workers, in turn."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import islice
from typing import Any

import torch.distributed
from torch.utils.data import IterableDataset, Subset

from ..data.choices import whole_number


def shard_dataset(dataset: Any, use_multiple_workers: bool, input_context: Any = None) -> Any:
    """Worker i's share of a torch or `datasets` dataset: the items whose index mod n is i.

    n and i are the `num_input_pipelines` and `input_pipeline_id` of `input_context` (attributes or
    keys), else the world size and rank of `torch.distributed` if `use_multiple_workers` is set.
    With neither, the dataset is returned as it is.
    """
    if input_context is not None:
        count = _field(input_context, "num_input_pipelines", least=1)
        index = _field(input_context, "input_pipeline_id", least=0)
        if index >= count:
            raise ValueError(
                f"input_pipeline_id is {index}, but there are {count} pipelines: it must be from "
                f"0 to {count - 1}."
            )
        return _shard(dataset, count, index)
    group = torch.distributed
    if use_multiple_workers and group.is_available() and group.is_initialized():
        return _shard(dataset, group.get_world_size(), group.get_rank())
    return dataset


def _field(context: Any, name: str, least: int) -> int:
    value = context.get(name) if isinstance(context, Mapping) else getattr(context, name, None)
    if value is None:
        raise ValueError("input_context needs num_input_pipelines and input_pipeline_id.")
    return whole_number(name, value, least)


def _shard(dataset: Any, count: int, index: int) -> Any:
    datasets = sys.modules.get("datasets")  # loaded already if the dataset is one of its own
    if datasets and isinstance(dataset, datasets.Dataset):
        return dataset.select(list(range(index, len(dataset), count)))
    if datasets and isinstance(dataset, datasets.IterableDataset):
        return dataset.filter(partial(_is_mine, count, index), with_indices=True)
    if isinstance(dataset, Mapping):
        splits = ", ".join(map(repr, islice(dataset, 5)))
        raise TypeError(f"shard_dataset takes one dataset. Pick one of {splits}.")
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if indexed and not isinstance(dataset, IterableDataset):
        return Subset(dataset, range(index, len(dataset), count))
    if isinstance(dataset, Iterable):
        return _StreamShard(dataset, count, index)
    raise TypeError(
        f"Expected a dataset with a length or an iterator, not {type(dataset).__name__}."
    )


def _is_mine(count: int, index: int, _item: object, position: int) -> bool:
    return position % count == index


class _StreamShard(IterableDataset):
    def __init__(self, source: Iterable[Any], count: int, index: int) -> None:
        self._source, self._count, self._index = source, count, index

    def __iter__(self) -> Iterator[Any]:
        return islice(self._source, self._index, None, self._count)
