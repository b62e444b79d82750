"""Kilter's file readers."""

import json
import os
from collections.abc import Iterable, Iterator
from ctypes import c_char_p
from typing import Any, NamedTuple

import numpy as np

from ._library import LOG, Handle, StrPath, borrow, call, kl_batch, kl_data_options, lib, text, whole

Paths = StrPath | Iterable[StrPath]
Columns = str | int | Iterable[str | int]


class Batch(NamedTuple):
    """Records from files: NumPy arrays, or tensors from kilter.torch.

    Record r has the sparse entries starts[r] up to starts[r + 1]: one for each categorical cell, or libsvm's
    pairs.
    """

    dense: Any  # float32 [records, width], as in the file; NaN where missing
    starts: Any  # int64 [records + 1]
    keys: Any  # int64 [entries]: the 64 bits of a hash of column and category, or of libsvm's index
    values: Any  # float32 [entries]; 1 for a category
    fields: Any  # int64 [entries]: which of the categorical or sparse columns
    labels: Any  # float32 [records]; NaN if the label is text, or absent
    classes: Any  # int64 [records]: the label's place among the classes; -1 if it has none


def _copy(batch: kl_batch) -> Batch:
    count = batch.count
    starts = borrow(batch.starts, "uint32", count + 1).astype(np.int64)
    entries = int(starts[-1])
    return Batch(
        borrow(batch.dense, "float32", count * batch.dense_width).reshape(count, batch.dense_width).copy(),
        starts,
        borrow(batch.keys, "int64", entries).copy(),
        borrow(batch.values, "float32", entries).copy(),
        borrow(batch.fields, "uint32", entries).astype(np.int64),
        borrow(batch.labels, "float64", count).astype(np.float32),
        borrow(batch.classes, "int32", count).astype(np.int64),
    )


def _options(
    paths: Paths, skip_bad: int, header: bool | None, **settings: Columns | StrPath | None
) -> kl_data_options:
    encoded = [text(os.fspath(p)) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    options = kl_data_options((c_char_p * len(encoded))(*encoded), len(encoded), log=LOG)
    options.skip_bad = whole("skip_bad", skip_bad, 64)
    if header is not None:
        options.header = b"yes" if header else b"no"
    for name, value in settings.items():
        if value is not None:
            parts = [value] if isinstance(value, str | int | os.PathLike) else value
            setattr(options, name, text(",".join(map(str, parts))) or None)
    return options


class Files:
    """A data set in the formats that `kilter train` reads; the options are its flags of the same names.

    Every record is checked and kept, parsed, in the folder `cache`: by default in the job's folder under
    `kilter run`, else in a temporary file. A running job keeps the records that it began with: a worker
    that starts later and gives the same arguments gets those, whatever has happened to the files. `columns`
    says how they were understood.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        label: StrPath | int | None = None,
        ignore: Columns | None = None,
        categorical: Columns | None = None,
        format: str | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        header: bool | None = None,
        encoding: str | None = None,
        skip_bad: int = 0,
        cache: StrPath | None = None,
    ):
        self._form: dict[str, Any] = {
            "skip_bad": skip_bad,
            "header": header,
            "format": format,
            "separator": separator,
            "decimal": decimal,
            "encoding": encoding,
        }
        options = _options(paths, label=label, ignore=ignore, categorical=categorical, **self._form)
        folder = None if cache is None else text(os.fspath(cache))
        self._handle = Handle(lib.kl_data_open, lib.kl_data_close, options, folder)
        self._fingerprint = f"{lib.kl_data_fingerprint(self._handle):016x}"
        self.columns: dict[str, Any] = json.loads(lib.kl_data_columns(self._handle))

    def __len__(self) -> int:
        return int(lib.kl_data_records(self._handle))

    def scan(self, paths: Paths, batch_size: int = 4096, *, label: StrPath | None = None) -> Iterator[Batch]:
        """Streams other files in order, read with this data set's columns and classes.

        The label column may be absent. For IDX images, `label` is their label file.
        """
        limit = whole("batch_size", batch_size, 32, least=1)
        options = _options(paths, label=label, **self._form)
        scan = Handle(lib.kl_scan_open, lib.kl_scan_close, options, lib.kl_data_columns(self._handle))
        batch = kl_batch()
        while True:
            call(lib.kl_scan_next, scan, limit, batch)
            if not batch.count:
                return
            yield _copy(batch)

    def _read(self, job: object, task: object) -> Batch:
        batch = kl_batch()
        call(lib.kl_data_batch, self._handle, job, task, batch)
        return _copy(batch)
