"""The names of a model's tensors without the wrappers that torch.compile puts around modules."""

import contextlib
import json
from pathlib import Path

from torch import nn

from .._library import StrPath

_WRAPPED = "_orig_mod"  # The attribute under which a wrapper holds its module.


def is_compiled_wrapper(module: nn.Module) -> bool:
    return list(module._modules) == [_WRAPPED]


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def has_wrapped_names(folder: StrPath | None) -> bool:
    """Whether the folder holds a job that names the wrappers, as Kilter 0.1 did. It resumes only that way."""
    if folder is None:
        return False
    with contextlib.suppress(OSError, ValueError, KeyError):  # The library reports a spec that is damaged.
        settings = json.loads(Path(folder, "spec.json").read_bytes())["settings"]
        return any(name.startswith("module ") and name.endswith(_WRAPPED) for name in settings)
    return False
