"""Turns plain values and tensors into bytes, and back. Reading them runs no pickled code.

The bytes are the length of a JSON text, that text, and then the elements of each tensor that it lists.
"""

import collections
import json
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .._errors import UnsupportedError
from .._library import Array

_LENGTH_BYTES = 8
_ALIGNMENT = 16
_SEQUENCES: dict[str, type] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size, pathlib.PosixPath)
}
_MAPPINGS: dict[str, type] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _by_stride(tensor: torch.Tensor) -> list[int]:
    """The axes in the order of memory. That order chooses PyTorch's kernels, and so the bits of a sum."""
    return sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))


class Packed:
    """A value that is ready to be written. It refers to the value's tensors, and has no copy of them."""

    def __init__(self, value: Any, name: str):
        self._tensors: list[tuple[int, torch.Tensor]] = []
        self._tensor_bytes = 0
        self._text = json.dumps(self._encode(value, name), separators=(",", ":")).encode()
        self._start = _aligned(_LENGTH_BYTES + len(self._text))
        self.size = self._start + self._tensor_bytes

    def _place(self, tensor: torch.Tensor) -> int:
        offset = self._tensor_bytes
        self._tensors.append((offset, tensor))
        self._tensor_bytes += _aligned(tensor.nbytes)
        return offset

    def _encode_tensor(self, tensor: torch.Tensor, where: str) -> list[Any]:
        if tensor.is_sparse:
            parts = [self._encode(part, where) for part in (tensor._indices(), tensor._values())]
            return ["sparse", *parts, list(tensor.shape), tensor.is_coalesced()]
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise UnsupportedError(f"{where} is a tensor of {tensor.layout} and {tensor.dtype}")
        axes = _by_stride(tensor)
        laid_out = tensor.permute(axes)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return ["tensor", self._place(laid_out), dtype, list(laid_out.shape), axes, tensor.device.type]

    def _encode(self, value: Any, where: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value.detach(), where)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            raw = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return ["numpy", self._place(raw), raw.numel(), value.dtype.str, shape]
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind in (complex, torch.dtype, torch.device):
            return [kind.__name__, str(value).removeprefix("torch.")]
        if kind is collections.deque:
            return ["deque", value.maxlen, self._encode(list(value), where)]
        if kind in _SEQUENCES.values():
            items = value.parts if kind is pathlib.PosixPath else value
            return [kind.__name__, *(self._encode(item, f"{where}[{i}]") for i, item in enumerate(items))]
        if isinstance(value, Mapping):
            pairs = [[self._encode(k, where), self._encode(v, f"{where}[{k!r}]")] for k, v in value.items()]
            return [kind.__name__ if kind in _MAPPINGS.values() else "dict", *pairs]
        raise UnsupportedError(
            f"{where} is a {kind.__name__}, but workers can share only numbers, texts, tensors, arrays, "
            "and lists, tuples, sets and dicts of them"
        )

    def write(self, reserve: Callable[[int], Array]) -> None:
        """`reserve` gives that many bytes to write into."""
        memory = reserve(self.size)
        head = len(self._text).to_bytes(_LENGTH_BYTES, "little") + self._text
        memory[: self._start] = np.frombuffer(head.ljust(self._start), np.uint8)
        body = torch.from_numpy(memory[self._start :])
        for offset, tensor in self._tensors:
            end = offset + tensor.nbytes
            if tensor.numel():
                body[offset:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            if end % _ALIGNMENT:
                body[end : _aligned(end)] = 0


def to_bytes(value: Any, name: str) -> Array:
    packed = Packed(value, name)
    memory = np.empty(packed.size, np.uint8)
    packed.write(lambda _: memory)
    return memory


def can_pack(value: Any) -> bool:
    try:
        Packed(value, "")
    except (UnsupportedError, RecursionError):
        return False
    return True


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no type of element")
    return dtype


class _Reader:
    def __init__(self, body: Array, accelerator: torch.device):
        self._body, self._accelerator = body, accelerator

    def _tensor(self, offset: int, dtype: str, shape: list[int], axes: list[int], device: str) -> Any:
        tensor = torch.empty(shape, dtype=_dtype(dtype), device="cpu")
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).numpy()[:] = self._body[offset : offset + tensor.nbytes]
        tensor = tensor.permute([axes.index(axis) for axis in range(len(axes))]).detach()
        return tensor if device == "cpu" else tensor.to(self._accelerator)

    def _numpy(self, offset: int, size: int, dtype: str, shape: list[int] | None) -> Any:
        values = self._body[offset : offset + size].copy().view(dtype)
        return values[0] if shape is None else values.reshape(shape)

    def decode(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        match node:
            case ["tensor", *fields]:
                return self._tensor(*fields)
            case ["sparse", indices, values, shape, is_coalesced]:
                parts = self.decode(indices), self.decode(values)
                return torch.sparse_coo_tensor(
                    *parts, shape, is_coalesced=is_coalesced, check_invariants=True
                )
            case ["numpy", *fields]:
                return self._numpy(*fields)
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["complex", text]:
                return complex(text)
            case ["dtype", name]:
                return _dtype(name)
            case ["device", name]:
                return torch.device(name)
            case ["deque", most, items]:
                return collections.deque(self.decode(items), most)
            case ["PosixPath", *parts]:
                return pathlib.PosixPath(*parts)
            case [kind, *pairs] if kind in _MAPPINGS:
                return _MAPPINGS[kind]({self.decode(key): self.decode(value) for key, value in pairs})
        return _SEQUENCES[node[0]]([self.decode(item) for item in node[1:]])


def unpack(memory: Array, accelerator: torch.device) -> Any:
    """The value owns its memory. Tensors that were not on the CPU are put on `accelerator`."""
    end = _LENGTH_BYTES + int.from_bytes(memory[:_LENGTH_BYTES].tobytes(), "little")
    return _Reader(memory[_aligned(end) :], accelerator).decode(
        json.loads(memory[_LENGTH_BYTES:end].tobytes())
    )
