"""libkilter through ctypes, which releases the GIL in every call. It mirrors include/kilter."""

import ctypes
import logging
import operator
import os
import weakref
from collections.abc import Callable
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import ConflictError, DataError, Error, JobFailedError, UnsupportedError, UsageError

Array = NDArray[Any]
StrPath = str | os.PathLike[str]

MAX_RANK = 8
NO_GROUP = 0xFFFFFFFF
Code = IntEnum(
    "Code",
    "OK EINVAL EIO ENOTFOUND ECORRUPT EDATA ENOMEM ECONFLICT EUNAVAILABLE EAGAIN EFAILED EDRAINED",
    start=0,
)
OptimizerKind = IntEnum("OptimizerKind", "SGD ADAGRAD ADADELTA ADAM ADAMW RMSPROP FTRL", start=0)
Role = IntEnum("Role", "PARAMETER BUFFER FROZEN ASSIGNED SAVED_STATE", start=0)
TaskKind = IntEnum(
    "TaskKind",
    "TASK_TRAIN TASK_EVALUATE TASK_END TASK_LOAD TASK_FLUSH TASK_SAVE TASK_CALL TASK_STEP "
    "TASK_UPDATE TASK_RESULT",
    start=0,
)
Request = IntEnum("Request", "REQUEST_PASS REQUEST_CALL REQUEST_STOP", start=0)
# In the order of kl_dtype, as NumPy and PyTorch name them.
DTYPES = (
    *("float32", "float64", "float16", "bfloat16"),
    *("int64", "int32", "int16", "int8", "uint64", "uint8", "bool"),
)

LogWriter = ctypes.CFUNCTYPE(None, c_void_p, c_char_p)


def _fields(*runs: tuple[str, Any]) -> list[tuple[str, Any]]:
    return [(name, kind) for names, kind in runs for name in names.split()]


class kl_error(ctypes.Structure):
    _fields_ = _fields(("code os_errno", c_int), ("text", c_char * 1024))


class kl_log(ctypes.Structure):
    _fields_ = _fields(("write", LogWriter), ("context", c_void_p))


class kl_optimizer(ctypes.Structure):
    _fields_ = _fields(
        ("kind", c_int),
        ("lr weight_decay momentum dampening beta1 beta2 rho eps lr_decay", c_double),
        ("initial_accumulator l1 l2", c_double),
        ("nesterov amsgrad centered maximize", c_bool),
    )


class kl_schedule(ctypes.Structure):
    _fields_ = _fields(("kind", c_int), ("warmup_steps", c_uint64), ("final_factor", c_double))


class kl_job(ctypes.Structure):
    _fields_ = _fields(
        ("records", c_uint64),
        ("batch_size epochs slots", c_uint32),
        ("seed", c_uint64),
        ("clip_norm", c_double),
        ("schedule", kl_schedule),
        ("evaluate", c_bool),
        ("async", c_bool),
        ("staleness", ctypes.c_int32),
        ("compression", c_int),
        ("max_batch_size", c_uint32),
        ("batch_schedule", c_char_p),
        ("max_steps evaluate_every", c_uint64),
        ("evaluation_slots", c_uint32),
        ("monitor", c_char_p),
        ("monitor_max", c_bool),
        ("patience", c_uint32),
        ("start_from", c_char_p),
        ("earlier_steps", c_uint64),
        ("earlier_epochs", c_uint32),
        ("worker_updates", c_bool),
    )


class kl_client_options(ctypes.Structure):
    _fields_ = _fields(("store folder build", c_char_p), ("patience_ms", c_uint32), ("log", kl_log))


class kl_tensor(ctypes.Structure):
    _fields_ = _fields(
        ("name", c_char_p),
        ("role dtype", c_int),
        ("rank", c_uint32),
        ("shape", c_uint64 * MAX_RANK),
        ("group", c_uint32),
        ("values", c_void_p),
    )


class kl_table_config(ctypes.Structure):
    _fields_ = _fields(
        ("name", c_char_p),
        ("width group", c_uint32),
        ("init_scale", c_float),
        ("admit_count evict_steps", c_uint32),
        ("rows", c_uint64),
        ("initial", c_void_p),
    )


