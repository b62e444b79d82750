"""Binds a model's tensors to a client: weights in before each task, gradients out after it."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from .._client import Client
from .._errors import UnsupportedError, UsageError
from .._library import Array, dtype_code
from ._embedding import Table, find_tables
from ._names import is_compiled_wrapper, plain_name
from ._optimizers import Group

_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
_ROWS_AT_ONCE = 1 << 16
_SAMPLED_ELEMENTS = 256  # of each parameter's gradient


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of a tensor's first element, and the number of bytes up to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


class _Dense:
    """A tensor that the library writes: in place if it is contiguous on the CPU, else through a copy."""

    def __init__(self, name: str, tensor: torch.Tensor, *, may_be_resized: bool = False):
        self.name, self.tensor = name, tensor
        # A tensor that is mapped from a file may be misaligned, and one from expand() cannot be written.
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        is_expanded = any(size > 1 and not stride for size, stride in axes)
        in_place = tensor.device.type == "cpu" and (is_expanded or tensor.is_contiguous())
        self.original_span = _span(tensor) if in_place and tensor.numel() else None
        if is_expanded or tensor.data_ptr() % tensor.element_size():
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        self.address = tensor.data_ptr()
        self.staged = may_be_resized or not in_place
        self.host = tensor.data
        if self.staged:
            self.host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
            self.host.copy_(tensor.data)

    def array(self) -> Array:
        host = self.host.view(torch.int16) if self.host.dtype == torch.bfloat16 else self.host
        array: Array = host.numpy()
        return array

    def download(self) -> None:
        self.tensor.data.copy_(self.host)


class _Buffer(_Dense):
    def __init__(self, name: str, tensor: torch.Tensor, owners: list[tuple[nn.Module, str]]):
        # Per-channel observers resize placeholders of these shapes, which fails once NumPy shares them.
        super().__init__(name, tensor, may_be_resized=tensor.shape in ((0,), (1,)))
        self._owners, self._data = owners, tensor.data

    def upload(self) -> None:
        """Gets the slot's changes to the library, also where a module assigned a new tensor."""
        for module, key in self._owners:
            now = module._buffers[key]
            if now is self.tensor and now.data_ptr() == self.address and now.shape == self.host.shape:
                continue
            if now is None or (now.shape, now.dtype) != (self.host.shape, self.host.dtype):
                raise UnsupportedError(
                    f"the buffer '{self.name}' changed its shape or type: if it takes them from its first "
                    "input, call the model once before making the job"
                )
            self._data.copy_(now.detach())
            self.tensor.data = self._data
            module._buffers[key] = self.tensor
        if self.staged:
            self.host.copy_(self._data)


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


def _is_sparse_lookup(module: nn.Module) -> bool:
    """A forward of the user's own may read other rows than those of its argument."""
    plain = any(type(module).forward is kind.forward for kind in _LOOKUPS)
    return plain and bool(module.sparse)


def _check_tensor(name: str, tensor: Any, owned: bool) -> None:
    if not owned:
        raise UnsupportedError(f"'{name}' is in the state_dict, but is no parameter or buffer")
    if nn.parameter.is_lazy(tensor):
        raise UsageError(f"'{name}' has no shape yet: call the model once before making the job")
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_meta:
        what = f"a {type(tensor).__name__} of {tensor.layout} on {tensor.device}"
        raise UnsupportedError(f"'{name}' is {what}, not an ordinary tensor")
    dtype_code(name, _dtype(tensor))


def _check_module(path: str, module: nn.Module) -> None:
    where = f"'{path}'" if path else "the model"
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel | nn.SyncBatchNorm):
        raise UnsupportedError(f"{where} is a {type(module).__name__}: the job distributes the work itself")
    if isinstance(module, _LOOKUPS) and module.max_norm is not None:
        raise UnsupportedError(f"{where} has max_norm, which changes weights outside the optimizer")


def _check_apart(tensors: list[_Dense]) -> None:
    spans = sorted((*each.original_span, each.name) for each in tensors if each.original_span)
    for (start, size, name), (following, _, other) in itertools.pairwise(spans):
        if start + size > following:
            raise UnsupportedError(
                f"'{name}' and '{other}' share memory: tie them as one parameter (a.weight = b.weight)"
            )


def _describe(module: nn.Module) -> str:
    """Others' modules may show things that differ between workers, such as addresses."""
    known = type(module).__module__.startswith(("torch.nn.", "kilter."))
    return f"{type(module).__name__}({module.extra_repr() if known else ''})"


