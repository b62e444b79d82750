"""A worker, on NumPy arrays."""

import json
import os
import signal
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import _library as c
from ._bucket import BucketPath, path_of
from ._drain import on_sigterm
from ._errors import UnsupportedError, UsageError
from ._files import Files
from ._hash_seed import restart_for_lasting_job, seed_fingerprint
from ._library import Array, StrPath, lib, text, whole
from ._local import Folder, Supervisor, is_supervised
from ._model import ModelFile
from ._optimizer import Optimizer
from ._stopping import set_evaluation, set_length, set_monitor

_PATIENCE_MS = 100  # the longest that Ctrl-C waits for the library
_LOSS_IS_SUM = -1.0  # KL_LOSS_IS_SUM
_COMPRESSIONS = (None, "bf16", "bf16-feedback")  # in the order of kl_compression


class Task(NamedTuple):
    """One slot of one step to compute or, if `evaluate`, the model to measure after `step`."""

    evaluate: bool
    step: int  # from 1
    epoch: int  # from 0
    slot: int  # of the step, or of the evaluation
    size: int  # records in the slot
    seed: int  # 64 bits, for the task's random numbers
    stride: int = 1  # with max_batch_size, how many steps from `step` on make one update


def as_task(task: c.kl_task) -> Task:
    evaluate = task.kind == c.TaskKind.TASK_EVALUATE
    return Task(evaluate, task.step, task.epoch, task.slot, task.count, task.seed, task.stride)


def as_keys(keys: ArrayLike) -> Array:
    """Keys of any integer type as contiguous uint64. A negative one stands for its 64 bits."""
    array = np.asarray(keys)
    if array.dtype.kind not in "iu" and array.size:
        raise UsageError(f"a table's keys must be integers, not {array.dtype}")
    return np.asarray(array.view(np.uint64) if array.dtype == np.int64 else array, np.uint64, order="C")


class _Membership:
    """What a client must give up, apart from the client so that garbage collection can do it too."""

    def __init__(self, handle: c.Handle):
        self.handle = handle
        self.arrays: list[Array] = []  # the library holds their addresses
        self.supervisor: Supervisor | None = None
        self.done = False

    def leave(self) -> None:
        self.handle.close()
        if self.supervisor:
            self.supervisor.stop(self.done)


