"""The model of job.steps(): the script updates the weights, and only gradients cross the network."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from .._errors import UnsupportedError, UsageError
from .._library import Array
from ._embedding import Table
from ._optimizers import Group, check_kind
from ._stateless import checksums
from ._tensors import (
    Dense,
    ModelTensors,
    check_apart,
    dtype_name,
    is_sparse_lookup,
    mark_gradients,
    optimized_by,
)
from ._updating_client import UpdatingClient

_ROW_MARK = 1e-20  # It is too small to count in a norm, and large enough to survive a slot's weight.


class _Weight(Dense):
    def upload(self) -> None:
        """Gets the update's changes to the library, also where it assigned new data."""
        tensor = self.tensor
        if (tensor.shape, tensor.dtype) != (self.host.shape, self.host.dtype):
            raise UnsupportedError(f"'{self.name}' changed its shape or type after the loop began")
        if self.staged or tensor.data_ptr() != self.address:
            self.host.copy_(tensor.data)
        if not self.staged:
            tensor.data = self.host

    def download(self) -> None:
        if self.staged:
            super().download()
        else:
            self.tensor.data = self.host


class _Gradient:
    """It travels as float32, whatever the parameter's type."""

    def __init__(self, name: str, tensor: torch.Tensor, shape: tuple[int, ...]):
        self.name, self.tensor = f"{name}.grad", tensor
        self.host = torch.zeros(shape, dtype=torch.float32, device="cpu", pin_memory=tensor.is_cuda)

    def encode(self, gradient: torch.Tensor) -> torch.Tensor:
        return (gradient.to_dense() if gradient.is_sparse else gradient).float()

    def decode(self) -> torch.Tensor:
        """It has memory of its own, since an optimizer may keep it."""
        return torch.empty_like(self.tensor).copy_(self.host)


class _DoubleGradient(_Gradient):
    """Three floats hold all the bits of a double. They keep them only if there is nothing to add them to."""

    def __init__(self, name: str, tensor: torch.Tensor):
        super().__init__(name, tensor, (3, tensor.numel()))

    def encode(self, gradient: torch.Tensor) -> torch.Tensor:
        rest, parts = gradient.to_dense().reshape(-1), []
        for _ in range(3):
            parts.append(rest.float())
            rest = rest - parts[-1]
        return torch.stack(parts)

    def decode(self) -> torch.Tensor:
        high, middle, low = self.host.double()
        return torch.empty_like(self.tensor).copy_((low + middle + high).view(self.tensor.shape))


class _SparseGradient(_Gradient):
    """A last column marks the rows that were looked up, which a row of zeros would not show."""

    def __init__(self, name: str, tensor: torch.Tensor):
        super().__init__(name, tensor, (len(tensor), tensor.shape[1] + 1))

    def encode(self, gradient: torch.Tensor) -> torch.Tensor:
        gradient = gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)
        rows = nn.functional.pad(gradient.values().float().cpu(), (0, 1), value=_ROW_MARK)
        return torch.zeros_like(self.host).index_copy_(0, gradient.indices()[0].cpu(), rows)

    def decode(self) -> torch.Tensor:
        keys = self.host[:, -1].nonzero().T
        rows = self.host[keys[0], :-1].to(self.tensor.dtype)
        gradient = torch.sparse_coo_tensor(
            keys, rows, self.tensor.shape, is_coalesced=True, check_invariants=False
        )
        return gradient.to(self.tensor.device)


def _table_groups(model: nn.Module, optimizers: list[Any]) -> dict[int, Group]:
    """By the id of each table's weight, the group whose update the servers run for it."""
    weights = {id(module.weight) for module in model.modules() if isinstance(module, Table)}
    groups: dict[int, Group] = {}
    for optimizer in optimizers:
        for index, options in enumerate(optimizer.param_groups):
            if found := weights.intersection(map(id, options["params"])):
                check_kind(optimizer, "They update the tables, so give those an optimizer of their own")
                groups.update(dict.fromkeys(found, Group(optimizer, index)))
    return groups


