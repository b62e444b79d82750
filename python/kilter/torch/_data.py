"""Turns a slot's records into the batch that the loop sees."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .._errors import UnsupportedError, UsageError
from .._files import Batch, Files
from .._library import Array
from ._generators import seed_generators

_SAMPLED_RECORDS = 64


def _check(dataset: Any) -> None:
    name = type(dataset).__name__
    if isinstance(dataset, data.DataLoader):
        raise UsageError("give Job the data set, not a DataLoader: the job shuffles and batches it")
    if isinstance(dataset, data.IterableDataset):
        raise UnsupportedError(
            f"{name} is an IterableDataset, but a job must be able to read any record again"
        )
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError(f"the data set needs __len__ and __getitem__, which {name} lacks")


def _unwrap(dataset: Any) -> tuple[tuple[torch.Tensor, ...], Array | None] | None:
    """The tensors of a TensorDataset and, if it is inside Subsets, which of their rows they take."""
    if type(dataset) is data.TensorDataset:
        return dataset.tensors, None
    if type(dataset) is not data.Subset or (inner := _unwrap(dataset.dataset)) is None:
        return None
    tensors, rows = inner
    indices = np.asarray(dataset.indices, np.int64)
    return tensors, (np.arange(len(tensors[0])) if rows is None else rows)[indices]


def _name(dataset: Any) -> str:
    """A split that is not seeded gives each worker other records."""
    if type(dataset) is not data.Subset:
        return type(dataset).__name__
    checksum = zlib.crc32(np.asarray(dataset.indices, np.int64).tobytes())
    return f"Subset of {_name(dataset.dataset)} with the indices {checksum:08x}"


class Loader:
    """Loads a slot the same way in any process: its random numbers depend on the slot's seed alone."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any] | None):
        self._dataset, self._collate_fn = dataset, collate_fn
        if not isinstance(dataset, Files):
            _check(dataset)
        self._tensors = _unwrap(dataset)
        self.size: int | Files = dataset if isinstance(dataset, Files) else len(dataset)

    @property
    def parts(self) -> list[Any]:
        """The user's objects that make a batch."""
        return [self._dataset, self._collate_fn]

    @property
    def record_bytes(self) -> int | None:
        """The size of a record, if loading one only copies it from tensors and runs no code of the user's."""
        if self._tensors is None or self._collate_fn is not None:
            return None
        return sum(tensor[0].nbytes for tensor in self._tensors[0])

    def describe(self) -> str:
        """Enough to tell most data sets apart, and too little to notice another CPU's rounding."""
        if self._tensors is None:
            return _name(self._dataset)
        sample = self._select(np.linspace(0, len(self._dataset) - 1, _SAMPLED_RECORDS).astype(np.int64))
        return "; ".join(
            f"{list(part.shape[1:])} of {part.dtype}, about {part.cpu().double().abs().nanmean():.4g}"
            for part in sample
        )

    def _select(self, indices: Array) -> list[torch.Tensor]:
        assert self._tensors is not None
        tensors, rows = self._tensors
        index = torch.from_numpy(indices if rows is None else rows[indices])
        return [tensor.index_select(0, index.to(tensor.device)) for tensor in tensors]

    def load(self, records: Any, seed: int) -> Any:
        if self._tensors is not None and self._collate_fn is None:
            return self._select(records)
        seed_generators(seed >> 32)
        threads = torch.get_num_threads()
        if threads == 1:
            return self._collate(records)
        torch.set_num_threads(1)  # as in a prefetching process, where a forked thread pool would hang
        try:
            return self._collate(records)
        finally:
            torch.set_num_threads(threads)

    def _collate(self, records: Any) -> Any:
        if isinstance(records, Batch):
            batch = Batch(*map(torch.from_numpy, records))
            return self._collate_fn(batch) if self._collate_fn else batch
        indices = records.tolist()
        if get_items := getattr(self._dataset, "__getitems__", None):
            samples = get_items(indices)
        else:
            samples = [self._dataset[index] for index in indices]
        return (self._collate_fn or data.default_collate)(samples)