class kl_task(ctypes.Structure):
    _fields_ = _fields(
        ("kind", c_int),
        ("step", c_uint64),
        ("epoch slot count", c_uint32),
        ("seed", c_uint64),
        ("stride", c_uint32),
    )


class kl_figure(ctypes.Structure):
    _fields_ = _fields(("name", c_char_p), ("value", c_double))


class kl_update(ctypes.Structure):
    _fields_ = _fields(
        ("is_void is_skipped", c_bool),
        ("loss", c_double),
        ("has_gradient", c_void_p),
        ("figures", POINTER(kl_figure)),
        ("figure_count", c_uint32),
    )


class kl_model_tensor(ctypes.Structure):
    _fields_ = _fields(
        ("dtype", c_int),
        ("rank", c_uint32),
        ("shape", c_uint64 * MAX_RANK),
        ("values", c_void_p),
        ("size_bytes", c_size_t),
    )


class kl_data_options(ctypes.Structure):
    _fields_ = _fields(
        ("paths", POINTER(c_char_p)),
        ("path_count", c_size_t),
        ("label ignore categorical format separator decimal header", c_char_p),
        ("skip_bad", c_uint64),
        ("threads", c_uint32),
        ("log", kl_log),
        ("encoding", c_char_p),
        ("exclude", POINTER(c_char_p)),
        ("exclude_count", c_size_t),
        ("first_file_columns", c_bool),
        ("numeric time list text weight positive parent_columns", c_char_p),
        ("find_kinds", c_bool),
    )


class kl_batch(ctypes.Structure):
    _fields_ = _fields(
        ("count dense_width", c_uint32), ("dense starts keys values fields labels classes weights", c_void_p)
    )


class kl_values(ctypes.Structure):
    _fields_ = _fields(
        ("name", c_char_p),
        ("reals integers", c_void_p),
        ("text", c_char_p),
        ("text_ends missing row_ends indices", c_void_p),
        ("was_float32", c_bool),
    )


class kl_queue_options(ctypes.Structure):
    _fields_ = _fields(
        ("endpoints address", c_char_p),
        ("patience_ms complaint_ms", c_uint32),
        ("group", c_uint64),
        ("log", kl_log),
    )


