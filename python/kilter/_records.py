"""Paddle's readers of RecordIO: from the task queue, and from local files."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_bool, c_char_p, c_size_t, c_uint32, c_void_p, string_at
from functools import partial
from typing import Any, Literal

from ._errors import DataError, UsageError
from ._files import Paths
from ._library import LOG, Code, Handle, call, exception, kl_error, kl_queue_options, lib, text, whole
from ._unpickle import load_plain

Decode = Literal["plain", "bytes", "pickle"]
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "plain": load_plain,
    "bytes": bytes,
    "pickle": partial(pickle.loads, encoding="latin1"),
}
_PATIENCE_MS = 100  # between looks at Ctrl-C
_finished: set[tuple[bytes, ...]] = set()  # the jobs whose passes this process has been through


def _patterns(paths: Paths) -> list[bytes]:
    if isinstance(paths, str) and not os.path.exists(paths) and "{" not in paths:
        paths = paths.split(",")
    return [text(os.fspath(path)) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _checked(decode: Decode) -> Decode:
    if decode not in _DECODERS:
        raise UsageError(f"decode must be 'plain', 'bytes' or 'pickle', not {decode!r}")
    return decode


def _decode(record: bytes, decode: Decode, where: str) -> Any:
    if not record and decode != "bytes":
        return None
    try:
        return _DECODERS[decode](record)
    except Exception as error:  # unpickling raises nearly every kind
        remedy = "decode='bytes' gives records as they are"
        if decode == "plain":
            remedy += ", and decode='pickle' runs the code of data that you trust"
        raise DataError(f"{where} cannot be unpickled: {error}; {remedy}") from error


def _read(function: Callable[..., int], handle: Handle) -> Iterator[bytes]:
    address, size = c_void_p(), c_size_t()
    while True:
        call(function, handle, byref(address), byref(size))
        if not size.value:
            return
        chunk, at = string_at(address, size.value), 0
        while at < len(chunk):
            start = at + 4
            at = start + int.from_bytes(chunk[at:start], "little")
            yield chunk[start:at]


def held_elsewhere(pass_id: int) -> UsageError:
    return UsageError(
        f"pass {pass_id} cannot end, since an earlier iterator still holds a task: finish it, or delete it"
    )


def _wait(function: Callable[..., int], *arguments: object) -> None:
    error = kl_error()
    while (code := function(*arguments, error)) == Code.EAGAIN:
        pass
    if code:
        raise exception(error)


class CloudReader:
    """What cloud_reader gives. It holds no connection between iterations, so it may be forked or pickled."""

    def __init__(self, paths: Paths, etcd_endpoints: str, timeout_sec: float, decode: Decode):
        self._patterns, self._endpoints = _patterns(paths), text(etcd_endpoints)
        self._complaint_ms = whole("timeout_sec, in ms,", int(timeout_sec * 1000), 32)
        self._decode = _checked(decode)
        self._next_pass: int | None = None
        self._open_pass: int | None = None  # that it left to another iterator of the same thread
        if not self._patterns:
            raise UsageError("no dataset specified")

    @contextmanager
    def _connect(self, group: int = 0) -> Iterator[Handle]:
        options = kl_queue_options(self._endpoints, None, _PATIENCE_MS, self._complaint_ms, group, LOG)
        queue = Handle(lib.kl_queue_open, lib.kl_queue_close, options)
        try:
            count = len(self._patterns)
            _wait(lib.kl_queue_set_dataset, queue, (c_char_p * count)(*self._patterns), count)
            yield queue
        finally:
            queue.close()

    @staticmethod
    def _choose_pass(queue: Handle, wanted: int | None) -> int:
        """A newcomer joins the job's pass, and so does a reader that left it unfinished."""
        current = c_uint32()
        _wait(lib.kl_queue_pass, queue, byref(current))
        return current.value if wanted is None else min(wanted, current.value)

    def _is_open(self, queue: Handle, pass_id: int) -> bool:
        return self._choose_pass(queue, None) == pass_id

    def _task(self, queue: Handle) -> Iterator[Any]:
        for number, record in enumerate(_read(lib.kl_queue_read, queue)):
            try:
                value = _decode(record, self._decode, f"record {number} of a task")
            except DataError as error:
                lib.kl_queue_give_back(queue, str(error).encode(errors="replace"))
                raise
            yield value

    def _tasks(self, queue: Handle, pass_id: int) -> Iterator[Iterator[Any]]:
        got = c_bool()
        while True:
            _wait(lib.kl_queue_next_task, queue, pass_id, byref(got))
            if not got:
                return
            yield self._task(queue)

    def _pass(self) -> Iterator[Iterator[Any]]:
        with self._connect() as queue:
            pass_id = self._choose_pass(queue, self._next_pass)
            self._next_pass = pass_id + 1
            was_open, self._open_pass = self._open_pass == pass_id, None
            yield from self._tasks(queue, pass_id)
            if self._is_open(queue, pass_id):
                if was_open:
                    raise held_elsewhere(pass_id)
                self._open_pass = pass_id

    def __call__(self) -> Iterator[Any]:
        """This trainer's records of one pass. Asking past a task's last record finishes it."""
        for task in self._pass():
            yield from task

    def tasks(self) -> Iterator[list[Any]]:
        """The same pass, a task at a time: to shuffle and batch with no buffer that a crash would lose."""
        for task in self._pass():
            yield list(task)

    def passes(self, count: int) -> Iterator[int]:
        """Gives the job's pass until it has done `count`, for loops that a replacement trainer joins.

        Raises ConflictError if an earlier run has made them all.
        """
        job, is_first = (self._endpoints, *self._patterns), True
        while True:
            with self._connect() as queue:
                self._next_pass = self._choose_pass(queue, None)
                if is_first and self._next_pass >= count > 0:
                    _wait(lib.kl_queue_check_run, queue, job in _finished)
            if self._next_pass >= count:
                _finished.add(job)
                return
            is_first = False
            yield self._next_pass

    def request_save_model(self, trainer_id: str, block_ms: int) -> bool:
        """Whether this trainer is to save the model. If so, no other is for block_ms."""
        granted, duration = c_bool(), whole("block_ms", block_ms, 32)
        with self._connect() as queue:
            _wait(lib.kl_queue_request_save, queue, text(trainer_id), duration, byref(granted))
        return granted.value


