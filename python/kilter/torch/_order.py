"""Which records each step gets, where a sampler or drop_last decides that in place of the library."""

import copy
import dataclasses
import functools
import itertools
import numbers
import zlib
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils import data

from .._errors import UnsupportedError, UsageError
from .._library import Array
from ._generators import derive_seed, temporarily_seeded

_KEPT_EPOCHS = 2  # A worker prefetches from the next epoch while it trains on this one.
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Order(Protocol):
    """Every epoch has the same number of steps. A slot's records are a function of its place alone."""

    batch_size: int
    epoch_steps: int

    def slot(self, epoch: int, index: int, slot: int, slots: int) -> Array: ...

    def describe(self) -> str: ...


def before(records: int, parts: int, part: int) -> int:
    """How many of `records` go to the parts below `part`, when they are shared evenly."""
    return records // parts * part + min(part, records % parts)


def part_of(batch: Array, slot: int, slots: int) -> Array:
    return batch[before(len(batch), slots, slot) : before(len(batch), slots, slot + 1)]


def _set_epoch(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    if hasattr(sampler, "sampler"):
        _set_epoch(sampler.sampler, epoch)


@dataclasses.dataclass
class Accumulated:
    """A DataLoader's first `batches` batches, of which each is a slot and `slots` make a step."""

    sampler: Any
    slots: int
    batches: int
    generator: torch.Generator | None

    def __iter__(self) -> Iterator[Any]:
        if self.generator is not None:  # A DataLoader first draws its workers' seed from it.
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        return itertools.islice(self.sampler, self.batches)


def count_steps(records: int, batch_size: int, drop_last: bool) -> int:
    if drop_last and records < batch_size:
        raise UsageError(
            f"drop_last leaves no batch: there are {records} records, and batch_size is {batch_size}"
        )
    return records // batch_size if drop_last else -(-records // batch_size)


def _has_no_history(sampler: Any) -> bool:
    """Whether a sampler's epoch can be drawn without drawing those before it."""
    if type(sampler) in (data.BatchSampler, Accumulated):
        return _has_no_history(sampler.sampler)
    if type(sampler) in _RANDOM_SAMPLERS:
        return sampler.generator is None
    return isinstance(sampler, data.SequentialSampler | list | tuple | range | np.ndarray)


class SampledOrder:
    """The batches that a DataLoader would make with a sampler, or with a batch sampler.

    A sampler may keep state from one epoch to the next. So it is copied, and a worker that needs an earlier
    epoch, or that joins late, draws the epochs from the first.
    """

    def __init__(self, sampler: Any, dataset: Any, batch_size: int | None, drop_last: bool, seed: int):
        if not hasattr(sampler, "__iter__") or hasattr(sampler, "__next__"):
            raise UsageError(
                f"the sampler must be iterable once for each epoch, which {type(sampler).__name__} is not"
            )
        if getattr(getattr(sampler, "sampler", sampler), "num_replicas", 1) > 1:
            raise UnsupportedError("the sampler gives one rank's share: give Job one of all the records")
        self._dataset, self._seed, self._drop_last, self._given_size = dataset, seed, drop_last, batch_size
        self._pristine = self._copy(sampler)
        self._sampler, self._next_epoch = self._copy(sampler), 0
        self._epoch = functools.lru_cache(_KEPT_EPOCHS)(self._draw)
        sizes = np.diff(self._epoch(0)[1])
        self._batches, self._per_step = len(sizes), sampler.slots if isinstance(sampler, Accumulated) else 1
        self.epoch_steps = -(-self._batches // self._per_step)
        self.batch_size = batch_size or int(sizes.max()) * self._per_step

    def _copy(self, sampler: Any) -> Any:
        try:
            return copy.deepcopy(sampler, {id(self._dataset): self._dataset})
        except TypeError as error:
            raise UnsupportedError(f"the sampler cannot be copied, to draw an epoch again: {error}") from None

    def _iterate(self, epoch: int) -> list[Any]:
        with temporarily_seeded([], derive_seed(self._seed, epoch)):
            _set_epoch(self._sampler, epoch)
            return list(self._sampler)

    def _draw(self, epoch: int) -> tuple[Array, Array]:
        """The epoch's indices, and where each batch starts and ends among them."""
        if not _has_no_history(self._sampler):
            if epoch < self._next_epoch:
                self._sampler, self._next_epoch = self._copy(self._pristine), 0
            for earlier in range(self._next_epoch, epoch):
                self._iterate(earlier)
            self._next_epoch = epoch + 1
        items = self._iterate(epoch)
        if not items:
            raise UsageError(f"the sampler gives no records in epoch {epoch}")
        if isinstance(items[0], numbers.Number) or getattr(items[0], "ndim", None) == 0:
            return self._as_indices(items), self._cut(len(items))
        if self._drop_last:
            raise UsageError("drop_last cannot be given with a batch sampler, which makes the batches itself")
        return self._as_indices(list(itertools.chain(*items))), np.cumsum([0, *map(len, items)])

    def _cut(self, records: int) -> Array:
        if self._given_size is None:
            raise UsageError("Job needs batch_size, unless its sampler gives whole batches")
        steps = count_steps(records, self._given_size, self._drop_last)
        return np.minimum(np.arange(steps + 1) * self._given_size, records)

    def _as_indices(self, items: list[Any]) -> Array:
        indices = np.asarray(items)
        if indices.dtype.kind not in "iu" or indices.ndim != 1:
            raise UnsupportedError(f"a sampler must give whole numbers, or lists of them, not {items[0]!r}")
        if not 0 <= indices.min() <= indices.max() < len(self._dataset):
            wrong = indices.min() if indices.min() < 0 else indices.max()
            raise UsageError(
                f"the sampler gives the index {wrong}, but the data set has {len(self._dataset)} records"
            )
        return indices.astype(np.int64)

    def slot(self, epoch: int, index: int, slot: int, slots: int) -> Array:
        indices, bounds = self._epoch(epoch)
        if len(bounds) - 1 != self._batches:
            raise UnsupportedError(
                f"the sampler gives {len(bounds) - 1} batches in epoch {epoch}, and {self._batches} in the "
                "first: a job's epochs must have equally many"
            )
        if self._per_step == 1:
            return part_of(indices[bounds[index] : bounds[index + 1]], slot, slots)
        index = index * slots + slot
        return indices[bounds[index] : bounds[index + 1]] if index < self._batches else indices[:0]

    def describe(self) -> str:
        """A generator that is not seeded gives each worker another order."""
        indices, bounds = self._epoch(0)
        checksum = zlib.crc32(bounds.tobytes(), zlib.crc32(indices.tobytes()))
        return f"{type(self._pristine).__name__} with the first epoch's order {checksum:08x}"