_HANDLE, _OUT, _ERROR = c_void_p, POINTER(c_void_p), POINTER(kl_error)
# For each function its result, then its arguments. Arrays go by their address.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "kl_version": (c_char_p,),
    "kl_optimizer_defaults": (kl_optimizer, c_int),
    "kl_table_initial": (None, POINTER(kl_table_config), c_uint64, c_void_p, c_size_t, c_void_p),
    "kl_client_open": (c_int, POINTER(kl_job), POINTER(kl_client_options), _OUT, _ERROR),
    "kl_client_close": (None, _HANDLE),
    "kl_client_add_group": (c_int, _HANDLE, POINTER(kl_optimizer), _ERROR),
    "kl_client_add_tensor": (c_int, _HANDLE, POINTER(kl_tensor), _ERROR),
    "kl_client_add_table": (c_int, _HANDLE, POINTER(kl_table_config), _ERROR),
    "kl_client_add_alias": (c_int, _HANDLE, c_char_p, c_char_p, _ERROR),
    "kl_client_start_afresh": (c_int, _HANDLE, c_char_p, _ERROR),
    "kl_client_seal": (c_int, _HANDLE, _ERROR),
    "kl_client_add_setting": (c_int, _HANDLE, c_char_p, c_char_p, _ERROR),
    "kl_client_add_fingerprint": (c_int, _HANDLE, c_char_p, c_void_p, c_size_t, c_double, _ERROR),
    "kl_client_next": (c_int, _HANDLE, POINTER(kl_task), _ERROR),
    "kl_client_job": (POINTER(kl_job), _HANDLE),
    "kl_client_steps": (c_uint64, _HANDLE),
    "kl_client_folder": (c_char_p, _HANDLE),
    "kl_client_open_model": (c_int, _HANDLE, _OUT, _ERROR),
    "kl_client_peek": (kl_task, _HANDLE, c_uint64, c_uint32, c_uint32),
    "kl_client_records": (None, _HANDLE, POINTER(kl_task), c_void_p),
    "kl_client_lookup": (c_int, _HANDLE, c_uint32, c_void_p, c_size_t, c_void_p, _ERROR),
    "kl_client_add_rows": (c_int, _HANDLE, c_uint32, c_void_p, c_size_t, c_void_p, _ERROR),
    "kl_client_tune": (c_int, _HANDLE, c_uint32, POINTER(kl_optimizer), _ERROR),
    "kl_client_log": (c_int, _HANDLE, c_char_p, c_double, _ERROR),
    "kl_client_log_weighted": (c_int, _HANDLE, c_char_p, c_double, c_double, _ERROR),
    "kl_client_weigh": (c_int, _HANDLE, c_double, _ERROR),
    "kl_client_set_count": (c_int, _HANDLE, c_uint32, _ERROR),
    "kl_client_submit": (c_int, _HANDLE, c_void_p, c_double, _ERROR),
    "kl_client_request": (c_int, _HANDLE, c_int, _ERROR),
    "kl_client_update": (POINTER(kl_update), _HANDLE),
    "kl_client_bytes": (c_void_p, _HANDLE, c_void_p),
    "kl_client_read_parent_state": (c_int, _HANDLE, _ERROR),
    "kl_client_reserve": (c_int, _HANDLE, c_size_t, c_void_p, _ERROR),
    "kl_client_drain": (None, _HANDLE),
    "kl_path_check": (c_int, c_char_p, _ERROR),
    "kl_bucket_read": (c_int, c_char_p, c_void_p, c_void_p, _ERROR),
    "kl_bucket_list": (c_int, c_char_p, c_void_p, c_void_p, _ERROR),
    "kl_bucket_free": (None, c_void_p),
    "kl_bucket_write": (c_int, c_char_p, c_void_p, c_size_t, _ERROR),
    "kl_bucket_lock_open": (c_int, c_char_p, _OUT, _ERROR),
    "kl_bucket_lock_try": (c_int, _HANDLE, _ERROR),
    "kl_bucket_lock_close": (None, _HANDLE),
    "kl_model_open": (c_int, c_char_p, _OUT, _ERROR),
    "kl_model_close": (None, _HANDLE),
    "kl_model_find": (c_int, _HANDLE, c_char_p, POINTER(kl_model_tensor), _ERROR),
    "kl_predictor_open": (c_int, c_char_p, _OUT, _ERROR),
    "kl_predictor_close": (None, _HANDLE),
    "kl_predictor_describe": (c_char_p, _HANDLE),
    "kl_predictor_reads": (c_bool, _HANDLE, c_char_p),
    "kl_predictor_predict": (c_int, _HANDLE, POINTER(kl_values), c_size_t, c_size_t, c_void_p, _ERROR),
    "kl_predictor_embed": (c_int, _HANDLE, POINTER(kl_values), c_size_t, c_void_p, _ERROR),
    "kl_data_open": (c_int, POINTER(kl_data_options), c_char_p, _OUT, _ERROR),
    "kl_data_close": (None, _HANDLE),
    "kl_data_records": (c_uint64, _HANDLE),
    "kl_data_fingerprint": (c_uint64, _HANDLE),
    "kl_data_columns": (c_char_p, _HANDLE),
    "kl_data_batch": (c_int, _HANDLE, POINTER(kl_job), POINTER(kl_task), POINTER(kl_batch), _ERROR),
    "kl_scan_open": (c_int, POINTER(kl_data_options), c_char_p, _OUT, _ERROR),
    "kl_scan_next": (c_int, _HANDLE, c_uint32, POINTER(kl_batch), _ERROR),
    "kl_scan_close": (None, _HANDLE),
    "kl_queue_open": (c_int, POINTER(kl_queue_options), _OUT, _ERROR),
    "kl_queue_close": (None, _HANDLE),
    "kl_queue_set_dataset": (c_int, _HANDLE, c_void_p, c_size_t, _ERROR),
    "kl_queue_pass": (c_int, _HANDLE, c_void_p, _ERROR),
    "kl_queue_check_run": (c_int, _HANDLE, c_bool, _ERROR),
    "kl_queue_next_task": (c_int, _HANDLE, c_uint32, c_void_p, _ERROR),
    "kl_queue_read": (c_int, _HANDLE, c_void_p, c_void_p, _ERROR),
    "kl_queue_give_back": (None, _HANDLE, c_char_p),
    "kl_queue_request_save": (c_int, _HANDLE, c_char_p, c_uint32, c_void_p, _ERROR),
    "kl_recordio_open": (c_int, c_void_p, c_size_t, POINTER(kl_log), _OUT, _ERROR),
    "kl_recordio_read": (c_int, _HANDLE, c_void_p, c_void_p, _ERROR),
    "kl_recordio_close": (None, _HANDLE),
}


