"""The model of job.batches(): weights come in before each task, and gradients go out after it."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from .._client import Client
from .._errors import UnsupportedError, UsageError
from .._library import Array
from ._optimizers import Group
from ._tensors import Dense, ModelTensors, check_apart, dtype_name, is_sparse_lookup, mark_gradients

_ROWS_AT_ONCE = 1 << 16
_SAMPLED_ELEMENTS = 256  # of each parameter's gradient


class _Sparse:
    """The weight of nn.Embedding(sparse=True), as a table. The weight here is a cache of the rows in use."""

    def __init__(self, name: str, tensor: torch.Tensor, modules: list[nn.Module]):
        self.name, self.tensor, self.address = name, tensor, tensor.data_ptr()
        self._modules = modules
        self._fetched = 0  # keys in this slot

    def attach(self, client: Client) -> list[Any]:
        @torch.compiler.disable  # A compiled graph would count the fetch as a change to the weight.
        def before_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            keys = args[0] if args else kwargs["input"]
            self._fetch(client, keys.numpy(force=True).reshape(-1))

        return [each.register_forward_pre_hook(before_forward, with_kwargs=True) for each in self._modules]

    def _fetch(self, client: Client, keys: Array) -> None:
        if keys.size and not 0 <= keys.min() <= keys.max() < len(self.tensor):
            raise IndexError(f"index out of range: '{self.name}' has {len(self.tensor)} rows")
        rows, device = torch.from_numpy(client.lookup(self.name, keys)), self.tensor.device
        self.tensor.data.index_copy_(0, torch.from_numpy(keys).to(device, torch.int64), rows.to(device))
        self._fetched += keys.size

    def fetch_all(self, client: Client) -> None:
        for start in range(0, len(self.tensor), _ROWS_AT_ONCE):
            self._fetch(client, np.arange(start, min(start + _ROWS_AT_ONCE, len(self.tensor))))
        self._fetched = 0

    def submit(self, client: Client) -> None:
        gradient, fetched, self._fetched = self.tensor.grad, self._fetched, 0
        if gradient is None:
            return
        if not gradient.is_sparse or gradient._nnz() > fetched:
            raise UnsupportedError(
                f"'{self.name}' is used outside its module, where its rows are not fetched: drop sparse=True"
            )
        keys, rows = gradient._indices()[0], gradient._values()
        client.add_rows(self.name, keys.numpy(force=True), rows.numpy(force=True))


class Weights(ModelTensors):
    """Keeps a model in step with the servers, which run its optimizer."""

    def __init__(self, model: nn.Module, groups: list[Group], client: Client, seed: int, plain_names: bool):
        self._parameters: list[Dense] = []
        self._frozen: list[Dense] = []
        self._sparse: list[_Sparse] = []
        self._hooks: list[Any] = []
        optimized = [parameter for group in groups for parameter in group.parameters]
        self._group_of = {id(parameter): group for group in groups for parameter in group.parameters}
        if len(self._group_of) < len(optimized):
            raise UsageError("a parameter is given to the optimizers twice")
        super().__init__(model, client, optimized, plain_names)
        self._declare_tables(self._group_of, seed)
        check_apart([*self._parameters, *self._buffers, *self._frozen])
        if not (self._parameters or self._sparse or self._tables):
            raise UsageError("the optimizer has no parameter that requires a gradient")
        self._staged = [each for each in (*self._parameters, *self._buffers) if each.staged]
        self._watched: list[Dense | _Sparse] = [*self._parameters, *self._frozen, *self._sparse]
        self._waiting = [each for each in self._frozen if id(each.tensor) in self._group_of]
        self._stale = [each for each in self._frozen if each.staged]
        self._versions = [(each.address, each.tensor._version) for each in self._watched]
        self._gradients: list[tuple[int, int] | None] = []

    def _declare_parameter(self, name: str, tensor: torch.Tensor, modules: list[nn.Module]) -> None:
        if tensor.requires_grad and id(tensor) in self._group_of:
            self._declare_trained(name, tensor, modules)
        else:
            self._frozen.append(Dense(name, tensor))
            self._client.add_frozen(name, self._frozen[-1].array(), dtype=dtype_name(tensor))

    def _declare_trained(self, name: str, tensor: torch.Tensor, modules: list[nn.Module]) -> None:
        if tensor.dtype != torch.float32:
            raise UnsupportedError(
                f"'{name}' is {dtype_name(tensor)}, but trained parameters must be float32; "
                "torch.autocast computes in a lower precision, and job.steps() trains any type"
            )
        group = self._group_of[id(tensor)]
        group.used = True
        if all(map(is_sparse_lookup, modules)) and not group.moves_absent_rows:
            self._sparse.append(_Sparse(name, tensor, modules))
            self._client.add_table(name, tensor.shape[1], group.declared, initial=tensor.numpy(force=True))
        elif group.is_sparse_adam:
            raise UnsupportedError(f"SparseAdam trains only plain sparse=True embeddings, and not '{name}'")
        else:
            self._parameters.append(Dense(name, tensor))
            self._client.add_parameter(name, self._parameters[-1].array(), group.declared)

    @property
    def has_tables(self) -> bool:
        return bool(self._sparse or self._tables)

    def checksum(self) -> int:
        """Of the dense tensors, as they were declared."""
        checksum = 0
        for each in (*self._parameters, *self._buffers, *self._frozen):
            checksum = zlib.crc32(each.array().reshape(-1).view(np.uint8).data, checksum)
        return checksum

    @contextlib.contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """For a slot that the library does not know of, and so does not reset the buffers after."""
        saved = [each.host.clone() for each in self._buffers]
        yield
        self._collect_changes()
        for each, values in zip(self._buffers, saved, strict=True):
            each.host.copy_(values)

    def sample_gradients(self) -> Array:
        """Evenly spaced elements of each dense gradient."""
        samples = [np.empty(0, np.float32)]
        for each in self._parameters:
            if (gradient := each.tensor.grad) is not None and not gradient.is_sparse:
                stride = gradient.numel() // _SAMPLED_ELEMENTS | 1  # An odd one does not stay in one column.
                samples.append(gradient.reshape(-1)[::stride].numpy(force=True))
        return np.concatenate(samples)

    def attach(self) -> None:
        self._check_unchanged()
        self._hooks = [hook for each in self._sparse for hook in each.attach(self._client)]
        self._discard_compiled_graphs()
        super().attach()

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._discard_compiled_graphs()
        super().detach()

    def _discard_compiled_graphs(self) -> None:
        """torch.compile does not notice that a module's hooks have changed."""
        if self._hooks:
            torch.compiler.reset()

    def begin(self) -> None:
        """Makes the model hold what the library has written, and no gradients."""
        for each in (*self._staged, *self._stale):
            each.download()
        self._stale = []
        self._clear_gradients()

    def fetch_sparse(self) -> None:
        """Brings every row up to date, for code that reads a weight directly."""
        for each in self._sparse:
            each.fetch_all(self._client)

    def finish(self) -> None:
        self.begin()
        self.fetch_sparse()
        self._take_final_rows()

    def _mark_gradients(self) -> list[tuple[int, int] | None]:
        trained: list[Dense | _Sparse] = [*self._parameters, *self._sparse]
        return mark_gradients([each.tensor for each in trained])

    def note_gradients(self) -> None:
        self._gradients = self._mark_gradients()

    def _collect_changes(self) -> None:
        for buffer in self._buffers:
            buffer.upload()
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        """The servers would never hear of a change to a parameter."""
        for each, known in zip(self._watched, self._versions, strict=True):
            if (each.tensor.data_ptr(), each.tensor._version) != known:
                raise UnsupportedError(
                    f"'{each.name}' was changed or moved after the loop began; only the optimizer may "
                    "change a parameter, and what the model changes itself must be a buffer. In "
                    "job.steps() the script may change its weights"
                )

    def end_evaluation(self) -> None:
        self._collect_changes()
        self._client.submit()

    def check_slot(self) -> None:
        self._collect_changes()
        if self._mark_gradients() != self._gradients:
            raise UnsupportedError(
                "the gradients were changed after job.backward, but they are only one slot's: "
                "for clipping, give Job clip_norm=. In job.steps() the script has the whole batch's"
            )
        for waiting in self._waiting:
            if waiting.tensor.grad is not None:
                raise UnsupportedError(
                    f"'{waiting.name}' was frozen when the loop began: to unfreeze it later, leave it "
                    "trainable until then, and set requires_grad in the loop from job.epoch"
                )

    def submit(self, loss: float) -> None:
        for sparse in self._sparse:
            sparse.submit(self._client)
        gradients = {}
        for each in self._parameters:
            if (gradient := each.tensor.grad) is not None:
                gradients[each.name] = (gradient.to_dense() if gradient.is_sparse else gradient).numpy(
                    force=True
                )
        self._client.submit(loss, gradients)
