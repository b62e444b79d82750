"""What a joining worker shows, so that the job can tell whether it has the same records and the same code.

A wrong refusal is worse than a missed difference, so anything that might differ for a harmless reason is left
out: what does not repeat within this process, and what describes the process more than the record.
"""

import collections
import contextlib
import dataclasses
import io
import itertools
import numbers
import re
import types
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._client import Client
from .._errors import UnsupportedError
from .._files import Files
from .._library import Array, logger
from ._data import Loader
from ._generators import reachable, temporarily_seeded
from ._volatile import are_volatile_numbers, are_volatile_texts, stable_part

_RECORDS = 32
_MAX_BATCHES = 4  # Small slots have large records, so fewer of those are loaded.
_MAX_COPIED_RECORDS, _MAX_COPIED_BYTES = 4096, 1 << 20  # of a TensorDataset, which costs nothing to read
_MAX_FIELDS, _MAX_DEPTH, _MAX_ELEMENTS = 64, 6, 1 << 16

_FLOAT_TOLERANCE = 1e-3
_SIGNAL_TOLERANCE = 3e-2  # Decoders and resamplers of images and sound may differ in a sample's last bit.
_SIGNAL_ELEMENTS = 512  # A record with at least this many is taken for a signal.
_GRADIENT_TOLERANCE = 5e-2

_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_EXACT_TYPES = ("bool", "int32", "int64", "uint32", "uint64", "str")
_SAMPLE_TYPES = ("int8", "uint8", "int16", "uint16")  # These are exact too, unless they hold a signal.
_PRECISE_TYPES = ("float32", "float64")


@dataclasses.dataclass
class _Field:
    """One part of a batch, such as the labels, gathered over all the sampled batches."""

    pieces: list[Array] = dataclasses.field(default_factory=list)
    types: set[str] = dataclasses.field(default_factory=set)
    texts: list[str] = dataclasses.field(default_factory=list)
    size: int = 0  # Its number of elements, of which `pieces` may have only some.

    def values(self) -> Array:
        return np.concatenate(self.pieces)


def _checksum(text: str) -> int:
    """It is never -1, 0 or 1, which a field may hold in every record and still be compared."""
    return zlib.crc32(text.encode(errors="backslashreplace")) + 2


def _has_one_item_a_record(items: list[Any] | tuple[Any, ...], records: int) -> bool:
    """Tells a list of records from a list of fields that happens to be as long."""
    sized = (torch.Tensor, np.ndarray, list, tuple)
    lengths = [len(item) for item in items if isinstance(item, sized) and getattr(item, "ndim", None) != 0]
    return len(items) == records and records not in lengths


