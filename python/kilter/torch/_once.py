"""job.once after the loop. The job's master has gone by then, so the workers agree through its folder."""

import fcntl
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .._bucket import BucketPath
from .._library import Array

_TIME = struct.Struct("<d")
_taken_from_bucket: dict[BucketPath, float] = {}  # When each value that this process has had was written.
_START_FIELD = 19  # of /proc/self/stat, after the command's name
_taken: dict[
    Path, float
] = {}  # For each file, when the value that this process last took from it was written.


def _process_start() -> float:
    """When this process began, in seconds since 1970."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[_START_FIELD])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _call_once_in_bucket(path: BucketPath, run: Callable[[], Array]) -> Array:
    """The value follows the time at which it was written. The lock is taken only if there is no new value."""

    def take() -> Array | None:
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
        (written,) = _TIME.unpack_from(content)
        if written <= _taken_from_bucket.get(path, _process_start()):
            return None
        _taken_from_bucket[path] = written
        return np.frombuffer(content, np.uint8, offset=_TIME.size).copy()

    if (value := take()) is None:
        with BucketPath(f"{path}.lock").locked():
            if (value := take()) is None:
                value = run()
                _taken_from_bucket[path] = time.time()
                path.write_bytes(_TIME.pack(_taken_from_bucket[path]) + value.tobytes())
    return value


def call_once_in(folder: Path | BucketPath, number: int, run: Callable[[], Array]) -> Array:
    """Whoever locks the call's file first runs it, and leaves the value there for the others.

    The lock ends with its process, so the next worker runs a call that has left no value. A value that is
    older than this process is an earlier run's: a script that is run again must save again. So must a
    notebook's cell, whose process has taken the value before.
    """
    if isinstance(folder, BucketPath):
        return _call_once_in_bucket(folder / "once" / f"{number}.value", run)
    path = folder / "once" / f"{number}.value"
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not path.exists() or path.stat().st_mtime <= _taken.get(path, _process_start()):
            path.with_suffix(".new").write_bytes(run().tobytes())
            os.replace(path.with_suffix(".new"), path)
        _taken[path] = path.stat().st_mtime
        return np.fromfile(path, np.uint8)
