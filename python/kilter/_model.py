"""Reads a finished model.safetensors."""

import os

import numpy as np

from ._library import DTYPES, Array, Code, Handle, StrPath, borrow, call, kl_error, kl_model_tensor, lib, text
from ._local import Folder


class ModelFile:
    def __init__(self, handle: Handle, path: StrPath):
        self._handle = handle
        self.path = Folder(path)  # It keeps a temporary job's folder, from which a later job may start.

    @classmethod
    def open(cls, path: StrPath) -> "ModelFile":
        """Opens a model and, in a job's folder, verifies it, which reads the whole file."""
        return cls(Handle(lib.kl_model_open, lib.kl_model_close, text(os.fspath(path))), path)

    def has(self, name: str) -> bool:
        code: int = lib.kl_model_find(self._handle, text(name), kl_model_tensor(), kl_error())
        return code == Code.OK

    def find(self, name: str) -> tuple[Array, str]:
        """A read-only view of a tensor, and its type. NumPy has no bfloat16, so that comes as int16."""
        tensor = kl_model_tensor()
        call(lib.kl_model_find, self._handle, text(name), tensor)
        dtype = DTYPES[tensor.dtype]
        stored = "int16" if dtype == "bfloat16" else dtype
        values = borrow(tensor.values, stored, tensor.size_bytes // np.dtype(stored).itemsize, self._handle)
        values.flags.writeable = False
        return values.reshape(tensor.shape[: tensor.rank]), dtype