def cloud_reader(
    paths: Paths, etcd_endpoints: str, timeout_sec: float = 5, buf_size: int = 64, *, decode: Decode = "plain"
) -> CloudReader:
    """A reader on the task queue of `master`: each call of it iterates over this trainer's share of a pass.

    `paths` are patterns on the master's machine. After `timeout_sec` without a master the reader says so, and
    goes on trying. `buf_size` has no effect: records are read a chunk at a time. `decode` is as for recordio.
    """
    return CloudReader(paths, etcd_endpoints, timeout_sec, decode)


def _read_files(patterns: list[bytes], decode: Decode) -> Iterator[Any]:
    array = (c_char_p * len(patterns))(*patterns)
    files = Handle(lib.kl_recordio_open, lib.kl_recordio_close, array, len(patterns), LOG)
    name = ", ".join(map(os.fsdecode, patterns[:3]))
    for number, record in enumerate(_read(lib.kl_recordio_read, files)):
        yield _decode(record, decode, f"record {number} of {name}")


def recordio(paths: Paths, buf_size: int = 100, *, decode: Decode = "plain") -> Callable[[], Iterator[Any]]:
    """A reader on local files: each call of it iterates over all their records.

    `decode` is "plain" for pickles of plain data and NumPy arrays, which runs no code; "bytes" for the
    records as they are; or "pickle" for any pickle, from data that you trust. An empty one unpickles to None.
    """
    return partial(_read_files, _patterns(paths), _checked(decode))
