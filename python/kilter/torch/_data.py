"""Turns a slot's records into the batch that the loop sees."""

import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .._client import Client, Task
from .._errors import UnsupportedError, UsageError
from .._files import Batch, Files
from .._library import Array, logger, whole
from ._generators import find_generators, keeping_states, seed_generators, seed_own_generators
from ._order import Order, SampledOrder
from ._shards import ShardOrder, Shards

_SAMPLED_RECORDS = 64
_RETRY_WAITS_S = (0.05, 0.5, 2.0)  # A file system or a server that fails a read may answer the next.


def _check(dataset: Any) -> None:
    name = type(dataset).__name__
    if isinstance(dataset, data.DataLoader):
        raise UsageError("give Job the data set, not a DataLoader: the job shuffles and batches it")
    if isinstance(dataset, data.IterableDataset):
        raise UnsupportedError(
            f"{name} is an IterableDataset, but a job must be able to read any record again: "
            "give it kilter.torch.Shards, a list of streams that each give the same records every time"
        )
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError(f"the data set needs __len__ and __getitem__, which {name} lacks")


def _as_shards(dataset: Any) -> Any:
    parts = dataset.datasets if isinstance(dataset, data.ChainDataset) else dataset
    is_streams = isinstance(parts, list | tuple) and parts and isinstance(parts[0], data.IterableDataset)
    return Shards(parts) if is_streams else dataset


def _choose_order(
    dataset: Any, sampler: Any, batch_size: int | None, drop_last: bool, seed: int
) -> Order | None:
    """None leaves the order to the library."""
    if isinstance(dataset, Files | Shards) and sampler is not None:
        raise UnsupportedError(f"{type(dataset).__name__} is read in its own order, and takes no sampler")
    if isinstance(dataset, Files) and drop_last:
        raise UnsupportedError("Files takes no drop_last: its epoch's last batch is at least half a batch")
    if sampler is None and batch_size is None:
        raise UsageError("Job needs batch_size, unless its sampler gives whole batches")
    if isinstance(dataset, Shards):
        return ShardOrder(dataset, whole("batch_size", batch_size, 32, least=1), drop_last, seed)
    if sampler is None and not drop_last:
        return None
    sampler = data.RandomSampler(dataset) if sampler is None else sampler
    size = None if batch_size is None else whole("batch_size", batch_size, 32, least=1)
    return SampledOrder(sampler, dataset, size, drop_last, seed)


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

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any] | None,
        *,
        sampler: Any,
        batch_size: int | None,
        drop_last: bool,
        seed: int,
    ):
        self._dataset = dataset = _as_shards(dataset)
        self._collate_fn = collate_fn
        if not isinstance(dataset, Files | Shards):
            _check(dataset)
        self._tensors = _unwrap(dataset)
        self.length = whole("the number of records", len(dataset), 64, least=1)
        self._order = order = _choose_order(dataset, sampler, batch_size, drop_last, whole("seed", seed, 64))
        self.batch_size = order.batch_size if order else batch_size
        # With an order of its own, the job is declared with full batches, and each slot reports its records.
        self.size: int | Files = dataset if isinstance(dataset, Files) else self.length
        if order:
            self.size = order.epoch_steps * order.batch_size
        self._generators = [] if self.record_bytes else find_generators(self.parts)
        self._has_loaded = False

    def declare(self, client: Client) -> None:
        client.add_setting("dataset", self._describe())
        if self._order:
            client.add_setting("sampler", self._order.describe())

    def records(self, client: Client, task: Task) -> Any:
        """What `load` needs to know of a slot's records."""
        if self._order is None:
            return client.records(task)
        first = (task.step - 1) % self._order.epoch_steps
        epoch, indices = client.earlier_epochs + task.epoch, range(first, first + task.stride)
        return np.concatenate([self._order.slot(epoch, index, task.slot, client.slots) for index in indices])

    def count(self, client: Client, task: Task) -> int:
        """The number of records in a slot. A batch that has fewer than there are slots leaves some empty."""
        return task.size if self._order is None else len(self.records(client, task))

    def close(self) -> None:
        """Closes the shards that are open."""
        if isinstance(self._order, ShardOrder):
            self._order.close()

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

    def _describe(self) -> str:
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
        for wait_s in _RETRY_WAITS_S:
            try:
                return self._load_seeded(records, seed)
            except OSError as error:
                logger.warning("kilter: a slot could not be loaded, and is tried again (%r)", error)
                time.sleep(wait_s)
        return self._load_seeded(records, seed)

    def _reseed(self, seed: int) -> None:
        seed_generators(seed >> 32)
        seed_own_generators(self._generators, seed)

    def _load_seeded(self, records: Any, seed: int) -> Any:
        """The data set's generators are put back, as they are when another process loads the slot."""
        with keeping_states(self._generators):
            batch = self._load_on_one_thread(records, seed)
        if self._has_loaded:
            return batch
        self._has_loaded = True
        made = [each for each in find_generators(self.parts) if each not in self._generators]
        self._generators += made  # A data set may make its generator when it is first asked for a record.
        return self._load_seeded(records, seed) if made else batch

    def _load_on_one_thread(self, records: Any, seed: int) -> Any:
        threads = torch.get_num_threads()
        if threads == 1:
            return self._collate(records, seed)
        torch.set_num_threads(1)  # as in a prefetching process, where a forked thread pool would hang
        try:
            return self._collate(records, seed)
        finally:
            torch.set_num_threads(threads)

    def _collate(self, records: Any, seed: int) -> Any:
        if isinstance(self._order, ShardOrder):
            samples = self._order.fetch(records, self._reseed)
            self._reseed(seed)
            return (self._collate_fn or data.default_collate)(samples)
        self._reseed(seed)
        if isinstance(records, Batch):
            batch = Batch(*map(torch.from_numpy, records))
            return self._collate_fn(batch) if self._collate_fn else batch
        indices = records.tolist()
        if get_items := getattr(self._dataset, "__getitems__", None):
            samples = get_items(indices)
        else:
            samples = [self._dataset[index] for index in indices]
        return (self._collate_fn or data.default_collate)(samples)
