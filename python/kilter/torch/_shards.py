"""A data set of shards, each of which can only be read from its start."""

import functools
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._errors import DataError, UsageError
from .._library import Array, whole
from ._generators import derive_seed
from ._order import before, count_steps, part_of

_MOST_LANES = 16
_TAKEN = object()


class Shards:
    """Records that come in streams: `read(shard)` yields a shard's, the same ones each time.

    Without `read`, each shard is itself iterable, as an IterableDataset is. `lengths` has the number of
    records in each shard; without it, every worker first counts them. An epoch takes the shards in a new
    order, reads up to 16 of them side by side, and shuffles each within runs of `buffer` records.
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[[Any], Iterable[Any]] | None = None,
        *,
        lengths: Sequence[int] | None = None,
        buffer: int = 256,
    ):
        if isinstance(shards, str | bytes | os.PathLike | set):
            raise UsageError(f"Shards takes a list of shards, not a {type(shards).__name__}")
        self.shards, self.read, self.buffer = list(shards), read, whole("buffer", buffer, 32, least=1)
        for shard in self.shards if read is None else ():
            if isinstance(shard, str | bytes | os.PathLike):
                raise UsageError("Shards needs read=, a function that yields the records of a shard's file")
            if hasattr(shard, "__next__"):
                raise UsageError(f"a shard is read many times, which a {type(shard).__name__} cannot be")
        counts = map(self._count, self.shards) if lengths is None else lengths
        self.lengths = np.array([whole("a shard's length", count, 63) for count in counts], np.int64)
        if len(self.lengths) != len(self.shards):
            raise UsageError(f"there are {len(self.shards)} shards, but {len(self.lengths)} lengths")

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def _open(self, shard: Any) -> Iterator[Any]:
        return iter(shard if self.read is None else self.read(shard))

    def _count(self, shard: Any) -> int:
        if self.read is None and hasattr(shard, "__len__"):
            return len(shard)
        return sum(1 for _ in self._open(shard))


class _Cursor:
    """An open shard, and the shuffled run of records that was read from it last."""

    def __init__(self, shards: Shards, number: int, seed: int):
        self.number, self.seed = number, seed
        self._shards, self._run = shards, -1
        self._stream: Iterator[Any] | None = None
        self._records: list[Any] = []

    def can_reach(self, offset: int) -> bool:
        run, place = divmod(offset, self._shards.buffer)
        return run > self._run or (run == self._run and self._records[place] is not _TAKEN)

    def take(self, offset: int, reseed: Callable[[int], None]) -> Any:
        """A record is handed out once, since the loop may change it in place."""
        run, place = divmod(offset, self._shards.buffer)
        while self._run < run:
            self._read_run(reseed)
        record, self._records[place] = self._records[place], _TAKEN
        return record

    def _read_run(self, reseed: Callable[[int], None]) -> None:
        shards, self._run = self._shards, self._run + 1
        seed, length = derive_seed(self.seed, self._run), shards.lengths[self.number]
        reseed(seed)
        if self._stream is None:
            self._stream = shards._open(shards.shards[self.number])
        left = int(length - self._run * shards.buffer)
        records = list(itertools.islice(self._stream, shards.buffer + (left <= shards.buffer)))
        if len(records) != min(left, shards.buffer):
            name, side = f"{shards.shards[self.number]!s:.200}", "more" if len(records) > left else "fewer"
            raise DataError(f"shard {self.number} ({name}) has {side} than its {length} records")
        self._records = [records[i] for i in np.random.default_rng(seed).permutation(len(records))]


class ShardOrder:
    """Lays an epoch's shards end to end, and cuts that sequence into lanes. A batch has the next records of
    every lane. A worker keeps its slots from step to step, so it reads on in the same few shards.

    A record is named by a row of its epoch, its lane and its position in the sequence.
    """

    def __init__(self, shards: Shards, batch_size: int, drop_last: bool, seed: int):
        self.batch_size, self.epoch_steps = batch_size, count_steps(len(shards), batch_size, drop_last)
        self._shards, self._seed = shards, seed
        self._lanes = min(_MOST_LANES, batch_size, len(shards.shards))
        self._cursors: dict[int, _Cursor] = {}
        self._layout = functools.lru_cache(2)(self._lay_out)

    def describe(self) -> str:
        lengths, buffer = self._shards.lengths, self._shards.buffer
        return f"{len(lengths)} shards with the lengths {zlib.crc32(lengths.tobytes()):08x}, buffer={buffer}"

    def _lay_out(self, epoch: int) -> tuple[Array, Array]:
        order = np.random.default_rng(derive_seed(self._seed, epoch)).permutation(len(self._shards.shards))
        return order, np.cumsum([0, *self._shards.lengths[order]])

    def slot(self, epoch: int, index: int, slot: int, slots: int) -> Array:
        size, lanes = self.batch_size, self._lanes
        full, rest = divmod(len(self._shards), size)
        records, rows = size if index < full else rest, []
        for lane in range(lanes):
            lane_start = full * before(size, lanes, lane) + before(rest, lanes, lane)
            first = lane_start + index * (before(size, lanes, lane + 1) - before(size, lanes, lane))
            count = before(records, lanes, lane + 1) - before(records, lanes, lane)
            rows += [(epoch, lane, position) for position in range(first, first + count)]
        return part_of(np.array(rows, np.int64), slot, slots)

    def close(self) -> None:
        self._cursors.clear()

    def fetch(self, rows: Array, reseed: Callable[[int], None]) -> list[Any]:
        """Each run of a shard is read after `reseed`, so its random numbers do not depend on who reads it."""
        return [self._fetch(epoch, lane, position, reseed) for epoch, lane, position in rows.tolist()]

    def _fetch(self, epoch: int, lane: int, position: int, reseed: Callable[[int], None]) -> Any:
        order, starts = self._layout(epoch)
        place = int(starts.searchsorted(position, "right")) - 1
        number, offset = int(order[place]), position - int(starts[place])
        seed = derive_seed(self._seed, epoch, number)
        cursor = self._cursors.pop(lane, None)  # One whose stream raises is not put back.
        if cursor is None or (cursor.number, cursor.seed) != (number, seed) or not cursor.can_reach(offset):
            cursor = _Cursor(self._shards, number, seed)
        record = cursor.take(offset, reseed)
        self._cursors[lane] = cursor
        return record