class Weights:
    """Declares a model to a client, and keeps the two in step.

    With `plain_names`, the wrappers of torch.compile leave no trace in the job or its model file.
    """

    def __init__(self, model: nn.Module, groups: list[Group], client: Client, seed: int, plain_names: bool):
        self._client, self._plain_names = client, plain_names
        self._parameters: list[_Dense] = []
        self._buffers: list[_Buffer] = []
        self._frozen: list[_Dense] = []
        self._sparse: list[_Sparse] = []
        self._hooks: list[Any] = []
        self._group_of = {id(parameter): group for group in groups for parameter in group.parameters}
        self._all = list(model.parameters())
        if len(self._group_of) < sum(len(group.parameters) for group in groups):
            raise UsageError("a parameter is given to the optimizers twice")
        if self._group_of.keys() - map(id, self._all):
            raise UnsupportedError(
                "the optimizer has parameters that the model lacks: give Job one module that holds them all, "
                "such as an nn.ModuleDict"
            )
        self._tables, state = find_tables(model)
        if plain_names:
            state = {plain_name(name): tensor for name, tensor in state.items()}
        self._declare_state(state, self._declare_modules(model))
        self._declare_tables(seed)
        _check_apart([*self._parameters, *self._buffers, *self._frozen])
        if not (self._parameters or self._sparse or self._tables):
            raise UsageError("the optimizer has no parameter that requires a gradient")
        self._staged = [each for each in (*self._parameters, *self._buffers) if each.staged]
        self._watched: list[_Dense | _Sparse] = [*self._parameters, *self._frozen, *self._sparse]
        self._waiting = [each for each in self._frozen if id(each.tensor) in self._group_of]
        self._stale = [each for each in self._frozen if each.staged]
        self._versions = [(each.address, each.tensor._version) for each in self._watched]
        self._gradients: list[tuple[int, int] | None] = []

    def _declare_modules(self, model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
        """Returns, by the id of each parameter and buffer, the modules that hold it and their keys for it."""
        owners: dict[int, list[tuple[nn.Module, str]]] = {}
        for path, module in model.named_modules():
            if self._plain_names and is_compiled_wrapper(module):
                continue
            name = plain_name(path) if self._plain_names else path
            _check_module(name, module)
            self._client.add_setting(f"module {name}".strip(), _describe(module))
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    owners.setdefault(id(tensor), []).append((module, key))
        return owners

    def _declare_state(self, state: dict[str, Any], owners: dict[int, list[tuple[nn.Module, str]]]) -> None:
        names: dict[int, str] = {}
        for name, tensor in state.items():
            _check_tensor(name, tensor, id(tensor) in owners)
            if names.setdefault(id(tensor), name) != name:
                self._client.add_alias(name, names[id(tensor)])
            elif not isinstance(tensor, nn.Parameter):
                self._buffers.append(_Buffer(name, tensor, owners[id(tensor)]))
                self._client.add_buffer(name, self._buffers[-1].array(), dtype=_dtype(tensor))
            elif tensor.requires_grad and id(tensor) in self._group_of:
                self._declare_trained(name, tensor, [module for module, _ in owners[id(tensor)]])
            else:
                self._frozen.append(_Dense(name, tensor))
                self._client.add_frozen(name, self._frozen[-1].array(), dtype=_dtype(tensor))
        if self._group_of.keys() - names.keys() - {id(table.weight) for table in self._tables}:
            raise UnsupportedError("the model's state_dict leaves out a parameter that the optimizer trains")

    def _declare_trained(self, name: str, tensor: torch.Tensor, modules: list[nn.Module]) -> None:
        if tensor.dtype != torch.float32:
            raise UnsupportedError(
                f"'{name}' is {_dtype(tensor)}, but trained parameters must be float32; "
                "torch.autocast computes in a lower precision"
            )
        group = self._group_of[id(tensor)]
        group.used = True
        if all(map(_is_sparse_lookup, modules)) and not group.moves_absent_rows:
            self._sparse.append(_Sparse(name, tensor, modules))
            self._client.add_table(name, tensor.shape[1], group.declared, initial=tensor.numpy(force=True))
        elif group.is_sparse_adam:
            raise UnsupportedError(f"SparseAdam trains only plain sparse=True embeddings, and not '{name}'")
        else:
            self._parameters.append(_Dense(name, tensor))
            self._client.add_parameter(name, self._parameters[-1].array(), group.declared)

    def _declare_tables(self, seed: int) -> None:
        first: dict[str, tuple[Table, Group]] = {}
        for table in self._tables:
            group = self._group_of.get(id(table.weight))
            if group is None or not table.weight.requires_grad:
                raise UnsupportedError(f"the table '{table.name}' is frozen, or in no optimizer")
            twin, twin_group = first.setdefault(table.name, (table, group))
            if twin is table:
                group.used = True
                table._declare(self._client, group.declared, seed)
            elif twin_group is not group or twin._declaration() != table._declaration():
                raise UsageError(f"two tables called '{table.name}' differ in their settings or their group")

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
        """Sends the model's lookups to the servers, until detach."""
        self._check_unchanged()
        self._hooks = [hook for each in self._sparse for hook in each.attach(self._client)]
        self._discard_compiled_graphs()
        for table in self._tables:
            table._client = self._client

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._discard_compiled_graphs()
        for table in self._tables:
            table._client = None

    def _discard_compiled_graphs(self) -> None:
        """torch.compile does not notice that a module's hooks have changed."""
        if self._hooks:
            torch.compiler.reset()

    def begin(self) -> None:
        """Makes the model hold what the library has written, and no gradients."""
        for each in (*self._staged, *self._stale):
            each.download()
        self._stale = []
        for parameter in self._all:
            parameter.grad = None
        torch.clear_autocast_cache()

    def fetch_sparse(self) -> None:
        """Brings every row up to date, for code that reads a weight directly."""
        for each in self._sparse:
            each.fetch_all(self._client)

    def finish(self) -> None:
        self.begin()
        self.fetch_sparse()
        if self._tables:
            file = self._client._open_model()
            for table in self._tables:
                table._take_file(file)

    def _mark_gradients(self) -> list[tuple[int, int] | None]:
        trained: list[_Dense | _Sparse] = [*self._parameters, *self._sparse]
        gradients = [each.tensor.grad for each in trained]
        return [None if gradient is None else (id(gradient), gradient._version) for gradient in gradients]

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
                    f"'{each.name}' was changed or moved after the job was made; only the optimizer may "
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
                    f"'{waiting.name}' was frozen when the job was made: to unfreeze it later, leave it "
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
