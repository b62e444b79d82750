"""Under plain python: runs the job's master and server for this one worker."""

import collections
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from typing import IO

from ._bucket import is_in_bucket
from ._errors import JobFailedError
from ._library import NATIVE, StrPath, call, in_this_process, lib, text

_MAX_RESTARTS = 10


def is_supervised() -> bool:
    """Whether `kilter run`, or whoever started the roles one by one, has said where the job is."""
    return bool(os.environ.get("KILTER_OUT") or os.environ.get("KILTER_STORE"))


def supervised_folder() -> str | None:
    """The folder of the job to join. It is None if only the job's store knows it."""
    return os.environ.get("KILTER_OUT") or None


class Folder(os.PathLike[str]):
    """A job folder. With no path it is temporary, and goes with the last reference to this object."""

    def __init__(self, path: StrPath | None):
        if path is not None and not is_in_bucket(path):
            call(lib.kl_path_check, text(os.fspath(path)))  # An absolute path would no longer show a scheme.
        self.is_temporary: bool = path is None or (isinstance(path, Folder) and path.is_temporary)
        self._given = path  # may itself be a temporary Folder
        self._path = (
            None if path is None else os.fspath(path) if is_in_bucket(path) else os.path.abspath(path)
        )

    def __fspath__(self) -> str:
        if self._path is None:
            path = self._path = tempfile.mkdtemp(prefix="kilter-")
            weakref.finalize(self, in_this_process(lambda: shutil.rmtree(path, ignore_errors=True)))
        return self._path


class Supervisor:
    """`kilter run` with no workers. It takes a checkpoint and exits if this process dies."""

    def __init__(self, folder: Folder, parent: str | None):
        self._folder = folder
        self._flags = [] if parent is None else [f"--from={parent}"]  # It checks all of the parent first.
        self._restarts = 0
        self._last_lines: collections.deque[str] = collections.deque(maxlen=1)
        self._start()

    def _start(self) -> None:
        # A terminal gets the progress bar. Elsewhere the lines pass through sys.stderr, for notebooks.
        terminal = sys.stderr is sys.__stderr__ and os.isatty(2)
        self._process = subprocess.Popen(
            [str(NATIVE / "kilter"), "run", "--workers=0", f"--out={os.fspath(self._folder)}", *self._flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=None if terminal else subprocess.PIPE,
            env={**os.environ, "KILTER_PARENT_PID": str(os.getpid())},
            start_new_session=True,  # Ctrl-C is for this process, which may be a notebook that lives on
        )
        self._relay = threading.Thread(target=self._pass_on, args=(self._process.stderr,), daemon=True)
        self._relay.start()

    def _pass_on(self, lines: IO[bytes] | None) -> None:
        if lines is None:
            return
        with lines:
            for line in lines:
                self._last_lines.append(line.decode(errors="replace"))
                print(self._last_lines[-1], end="", file=sys.stderr, flush=True)

    def check(self) -> None:
        """Replaces it if it was killed, and raises if it gave up."""
        status = self._process.poll()
        if not status:
            return
        self._relay.join()
        if status < 0 and self._restarts < _MAX_RESTARTS:
            self._restarts += 1
            self._start()
            return
        said = "".join(self._last_lines).strip().removeprefix("kilter: ")
        raise JobFailedError(said or f"the job's servers stopped with status {status}")

    def stop(self, done: bool) -> None:
        """Waits until the job's processes have gone. An unfinished job takes a checkpoint first."""
        if not done:
            self._process.send_signal(signal.SIGTERM)
        self._process.wait()
        self._relay.join()