class LocalWeights(ModelTensors):
    """`trained` has the ids of the parameters that may get a gradient."""

    def __init__(
        self, model: nn.Module, optimizers: list[Any], client: UpdatingClient, seed: int, trained: set[int]
    ):
        self._updating_client, self._trained = client, trained
        self._weights: list[_Weight] = []
        self._gradients: dict[int, _Gradient] = {}  # by the number of their tensor
        super().__init__(model, client, optimized_by(optimizers), plain_names=True)
        groups = _table_groups(model, optimizers)
        self._declare_tables(groups, seed)
        self._groups = list(dict.fromkeys(groups.values()))
        check_apart([*self._weights, *self._buffers])
        if not (self._gradients or self._tables):
            raise UsageError("the model has no parameter that requires a gradient")
        self._with_gradient = [each.tensor for each in self._gradients.values()]
        self._waiting = [each for each in self._weights if id(each.tensor) in self._optimized - trained]
        self._staged_buffers = [each for each in self._buffers if each.staged]
        self._earlier: list[torch.Tensor | None] = []  # The gradients from before the pass.
        self._versions: list[int] = []
        self._marks: list[tuple[int, int] | None] = []

    def _declare_parameter(self, name: str, tensor: torch.Tensor, modules: list[nn.Module]) -> None:
        self._weights.append(_Weight(name, tensor))
        self._updating_client.add_weight(name, self._weights[-1].array(), dtype_name(tensor))
        if id(tensor) not in self._trained or not tensor.numel():
            return
        gradient: _Gradient
        if all(map(is_sparse_lookup, modules)):
            gradient = _SparseGradient(name, tensor)
        elif tensor.dtype == torch.float64 and self._updating_client.has_exact_slot:
            gradient = _DoubleGradient(name, tensor)
        else:
            gradient = _Gradient(name, tensor, tuple(tensor.shape))
        self._gradients[self._updating_client.add_gradient(gradient.name, gradient.host.numpy())] = gradient

    @property
    def has_tables(self) -> bool:
        return bool(self._tables)

    def versions(self) -> list[int]:
        return [each.tensor._version for each in self._weights]

    def checksums(self) -> list[int]:
        return checksums(self._with_gradient)

    def has_gradients(self) -> bool:
        """Whether any is neither None nor zero."""
        gradients = (each.grad for each in self._with_gradient if each.grad is not None)
        return any((each._values() if each.is_sparse else each).any() for each in gradients)

    @contextlib.contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """For code that only one worker runs, and that may call the model in training mode."""
        self.upload_buffers()
        saved = [each.host.clone() for each in self._buffers]
        yield
        self.upload_buffers()
        for each, values in zip(self._buffers, saved, strict=True):
            each.host.copy_(values)
        self.download_buffers()

    def upload(self) -> None:
        for each in self._weights:
            each.upload()
        self.upload_buffers()

    def upload_buffers(self) -> None:
        for each in self._buffers:
            each.upload()

    def download(self) -> None:
        for each in self._weights:
            each.download()
        self.download_buffers()
        self._clear_gradients()

    def download_buffers(self) -> None:
        for each in self._staged_buffers:
            each.download()

    def finish(self) -> None:
        self.download()
        self._take_final_rows()

    def begin_pass(self, is_first: bool) -> None:
        self.upload_buffers()
        self._earlier = [None if is_first else each.grad for each in self._with_gradient]
        self._versions = self.versions()

    def begin_slot(self) -> None:
        self.download_buffers()
        self._clear_gradients()
        self.note_gradients()

    def note_gradients(self) -> None:
        self._marks = mark_gradients(self._with_gradient)

    def check_slot(self) -> None:
        """Workers have different slots, or none, so what one of them changes in a slot the others do not."""
        changed = [
            each.name
            for each, was in zip(self._weights, self._versions, strict=True)
            if each.tensor._version != was
        ]
        if changed or mark_gradients(self._with_gradient) != self._marks:
            raise UsageError(
                f"{f'{changed[0]!r} was' if changed else 'the gradients were'} changed inside the loop "
                "over the step's slots: do that after it, where .grad is the whole batch's"
            )
        for waiting in self._waiting:
            if waiting.tensor.grad is not None:
                raise UnsupportedError(
                    f"'{waiting.name}' was frozen when the loop began: to unfreeze it later, leave it "
                    "trainable until then, and set requires_grad at the top of the loop from step.epoch"
                )

    def submit(self, step: int, loss: float) -> None:
        self.upload_buffers()
        for group in self._groups:
            group.tune(self._client, step, group.settings())
        gradients: dict[str, Array] = {}
        for each in self._gradients.values():
            if (gradient := each.tensor.grad) is not None:
                gradients[each.name] = each.encode(gradient).numpy(force=True)
        self._client.submit(loss, gradients)

    def end_pass(self, has_gradient: Array | None) -> None:
        """With None every parameter gets whatever came last, which is only good for finishing a void step."""
        self.download_buffers()
        self._clear_gradients()
        for (number, each), earlier in zip(self._gradients.items(), self._earlier, strict=True):
            is_new = each.tensor.requires_grad if has_gradient is None else has_gradient[number]
            each.tensor.grad = each.decode() if is_new else earlier

    def show_overflow(self) -> None:
        """A GradScaler must see a gradient that is not finite, to skip the update and lower its scale."""
        for tensor in self._with_gradient:
            tensor.grad = torch.full_like(tensor, np.inf) if tensor.requires_grad else None
