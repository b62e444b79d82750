"""Loads the slots that this worker is likely to get next, in forked processes.

Threads would share the global random generators with the model. A wrong guess, a process that died and a
record that raised all end alike: the worker loads the slot itself, and gets the same batch or the exception.
"""

import contextlib
import fcntl
import io
import itertools
import multiprocessing
import os
import pickle
import signal
import stat
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from .._client import Client, Task
from .._library import Array, logger
from ._data import Loader

_FORK = multiprocessing.get_context("fork")


def _from_array(array: Array, stride: tuple[int, ...]) -> torch.Tensor:
    """With the strides and alignment of a tensor made here: they choose the kernel, and so the bits."""
    values = torch.from_numpy(array)
    return torch.empty_strided(values.shape, stride, dtype=values.dtype, device="cpu").copy_(values)


class _Pickler(pickle.Pickler):
    """A tensor's own pickling is slow, and takes along all the storage that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such type or layout
                if (compact := value.clone()).stride() == value.stride():
                    return _from_array, (compact.numpy(), value.stride())
        return NotImplemented


def _descriptors(has_kind: Callable[[int], bool]) -> Iterator[int]:
    """This process's open descriptors of one kind, apart from the standard three."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            if descriptor > 2 and has_kind(os.fstat(descriptor).st_mode):
                yield descriptor


def _read_positions() -> dict[int, int]:
    """Where each file that is open for reading stands."""
    positions = {}
    for descriptor in _descriptors(stat.S_ISREG):
        with contextlib.suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def _replace(descriptor: int, path: str, flags: int) -> None:
    opened = os.open(path, flags)
    os.dup2(opened, descriptor, inheritable=False)
    os.close(opened)


def _stop_sharing(positions: dict[int, int], own: Connection) -> None:
    """A fork shares each file's position, and each socket's stream, so one process would get what another
    asked for. Files are opened anew. A data set that needs a socket must connect again, or else fails here.
    """
    for descriptor, position in positions.items():
        try:
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            _replace(descriptor, f"/proc/self/fd/{descriptor}", flags)
            os.lseek(descriptor, position, os.SEEK_SET)
        except OSError:
            _replace(descriptor, os.devnull, os.O_WRONLY)
    for descriptor in list(_descriptors(stat.S_ISSOCK)):
        if descriptor != own.fileno():
            _replace(descriptor, os.devnull, os.O_PATH)


def _serve(loader: Loader, connection: Connection, positions: dict[int, int]) -> None:
    """Answers requests until the worker closes its end, or dies."""
    _stop_sharing(positions, connection)
    loader.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, OSError):
        while True:
            request, reply = connection.recv(), io.BytesIO()
            try:
                _Pickler(reply, pickle.HIGHEST_PROTOCOL).dump((loader.load(*request), None))
            except Exception as error:
                reply = io.BytesIO(pickle.dumps((None, f"{type(error).__name__}: {error}")))
            connection.send_bytes(reply.getbuffer())


class _Process:
    """It has one request at a time, so neither end can block while the other is writing."""

    def __init__(self, loader: Loader):
        self.connection, theirs = _FORK.Pipe()
        self.slot: Task | None = None  # that it is loading
        self._process = _FORK.Process(target=_serve, args=(loader, theirs, _read_positions()), daemon=True)
        self._process.start()
        theirs.close()

    def close(self) -> None:
        self.connection.close()
        self._process.kill()
        self._process.join()


class Prefetcher:
    def __init__(self, client: Client, loader: Loader, processes: int):
        self._client, self._loader = client, loader
        self._processes: list[_Process] = []
        self._step = 0
        self._slots: set[int] = set()  # that this worker got in that step
        self._earlier_slots = set(range(client.slots))  # and in the one before
        self._warned = False
        for _ in range(processes):
            self._add_process()

    def _add_process(self) -> None:
        self._processes.append(_Process(self._loader))

    def close(self) -> None:
        while self._processes:
            self._processes.pop().close()
        self._loader.close()

    def get(self, task: Task) -> Any:
        if not self._processes:
            return self._load(task)
        holder = next((each for each in self._processes if each.slot == task), None)
        batch, failure = self._receive(holder) if holder else (None, None)
        self._request_ahead(task)
        if holder and not failure:
            return batch
        batch = self._load(task)
        if failure and not self._warned:
            logger.warning("kilter: a slot could not be prefetched, and was loaded here (%s)", failure)
            self._warned = True
        return batch

    def _load(self, task: Task) -> Any:
        return self._loader.load(self._loader.records(self._client, task), task.seed)

    def _receive(self, process: _Process) -> tuple[Any, str | None]:
        process.slot = None
        try:
            batch, failure = pickle.loads(process.connection.recv_bytes())
        except (EOFError, OSError):
            self._processes.remove(process)
            process.close()
            self._add_process()
            return None, "its process died"
        return batch, failure

    def _guess(self, task: Task) -> Iterator[Task]:
        """The master keeps a worker on the same slots for as long as it can."""
        if task.step != self._step:
            self._step, self._earlier_slots, self._slots = (
                task.step,
                self._slots or self._earlier_slots,
                set(),
            )
        self._slots.add(task.slot)
        slots = sorted(self._slots | self._earlier_slots)
        step = task.step
        while step <= self._client.steps:
            later = (slot for slot in slots if step > task.step or slot > task.slot)
            ahead = [self._client.peek(step, slot, task.stride) for slot in later]
            yield from (each for each in ahead if self._loader.count(self._client, each))
            step += self._client.peek(step, 0, task.stride).stride

    def _request_ahead(self, task: Task) -> None:
        guesses = itertools.islice(self._guess(task), len(self._processes))
        wanted = list(guesses)
        for process in list(self._processes):
            if process.slot in wanted:
                wanted.remove(process.slot)
            elif process.slot and process.connection.poll():
                self._receive(process)
        idle = [process for process in self._processes if process.slot is None]
        for process, guess in zip(idle, wanted, strict=False):
            process.slot = guess
            with contextlib.suppress(OSError):  # it died, which _receive will see
                process.connection.send((self._loader.records(self._client, guess), guess.seed))
