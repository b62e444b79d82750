"""Declares a model's tensors and tables to a client. Both loops build on this."""

import itertools
from typing import Any

import torch
from torch import nn

from .._client import Client
from .._errors import UnsupportedError, UsageError
from .._library import Array, dtype_code
from ._embedding import Table, find_tables
from ._names import is_compiled_wrapper, plain_name
from ._optimizers import Group

LOOKUPS = (nn.Embedding, nn.EmbeddingBag)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of a tensor's first element, and the number of bytes up to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


class Dense:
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


class Buffer(Dense):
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


def is_sparse_lookup(module: nn.Module) -> bool:
    """A forward of the user's own may read other rows than those of its argument."""
    plain = any(type(module).forward is kind.forward for kind in LOOKUPS)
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
    dtype_code(name, dtype_name(tensor))


def _check_module(path: str, module: nn.Module) -> None:
    where = f"'{path}'" if path else "the model"
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel | nn.SyncBatchNorm):
        raise UnsupportedError(f"{where} is a {type(module).__name__}: the job distributes the work itself")
    if isinstance(module, LOOKUPS) and module.max_norm is not None:
        raise UnsupportedError(f"{where} has max_norm, which changes weights outside the optimizer")


def optimized_by(optimizers: list[Any]) -> list[torch.Tensor]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def check_model(model: nn.Module, optimizers: list[Any]) -> None:
    """Refuses what neither loop can train."""
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise UsageError(f"the optimizer must be one with param_groups, not a {type(each).__name__}")
    if set(map(id, optimized_by(optimizers))) - set(map(id, model.parameters())):
        raise UnsupportedError(
            "the optimizer has parameters that the model lacks: give Job one module that holds them all, "
            "such as an nn.ModuleDict"
        )
    for path, module in model.named_modules():
        _check_module(plain_name(path), module)
    owned = set(map(id, (*model.parameters(), *model.buffers())))
    for name, tensor in find_tables(model)[1].items():
        _check_tensor(plain_name(name), tensor, id(tensor) in owned)


def check_apart(tensors: list[Dense]) -> None:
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


class ModelTensors:
    """With `plain_names`, the wrappers of torch.compile leave no trace in the job or its model file."""

    def __init__(self, model: nn.Module, client: Client, optimized: list[torch.Tensor], plain_names: bool):
        self._client, self._plain_names = client, plain_names
        self._all = list(model.parameters())
        self._optimized = set(map(id, optimized))
        self._buffers: list[Buffer] = []
        self._tables, state = find_tables(model)
        if plain_names:
            state = {plain_name(name): tensor for name, tensor in state.items()}
        self._declare_state(state, self._declare_modules(model))

    def _declare_parameter(self, name: str, tensor: torch.Tensor, modules: list[nn.Module]) -> None:
        raise NotImplementedError

    def _declare_modules(self, model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
        """Returns, by the id of each parameter and buffer, the modules that hold it and their keys for it."""
        owners: dict[int, list[tuple[nn.Module, str]]] = {}
        for path, module in model.named_modules():
            if self._plain_names and is_compiled_wrapper(module):
                continue
            name = plain_name(path) if self._plain_names else path
            self._client.add_setting(f"module {name}".strip(), _describe(module))
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    owners.setdefault(id(tensor), []).append((module, key))
        return owners

    def _declare_state(self, state: dict[str, Any], owners: dict[int, list[tuple[nn.Module, str]]]) -> None:
        names: dict[int, str] = {}
        for name, tensor in state.items():
            if names.setdefault(id(tensor), name) != name:
                self._client.add_alias(name, names[id(tensor)])
            elif isinstance(tensor, nn.Parameter):
                self._declare_parameter(name, tensor, [module for module, _ in owners[id(tensor)]])
            else:
                self._buffers.append(Buffer(name, tensor, owners[id(tensor)]))
                self._client.add_buffer(name, self._buffers[-1].array(), dtype=dtype_name(tensor))
        if self._optimized - names.keys() - {id(table.weight) for table in self._tables}:
            raise UnsupportedError("the model's state_dict leaves out a parameter that the optimizer trains")

    def _declare_tables(self, group_of: dict[int, Group], seed: int) -> None:
        first: dict[str, tuple[Table, Group]] = {}
        for table in self._tables:
            group = group_of.get(id(table.weight))
            if group is None or not table.weight.requires_grad:
                raise UnsupportedError(f"the table '{table.name}' is frozen, or in no optimizer")
            twin, twin_group = first.setdefault(table.name, (table, group))
            if twin is table:
                group.used = True
                table._declare(self._client, group.declared, seed)
            elif twin_group is not group or twin._declaration() != table._declaration():
                raise UsageError(f"two tables called '{table.name}' differ in their settings or their group")

    def attach(self) -> None:
        """Sends the model's lookups to the servers, until detach."""
        for table in self._tables:
            table._client = self._client

    def detach(self) -> None:
        for table in self._tables:
            table._client = None

    def _clear_gradients(self) -> None:
        for parameter in self._all:
            parameter.grad = None
        torch.clear_autocast_cache()

    def _take_final_rows(self) -> None:
        if self._tables:
            file = self._client._open_model()
            for table in self._tables:
                table._take_file(file)


def mark_gradients(tensors: list[torch.Tensor]) -> list[tuple[int, int] | None]:
    """The marks change if a gradient does."""
    return [None if each.grad is None else (id(each.grad), each.grad._version) for each in tensors]
