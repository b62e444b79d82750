"""Tells apart workers whose PyTorch rounds differently.

PyTorch names only the instruction set of its own kernels. The libraries for products and convolutions choose
theirs by the CPU's maker and model, and by switches of their own, so they are tried.
"""

import functools
import zlib

import numpy as np
import torch
from torch.nn import functional


def _numbers(*shape: int) -> torch.Tensor:
    """They are the same everywhere, and use no generator of the program's."""
    whole = np.arange(np.prod(shape), dtype=np.int64) ** 2 % 1009 - 504
    return torch.from_numpy((whole / 1009).astype(np.float32).reshape(shape))


@functools.cache
def arithmetic_digest() -> str:
    """A checksum of what a few common operations give on this CPU."""
    x, images = _numbers(48, 800), _numbers(2, 32, 8, 8)
    with torch.autocast("cpu", enabled=False):
        results = [
            x @ x.T,
            x[:1] @ x.T,
            x.T @ x[:, :24],
            functional.conv2d(images, _numbers(32, 32, 3, 3)),
            functional.gelu(x),
            x.softmax(1),
            x.tanh(),
        ]
    return f"{zlib.crc32(b''.join(result.numpy().tobytes() for result in results)):08x}"
