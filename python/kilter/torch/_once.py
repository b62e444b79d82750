"""job.once after the loop. The job's master has gone by then, so the workers agree through its folder."""

import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .._library import Array

_START_FIELD = 19  # of /proc/self/stat, after the command's name
_taken: dict[
    Path, float
] = {}  # For each file, when the value that this process last took from it was written.


def _process_start() -> float:
    """When this process began, in seconds since 1970."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[_START_FIELD])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def call_once_in(folder: Path, number: int, run: Callable[[], Array]) -> Array:
    """Whoever locks the call's file first runs it, and leaves the value there for the others.

    The lock ends with its process, so the next worker runs a call that has left no value. A value that is
    older than this process is an earlier run's: a script that is run again must save again. So must a notebook's
    cell, whose process has taken the value before.
    """
    path = folder / "once" / f"{number}.value"
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not path.exists() or path.stat().st_mtime <= _taken.get(path, _process_start()):
            path.with_suffix(".new").write_bytes(run().tobytes())
            os.replace(path.with_suffix(".new"), path)
        _taken[path] = path.stat().st_mtime
        return np.fromfile(path, np.uint8)
