"""The calls of kilter/client.h that a worker needs if it runs the update itself."""

from ctypes import byref, c_size_t, c_void_p
from typing import NamedTuple

from .. import _library as c
from .._client import Client, Task, as_task
from .._library import Array, lib


class Update(NamedTuple):
    is_void: bool
    is_skipped: bool
    loss: float
    has_gradient: Array  # by the number of the tensor
    figures: dict[str, float]


class UpdatingClient(Client):
    _runs_update = True

    @property
    def has_exact_slot(self) -> bool:
        """Whether a step's gradient is its one slot's, bit for bit."""
        job = lib.kl_client_job(self._handle).contents
        return self.slots == 1 and not job.compression and not job.clip_norm

    @property
    def epoch_steps(self) -> int:
        job = lib.kl_client_job(self._handle).contents
        return int(-(-job.records // job.batch_size))

    def add_weight(self, name: str, values: Array, dtype: str) -> None:
        self._add_tensor(name, values, c.Role.ASSIGNED, dtype)

    def add_gradient(self, name: str, values: Array) -> int:
        """Returns the number of the tensor."""
        self._add_tensor(name, values, c.Role.PARAMETER, None, c.NO_GROUP)
        self._parameters[name] = (self._tensor_count - 1, values.shape)
        return self._tensor_count - 1

    def next(self) -> tuple[c.TaskKind, Task]:
        task = self._next()
        return c.TaskKind(task.kind), as_task(task)

    def request(self, request: c.Request) -> None:
        self._call(lib.kl_client_request, request)

    def update(self) -> Update:
        update = lib.kl_client_update(self._handle).contents
        has_gradient = c.borrow(update.has_gradient, "bool", self._tensor_count)
        figures = {each.name.decode(): each.value for each in update.figures[: update.figure_count]}
        return Update(update.is_void, update.is_skipped, update.loss, has_gradient, figures)

    def bytes(self) -> Array:
        """They are the library's, until the next task."""
        size = c_size_t()
        address = lib.kl_client_bytes(self._handle, byref(size))
        return c.borrow(address, "uint8", size.value)

    def parent_state(self) -> Array:
        """It is empty unless the job's parent ran job.steps() too."""
        self._call(lib.kl_client_read_parent_state)
        return self.bytes()

    def reserve(self, size: int) -> Array:
        memory = c_void_p()
        self._call(lib.kl_client_reserve, size, byref(memory))
        return c.borrow(memory.value, "uint8", size)
