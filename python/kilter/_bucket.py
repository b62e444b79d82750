"""The files of a job whose folder is in a bucket."""

import contextlib
import ctypes
import fnmatch
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ._library import Code, Handle, StrPath, call, exception, kl_error, lib, text

_LOCK_POLL_S = 0.5


def is_in_bucket(path: StrPath) -> bool:
    return os.fspath(path).startswith("s3://")


@dataclass(frozen=True)
class BucketPath(os.PathLike[str]):
    """It offers those methods of `pathlib.Path` that a job's files need. `Path` itself would drop a slash."""

    url: str

    def __fspath__(self) -> str:
        return self.url

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(f"{self.url.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def _fetch(self, function: Callable[..., int]) -> bytes:
        content, size, error = ctypes.c_void_p(), ctypes.c_size_t(), kl_error()
        if function(text(self.url), ctypes.byref(content), ctypes.byref(size), error):
            raise FileNotFoundError(self.url) if error.code == Code.ENOTFOUND else exception(error)
        try:
            return ctypes.string_at(content, size.value)
        finally:
            lib.kl_bucket_free(content)

    def read_bytes(self) -> bytes:
        return self._fetch(lib.kl_bucket_read)

    def write_bytes(self, content: bytes) -> None:
        call(lib.kl_bucket_write, text(self.url), content, len(content))

    def glob(self, pattern: str) -> list["BucketPath"]:
        """Only the pattern's last part may have wildcards."""
        inner, _, last = pattern.rpartition("/")
        folder = self / inner
        names = os.fsdecode(folder._fetch(lib.kl_bucket_list)).split("\0")[:-1]
        return [folder / name for name in fnmatch.filter(names, last)]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock, error = Handle(lib.kl_bucket_lock_open, lib.kl_bucket_lock_close, text(self.url)), kl_error()
        try:
            while lib.kl_bucket_lock_try(lock, error):
                if error.code != Code.EAGAIN:
                    raise exception(error)
                time.sleep(_LOCK_POLL_S)
            yield
        finally:
            lock.close()


def path_of(folder: StrPath) -> Path | BucketPath:
    return BucketPath(os.fspath(folder)) if is_in_bucket(folder) else Path(folder)
