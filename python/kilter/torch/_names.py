"""The names of a model's tensors without the wrappers that torch.compile puts around modules."""

from typing import Any

from torch import nn

_WRAPPED = "_orig_mod"  # The attribute under which a wrapper holds its module.


def is_compiled_wrapper(module: nn.Module) -> bool:
    return list(module._modules) == [_WRAPPED]


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def has_wrapped_names(spec: dict[str, Any]) -> bool:
    """Whether a stored job names the wrappers, as Kilter 0.1 did. It resumes only that way."""
    return any(name.startswith("module ") and name.endswith(_WRAPPED) for name in spec.get("settings", ()))