def _find_native() -> Path:
    """The folder of the library and the binary: the wheel's own or, in a checkout, the build's."""
    package = Path(__file__).resolve().parent
    build = Path(os.environ.get("KILTER_BIN") or package.parent.parent / "build" / "kilter").parent
    for folder in (package / "native", build):
        if (folder / "libkilter.so.1").exists():
            return folder.resolve()
    raise ImportError(f"{build} has no libkilter.so.1: install Kilter with pip, or run make")


def _load(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


NATIVE = _find_native()
lib = _load(NATIVE / "libkilter.so.1")
logger = logging.getLogger("kilter")
LOG = kl_log(LogWriter(lambda _, line: logger.warning("kilter: %s", line.decode(errors="replace"))))

_EXCEPTIONS: dict[int, type[Error]] = {
    Code.EINVAL: UsageError,
    Code.EDATA: DataError,
    Code.ECONFLICT: ConflictError,
    Code.EFAILED: JobFailedError,
}


def exception(error: kl_error) -> Error:
    return _EXCEPTIONS.get(error.code, Error)(error.text.decode(errors="replace"))


def call(function: Callable[..., int], *arguments: object) -> None:
    """Calls a function whose last argument is a kl_error, and raises what it reports."""
    error = kl_error()
    if function(*arguments, error):
        raise exception(error)


def in_this_process(action: Callable[[], object]) -> Callable[[], object]:
    """Makes a clean-up that a forked child, which inherits it, leaves to its parent."""
    owner = os.getpid()
    return lambda: action() if os.getpid() == owner else None


class Handle:
    """Owns what `opener` makes, until close or garbage collection. ctypes takes it for the pointer."""

    def __init__(self, opener: Callable[..., int], closer: Callable[[c_void_p], None], *arguments: object):
        pointer = self._as_parameter_ = c_void_p()
        call(opener, *arguments, pointer)
        self.close = weakref.finalize(self, in_this_process(lambda: closer(pointer)))


def whole(name: str, value: object, bits: int, least: int = 0) -> int:
    """Checks an argument for an unsigned field, which ctypes would cut to fit in silence."""
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise UsageError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= number < 1 << bits:
        raise UsageError(f"{name} must be between {least} and 2^{bits} - 1, not {number}")
    return number


def text(value: str) -> bytes:
    if not isinstance(value, str) or "\0" in value:
        raise UsageError(f"{value!r} must be text with no NUL in it")
    return os.fsencode(value)


def dtype_code(name: str, dtype: str) -> int:
    if dtype not in DTYPES:
        raise UnsupportedError(f"'{name}' is {dtype}, but a model holds only {', '.join(DTYPES)}")
    return DTYPES.index(dtype)


def borrow(address: int | None, dtype: str, count: int, owner: object = None) -> Array:
    """Views the library's memory as a flat array, which keeps `owner` alive."""
    if not count or not address:
        return np.empty(0, dtype)
    memory: Any = (c_char * (count * np.dtype(dtype).itemsize)).from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, dtype)