class Client:
    """A worker of a job. Declare the model with the add_ methods, then compute whatever `tasks` hands out.

    `data` is the number of records, or Files. Under `kilter run` the client joins that job. Under plain
    python it runs the job itself, in the folder `out`, by default a temporary one. `build` names the gradient
    code; workers that differ in it are reported. One thread at a time may use a client.

    The job ends after `epochs` or `max_steps`, whichever comes first. With `evaluate` it is evaluated after
    each epoch, or after every `evaluate_every` steps, in `evaluation_slots` tasks. With `monitor`, the name
    of a figure that evaluations log, the job's model is the one with the "min" or "max" of that, as
    `monitor_mode` says. The job then ends after `patience` evaluations in a row with no new best.

    With mode="async" each slot is an update of its own, applied after at most `staleness` others (by default
    twice the slots). Each record still counts once, but the model varies from run to run.

    compress="bf16" sends gradients in 16 bits. "bf16-feedback" carries each rounding error over to the next
    push, and the model's last bits then depend on which worker computed what.

    With max_batch_size the batch grows where that learns faster, and the learning rate with it. The model
    then depends on timing, unless `batch_schedule` is that of an earlier job's result.

    `start_from` is a finished job's folder or a model file. Its arrays and tables then take the place of the
    declared values, and a job also gives its optimizer state.
    """

    _runs_update = False
    _ran_supervised_job = False
    _has_started_any_job = False  # From then on, a restart of the script would repeat training.

    def __init__(
        self,
        data: int | Files,
        *,
        batch_size: int,
        epochs: int | None = None,
        max_steps: int | None = None,
        seed: int = 0,
        slots: int | None = None,
        clip_norm: float | None = None,
        evaluate: bool = False,
        evaluate_every: int | None = None,
        evaluation_slots: int | None = None,
        monitor: str | None = None,
        monitor_mode: str | None = None,
        patience: int | None = None,
        mode: str = "exact",
        staleness: int | None = None,
        compress: str | None = None,
        max_batch_size: int | None = None,
        batch_schedule: str | None = None,
        start_from: StrPath | None = None,
        out: StrPath | None = None,
        build: str = f"numpy {np.__version__}",
    ):
        if clip_norm is not None and not clip_norm > 0:
            raise UsageError(f"clip_norm must be above 0, or None for no clipping, not {clip_norm}")
        if mode not in ("exact", "async"):
            raise UsageError(f"mode must be 'exact' or 'async', not {mode!r}")
        if staleness is not None and mode != "async":
            raise UsageError("staleness needs mode='async'")
        if compress not in _COMPRESSIONS:
            raise UsageError(f"compress must be 'bf16', 'bf16-feedback' or None, not {compress!r}")
        self._files = data if isinstance(data, Files) else None
        job = c.kl_job(
            records=whole("the number of records", len(data) if isinstance(data, Files) else data, 64, 1),
            batch_size=whole("batch_size", batch_size, 32, least=1),
            slots=0 if slots is None else whole("slots", slots, 32, least=1),
            seed=whole("seed", seed, 64),
            clip_norm=clip_norm or 0,
            evaluate=evaluate,
            worker_updates=self._runs_update,
            compression=_COMPRESSIONS.index(compress),
        )
        set_length(job, epochs, max_steps)
        set_evaluation(job, evaluate_every, evaluation_slots)
        set_monitor(job, monitor, monitor_mode, patience)
        if max_batch_size is not None:
            job.max_batch_size = whole("max_batch_size", max_batch_size, 32, least=1)
        if batch_schedule is not None:
            job.batch_schedule = text(str(batch_schedule))
        if mode == "async":
            setattr(job, "async", True)
            job.staleness = -1 if staleness is None else whole("staleness", staleness, 31)
        self._start_from = start_from  # It may be a temporary Folder.
        if start_from is not None:
            if not os.fspath(start_from):
                raise UsageError("start_from is empty: name a job's folder or a model file, or give None")
            job.start_from = text(os.fspath(start_from))
        self._own_folder = None if is_supervised() else Folder(out)
        is_lasting = self._own_folder is None or not self._own_folder.is_temporary
        if is_lasting and not Client._has_started_any_job:
            restart_for_lasting_job()
        folder = None if self._own_folder is None else text(os.fspath(self._own_folder))
        options = c.kl_client_options(folder=folder, build=text(build), patience_ms=_PATIENCE_MS, log=c.LOG)
        self._member = _Membership(c.Handle(lib.kl_client_open, lib.kl_client_close, job, options))
        self._leave = weakref.finalize(self, c.in_this_process(self._member.leave))
        self._error = c.kl_error()
        self._groups: dict[Optimizer, int] = {}
        self._tensor_count = 0
        self._parameters: dict[str, tuple[int, tuple[int, ...]]] = {}  # number and shape
        self._tables: dict[str, tuple[int, int]] = {}  # number and width
        self._started = self._in_task = False
        self.slots: int = lib.kl_client_job(self._handle).contents.slots
        self.steps: int = lib.kl_client_steps(self._handle)
        declared = lib.kl_client_job(self._handle).contents
        self._parent = os.fsdecode(declared.start_from) if declared.start_from else None
        self.earlier_steps: int = declared.earlier_steps  # of the job's ancestors
        self.earlier_epochs: int = declared.earlier_epochs
        self.folder: Path | BucketPath | None = None  # known once `tasks` has joined the job
        if self._files is not None:
            self.add_setting("data", self._files._fingerprint)
        if is_lasting and (hash_seed := seed_fingerprint()) is not None:
            self.add_fingerprint("the hash seed (which matters unless the script sorts its sets)", hash_seed)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Leaves the job. Under plain python that stops it, with a checkpoint."""
        self._leave()

    @property
    def _handle(self) -> c.Handle:
        if not self._leave.alive:
            raise UsageError("the client is closed")
        return self._member.handle

    def _call(self, function: Callable[..., int], *arguments: object) -> None:
        while code := function(self._handle, *arguments, self._error):
            if code == c.Code.EDRAINED:
                raise SystemExit(128 + signal.SIGTERM)
            if code != c.Code.EAGAIN:
                raise c.exception(self._error)
            if self._member.supervisor:
                self._member.supervisor.check()

    # Declarations

    def add_parameter(self, name: str, values: Array, optimizer: Optimizer) -> None:
        """Declares a float32 array that `optimizer` trains. The job writes its weights into it, in place."""
        self._add_tensor(name, values, c.Role.PARAMETER, None, self._group(optimizer))
        self._parameters[name] = (self._tensor_count - 1, values.shape)

    def add_buffer(self, name: str, values: Array, *, dtype: str | None = None) -> None:
        """Declares an array that tasks change in place, and that is reset before each.

        A step keeps the mean of the slots' values if it is float32, else the value of the first slot that
        changed it. `dtype="bfloat16"` says that an array of 16-bit integers holds that type.
        """
        self._add_tensor(name, values, c.Role.BUFFER, dtype)

    def add_frozen(self, name: str, values: Array, *, dtype: str | None = None) -> None:
        """Declares an array that never changes, to be the same in every worker and saved with the model."""
        self._add_tensor(name, values, c.Role.FROZEN, dtype)

    def _add_tensor(self, name: str, values: Array, role: int, dtype: str | None, group: int = 0) -> None:
        if not isinstance(values, np.ndarray) or not (values.flags.carray and values.dtype.isnative):
            raise UsageError(f"'{name}' must be a writable, C-contiguous NumPy array in native byte order")
        if values.ndim > c.MAX_RANK:
            raise UnsupportedError(f"'{name}' has {values.ndim} axes, and the limit is {c.MAX_RANK}")
        if dtype not in (None, values.dtype.name) and (dtype, values.itemsize) != ("bfloat16", 2):
            raise UsageError(f"'{name}' is {values.dtype}, which cannot hold {dtype}")
        code = c.dtype_code(name, dtype or values.dtype.name)
        tensor = c.kl_tensor(text(name), role, code, values.ndim, values.shape, group, values.ctypes.data)
        self._call(lib.kl_client_add_tensor, tensor)
        self._member.arrays.append(values)
        self._tensor_count += 1

    def add_table(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer,
        *,
        init_scale: float = 0.0,
        admit_count: int = 0,
        evict_steps: int = 0,
        initial: ArrayLike | None = None,
    ) -> None:
        """Declares an embedding table: a row of `dim` floats for each 64-bit key, kept on the servers.

        An unseen row is uniform in ±init_scale. A key gets a row once it has come `admit_count` times, and
        loses it after `evict_steps` steps without it. With `initial` ([rows, dim], copied), the table has
        just the keys 0 to rows - 1, and is saved as an ordinary tensor.
        """
        table = c.kl_table_config(
            text(name),
            whole("dim", dim, 32),
            self._group(optimizer),
            init_scale,
            whole("admit_count", admit_count, 32),
            whole("evict_steps", evict_steps, 32),
        )
        if initial is not None:
            rows = np.array(initial, np.float32, order="C")
            if rows.shape[1:] != (dim,) or not len(rows):
                raise UsageError(f"the initial rows of '{name}' are {rows.shape}, not (rows, {dim})")
            table.rows, table.initial = len(rows), rows.ctypes.data
            self._member.arrays.append(rows)
        self._call(lib.kl_client_add_table, table)
        self._tables[name] = (len(self._tables), dim)

    def add_alias(self, alias: str, name: str) -> None:
        """Saves the array or fixed-size table `name` under `alias` too: for tied weights."""
        self._call(lib.kl_client_add_alias, text(alias), text(name))

    def start_afresh(self, name: str) -> None:
        """Lets a declared array or table start from its own values, and not from the parent's."""
        self._call(lib.kl_client_start_afresh, text(name))

    def add_setting(self, name: str, value: object) -> None:
        """Declares anything else that workers, and a resumed job, must agree on. It is compared as text."""
        self._call(lib.kl_client_add_setting, text(name), text(str(value)))

    def add_fingerprint(self, name: str, values: ArrayLike, *, tolerance: float = 0.0) -> None:
        """Shows numbers that every worker can reproduce, such as a few of the records.

        A worker, or a resumed job, whose numbers differ from the first worker's is refused. They may be apart
        by about `tolerance` times their Euclidean norm. A name that only one side has is not compared.
        """
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise UsageError(f"the fingerprint '{name}' must be made of real numbers, not {array.dtype}")
        array = np.asarray(array, np.float64, order="C")
        self._call(lib.kl_client_add_fingerprint, text(name), array.ctypes.data, array.size, float(tolerance))

    def _group(self, optimizer: Optimizer) -> int:
        if not isinstance(optimizer, Optimizer):
            raise UsageError(f"the optimizer must be a kilter.Optimizer, not {type(optimizer).__name__}")
        if optimizer not in self._groups:
            self._call(lib.kl_client_add_group, optimizer._declared)
            self._groups[optimizer] = len(self._groups)
        return self._groups[optimizer]

    # The job

    def tasks(self) -> Iterator[Task]:
        """Yields tasks until the job is done, and the arrays hold the final model. Each needs one `submit`.

        A worker may see a step twice or never. Leaving the loop early closes the client.
        """
        with self._joined():
            while (task := self._next()).kind != c.TaskKind.TASK_END:
                self._in_task = True
                yield as_task(task)
                if self._in_task:
                    raise UsageError("every task needs a call of submit()")

    @contextmanager
    def _joined(self) -> Iterator[None]:
        """The body takes tasks with _next, and ends with the job."""
        self._start()
        handlers = ExitStack()
        try:
            if not self._member.supervisor:
                handlers.enter_context(on_sigterm(self._drain))
            yield
            self._member.done = True
            Client._ran_supervised_job |= self._own_folder is None
        finally:
            handlers.close()
            if not self._member.done:
                self.close()
        if self._member.supervisor:
            self._member.supervisor.stop(done=True)

    def _next(self) -> c.kl_task:
        task = c.kl_task()
        self._call(lib.kl_client_next, task)
        self.folder = self.folder or path_of(os.fsdecode(lib.kl_client_folder(self._handle)))
        return task

    def _drain(self) -> None:
        if not self._leave.alive:
            raise SystemExit(128 + signal.SIGTERM)
        lib.kl_client_drain(self._handle)

    def _start(self) -> None:
        if self._started or not self._leave.alive:
            raise UsageError("a client runs its tasks once, before it is closed: make another to resume")
        if self._own_folder is None and Client._ran_supervised_job:
            raise UnsupportedError("a script runs one job under kilter run: give each job a run of its own")
        self._call(lib.kl_client_seal)  # A model that does not fit its parent leaves no folder.
        self._started = Client._has_started_any_job = True
        if self._own_folder is not None:
            self._member.supervisor = Supervisor(self._own_folder, self._parent)

    def peek(self, step: int, slot: int, stride: int = 1) -> Task:
        """The task for a slot of any step, such as one to prefetch."""
        if not (1 <= step <= self.steps and 0 <= slot < self.slots):
            raise UsageError(f"the job has the steps 1 to {self.steps}, and the slots 0 to {self.slots - 1}")
        return as_task(lib.kl_client_peek(self._handle, step, whole("stride", stride, 32, least=1), slot))

    def records(self, task: Task) -> Any:
        """What a training task is to compute on: the records' indices as int64, or a Batch of Files."""
        if task.evaluate or not (1 <= task.step <= self.steps and 0 <= task.slot < self.slots):
            raise UsageError(f"only a training task of this job has records, not {task}")
        known = lib.kl_client_peek(self._handle, task.step, task.stride, task.slot)
        if self._files is not None:
            return self._files._read(lib.kl_client_job(self._handle), known)
        indices = np.empty(known.count, np.int64)
        lib.kl_client_records(self._handle, known, indices.ctypes.data)
        return indices

    @property
    def history(self) -> list[dict[str, Any]]:
        """The record of each finished epoch or evaluation, if the job evaluates or logs."""
        paths: list[Path | BucketPath] = list(self.folder.glob("epochs/*.json")) if self.folder else []
        return [json.loads(path.read_bytes()) for path in sorted(paths, key=str)]

    @property
    def result(self) -> dict[str, Any]:
        """The finished job's result. It has `steps` and `stopped_early`, and `best_step` with a monitor."""
        if not self._member.done or self.folder is None:
            raise UsageError("there is no result until the job is done")
        return dict(json.loads((self.folder / "result.json").read_bytes()))

    def _open_model(self) -> ModelFile:
        folder = self._own_folder or os.fsdecode(lib.kl_client_folder(self._handle))
        return ModelFile(c.Handle(lib.kl_client_open_model, lib.kl_model_close, self._handle), folder)

    # Within a task

    def _table(self, name: str) -> tuple[int, int]:
        if name not in self._tables:
            raise UsageError(f"no table '{name}' was declared")
        return self._tables[name]

    def lookup(self, table: str, keys: ArrayLike) -> Array:
        """The rows ([*keys.shape, dim]) of keys that may repeat. After the job, the final rows."""
        number, width = self._table(table)
        keys = as_keys(keys)
        rows = np.empty((*keys.shape, width), np.float32)
        self._call(lib.kl_client_lookup, number, keys.ctypes.data, keys.size, rows.ctypes.data)
        return rows

    def add_rows(self, table: str, keys: ArrayLike, gradients: ArrayLike) -> None:
        """Adds gradients ([*keys.shape, dim]) for a table's rows to the task's."""
        number, width = self._table(table)
        keys, rows = as_keys(keys), np.asarray(gradients, np.float32, order="C")
        if rows.shape != (*keys.shape, width):
            raise UsageError(f"the gradients of '{table}' are {rows.shape}, not {(*keys.shape, width)}")
        self._call(lib.kl_client_add_rows, number, keys.ctypes.data, keys.size, rows.ctypes.data)

    def tune(self, optimizer: Optimizer, **settings: float) -> None:
        """Changes a group's settings for the task's step. They must be a function of the step alone."""
        if optimizer not in self._groups:
            raise UsageError(f"nothing was declared with this {optimizer}")
        self._call(lib.kl_client_tune, self._groups[optimizer], optimizer._with(settings))

    def log(self, weight: float | None = None, /, **figures: float) -> None:
        """Adds figures to the epoch's record: means over the slot's records, or an evaluation's values.

        `weight` says how many items they are means over, as when an evaluation's slots differ in size.
        """
        for name, value in figures.items():
            if weight is None:
                self._call(lib.kl_client_log, text(name), float(value))
            else:
                self._call(lib.kl_client_log_weighted, text(name), float(value), float(weight))

    def weigh(self, weight: float | str, records: int | None = None) -> None:
        """Says what the slot's loss was divided by, if not by its records; or that it is a "sum".

        The step then has the gradient and the loss of the whole batch. `records` is the number that the slot
        really had, if the caller has left some out or makes its own batches. With 0, it is skipped.
        """
        if records is not None:
            self._call(lib.kl_client_set_count, whole("records", records, 32))
        if weight != "sum" and (isinstance(weight, str) or not weight >= 0):
            raise UsageError(f'weight must be a number, 0 or more, or "sum", not {weight!r}')
        self._call(lib.kl_client_weigh, _LOSS_IS_SUM if weight == "sum" else float(weight))

    def submit(self, loss: float = 0.0, gradients: Mapping[str, ArrayLike | None] | None = None) -> None:
        """Ends the task with the slot's mean loss and its gradients by name; an evaluation has neither.

        A parameter that has no gradient in any slot of a step is not updated.
        """
        addresses, arrays = (c_void_p * self._tensor_count)(), []
        for name, gradient in (gradients or {}).items():
            if name not in self._parameters:
                raise UsageError(f"no parameter '{name}' was declared")
            if gradient is None:
                continue
            number, shape = self._parameters[name]
            array = np.asarray(gradient, np.float32, order="C")
            if array.shape != shape:
                raise UsageError(f"the gradient of '{name}' is {array.shape}, not {shape}")
            arrays.append(array)  # a converted one must outlive the call
            addresses[number] = array.ctypes.data
        self._call(lib.kl_client_submit, addresses if arrays else None, float(loss))
        self._in_task = False