def _leaves(value: Any, path: str, records: int, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields the numbers, arrays and texts in a batch. Sets and other objects in it are passed over."""
    children: Iterator[tuple[str, Any]] = iter(())
    if isinstance(value, torch.Tensor) and value.layout in _SPARSE_LAYOUTS:
        entries = value.detach().to_sparse_coo().coalesce()
        yield from ((f"{path}.indices", entries.indices()), (f"{path}.values", entries.values()))
    elif isinstance(value, np.ndarray) and value.dtype.kind in "US":
        children = ((f"{path}[:]", item) for item in value.flat)
    elif isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):  # Binary data may depend on the encoder's version.
            yield path, value.decode()
    elif isinstance(value, torch.Tensor | np.ndarray | np.generic | numbers.Real | str | None):
        yield path, value
    elif isinstance(value, Mapping):
        keys = sorted(key for key in value if isinstance(key, str))
        children = ((f"{path}[{key[:40]!a}]", value[key]) for key in keys)
    elif isinstance(value, list | tuple):
        pooled = _has_one_item_a_record(value, records)
        children = ((f"{path}[{':' if pooled else i}]", item) for i, item in enumerate(value))
    elif hasattr(value, "__dict__") and (not depth or dataclasses.is_dataclass(value)):
        children = ((f"{path}.{key}", vars(value)[key]) for key in sorted(vars(value)) if key[0] != "_")
    if depth < _MAX_DEPTH:
        for child_path, child in itertools.islice(children, _MAX_COPIED_RECORDS):
            yield from _leaves(child, child_path, records, depth + 1)


def _gather(field: _Field, leaf: Any) -> None:
    if isinstance(leaf, str):
        field.texts.append(leaf)
        flat, dtype = np.array([_checksum(stable_part(leaf))]), "str"
    elif isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized or leaf.is_complex():
            return
        flat, dtype = leaf.detach().reshape(-1), str(leaf.dtype).removeprefix("torch.")
    elif (flat := np.asarray(leaf).reshape(-1)).dtype.kind in "biuf":
        dtype = flat.dtype.name
    else:
        return
    sample = flat[:: len(flat) // _MAX_ELEMENTS | 1]
    values = sample.cpu().double().numpy() if isinstance(sample, torch.Tensor) else sample
    field.pieces.append(np.array(values, np.float64))
    field.types.add(dtype)
    field.size += len(flat)


def _choose_records(client: Client, loader: Loader) -> list[tuple[Any, int, int]]:
    """The records, count and seed of each batch to load. They come from the job's first slots."""
    if loader.record_bytes:
        count = min(
            max(_MAX_COPIED_BYTES // loader.record_bytes, _RECORDS), _MAX_COPIED_RECORDS, loader.length
        )
        return [(np.linspace(0, loader.length - 1, count).astype(np.int64), count, 0)]
    slots = ((step, slot) for step in range(1, client.steps + 1) for slot in range(client.slots))
    tasks = (task for task in itertools.starmap(client.peek, slots) if loader.count(client, task))
    if isinstance(loader.size, Files):
        return [(client.records(task), task.size, task.seed) for task in itertools.islice(tasks, 1)]
    batches: list[tuple[Any, int, int]] = []
    for task in itertools.islice(tasks, _MAX_BATCHES):
        count = min(loader.count(client, task), _RECORDS)
        if sum(each[1] for each in batches) + count <= _RECORDS:
            batches.append((loader.records(client, task)[:count], count, task.seed))
    return batches


def _load_fields(client: Client, loader: Loader) -> tuple[dict[str, _Field], int]:
    fields: dict[str, _Field] = collections.defaultdict(_Field)
    total = 0
    for records, count, seed in _choose_records(client, loader):
        total += count
        for path, leaf in _leaves(loader.load(records, seed), "batch", count):
            if path in fields or len(fields) < _MAX_FIELDS:
                _gather(fields[path], leaf)
    return dict(fields), total


def _describes_the_process(field: _Field, records: int) -> bool:
    """Whether a field may hold a pid, a host, a time or an address. Labels that are all 0 or 1 do not."""
    values = field.values()
    rows = values.reshape(records, -1) if len(values) % records == 0 else values
    if (rows == rows[0]).all() and not np.isin(rows[0], (-1, 0, 1)).all():
        return True
    return are_volatile_texts(field.texts) if field.texts else are_volatile_numbers(values)


def _tolerance(field: _Field, records: int) -> float:
    is_signal = field.size >= _SIGNAL_ELEMENTS * records
    if field.types.issubset(_EXACT_TYPES if is_signal else _EXACT_TYPES + _SAMPLE_TYPES):
        return 0.0
    return _SIGNAL_TOLERANCE if is_signal or not field.types.issubset(_PRECISE_TYPES) else _FLOAT_TOLERANCE


def _keys(fields: dict[str, _Field]) -> list[str]:
    """The fields' paths without their places in lists, whose lengths may vary."""
    return sorted({stable_part(re.sub(r"\[[:\d]+\]", "", path)) for path in fields})


def _stream_positions(loader: Loader) -> list[int | None]:
    """Where the data set's open files stand. A Python generator has no position to show, and gives None."""
    positions: list[int | None] = []
    for value in reachable(loader.parts):
        if type(value) is types.GeneratorType:
            positions.append(None)
        elif issubclass(type(value), io.IOBase):
            try:
                positions += (
                    [value.tell()] if not value.closed and value.readable() and value.seekable() else []
                )
            except (OSError, ValueError):  # A text file that is being iterated does not tell.
                positions.append(None)
    return positions


def _refuse_streams(path: str, earlier: list[int | None], now: list[int | None]) -> None:
    if earlier != now or None in now:
        raise UnsupportedError(
            f"the data set gives another {path} when it is asked for the same records again, and it reads on "
            "in an open file or a generator: make a record depend on its index, or use kilter.torch.Shards"
        )


def add_record_fingerprints(client: Client, loader: Loader) -> None:
    """Loads a few records twice, as slots are loaded, and shows each field that came out the same."""
    try:
        with temporarily_seeded([]):
            fields, records = _load_fields(client, loader)
            streams = _stream_positions(loader)
            again, _ = _load_fields(client, loader)
    except Exception as error:  # A real fault recurs in the slot that has the record, and is raised there.
        logger.warning("kilter: this worker's records cannot be compared with the job's (%r)", error)
        return
    for path, field in fields.items():
        if not (field.size and path in again and again[path].size):
            continue
        values = field.values()
        repeats = np.array_equal(values, again[path].values(), equal_nan=True)
        if _describes_the_process(field, records):
            continue
        if not repeats:
            _refuse_streams(path, streams, _stream_positions(loader))
            continue
        if tolerance := _tolerance(field, records):
            values = np.arcsinh(values)  # A column of large numbers must not hide a change in the others.
        client.add_fingerprint(f"the dataset's {path}", values, tolerance=tolerance)
    # A field is compared only with one of the same name, so a change of name must show by itself.
    keys = _keys(fields)
    if keys == _keys(again) and not any(are_volatile_texts([key]) for key in keys):
        client.add_fingerprint("the list of the dataset's keys", [_checksum(key) for key in keys])


def _instruction_set() -> str:
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def add_gradient_fingerprint(client: Client, samples: list[Array], conditions: str) -> None:
    """Shows the gradient of the job's first slot, if all the `samples` of it are the same.

    Other initial weights, or other hardware, can change a gradient entirely without any fault. So these
    `conditions` are part of the name, and only workers that share them are compared.
    """
    if all(np.array_equal(samples[0], other) for other in samples[1:]):
        checksum = zlib.crc32(f"{conditions}, {_instruction_set()}".encode())
        name = f"the first gradient (of setup {checksum:08x})"
        client.add_fingerprint(name, samples[0], tolerance=_GRADIENT_TOLERANCE)
