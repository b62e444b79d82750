"""Embedding tables that live on the parameter servers."""

import functools
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._client import Client, as_keys
from .._errors import UnsupportedError, UsageError
from .._library import Array, StrPath, kl_table_config, lib, text, whole
from .._model import ModelFile
from .._optimizer import Optimizer
from ._names import plain_name

_PARTS = ("keys", "rows", "seed")  # of a table, in a state_dict and in the model file


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, client: Client, name: str, keys: Array) -> torch.Tensor:
        ctx.table = (client, name, keys.copy())  # the caller may write to its own before backward
        return torch.from_numpy(client.lookup(name, keys)).to(weight.device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        client, name, keys = ctx.table
        client.add_rows(name, keys, gradient.numpy(force=True))
        return (None,) * 4


def _refuse_plain_training(optimizer: Any, *_: object) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad and (name := getattr(parameter, "_kilter_untrained_table", None)):
                raise UnsupportedError(
                    f"only a Job can train the table '{name}': to train the rest without it, call "
                    "requires_grad_(False) on the table, or leave it out of the optimizer"
                )


@functools.cache
def _watch_plain_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_plain_training)


class Source:
    """A table's model file. Copies of the module share it, and a pickled one does without."""

    def __init__(self, file: ModelFile | None):
        self.file = file

    def __deepcopy__(self, _: object) -> "Source":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (None,)


class Table(nn.Module):
    """What Embedding and EmbeddingBag share. In a job the servers have the rows; outside one, this has."""

    def __init__(self, name: str, dim: int, init_scale: float, admit_count: int, evict_steps: int):
        super().__init__()
        self.name, self.dim = name, whole("dim", dim, 32, least=1)
        self.init_scale, self.admit_count, self.evict_steps = init_scale, admit_count, evict_steps
        # It holds nothing: it stands for the table in an optimizer's groups, and says which device it is on.
        self.weight = nn.Parameter(torch.empty(0, dim, dtype=torch.float32))
        self._client: Client | None = None
        self._keys: Array = np.empty(0, np.uint64)  # sorted
        self._rows: Array = np.empty((0, dim), np.float32)
        self._seed = 0
        self._source = Source(None)  # where the rows came from, if a job can start from there

    def extra_repr(self) -> str:
        return f"{self.name!r}, dim={self.dim}"

    @property
    def is_trained(self) -> bool:
        return bool(len(self._keys))

    def _lookup(self, keys: torch.Tensor) -> torch.Tensor:
        # As a decorator, `disable` would make every program that reads a model import the compiler.
        find = torch.compiler.disable(self._find_rows) if torch.compiler.is_compiling() else self._find_rows
        return find(keys)

    def _find_rows(self, keys: torch.Tensor) -> torch.Tensor:
        array = as_keys(keys.numpy(force=True))
        is_untrained = self._client is None and torch.is_grad_enabled()
        vars(self.weight)["_kilter_untrained_table"] = self.name if is_untrained else None
        if is_untrained:
            _watch_plain_optimizers()
        if self._client is not None:
            return _Lookup.apply(self.weight, self._client, self.name, array)
        flat, rows = array.reshape(-1), np.empty((*array.shape, self.dim), np.float32)
        table = kl_table_config(text(self.name), self.dim, init_scale=self.init_scale)
        lib.kl_table_initial(table, self._seed, flat.ctypes.data, flat.size, rows.ctypes.data)
        if len(self._keys):
            places = np.searchsorted(self._keys, flat).clip(max=len(self._keys) - 1)
            seen = self._keys[places] == flat
            rows.reshape(-1, self.dim)[seen] = self._rows[places[seen]]
        return torch.from_numpy(rows).to(self.weight.device)

    def _declaration(self) -> tuple[int, float, int, int]:
        return self.dim, self.init_scale, self.admit_count, self.evict_steps

    def _declare(self, client: Client, optimizer: Optimizer, seed: int) -> None:
        vars(self.weight)["_kilter_untrained_table"] = None
        client.add_table(
            self.name,
            self.dim,
            optimizer,
            init_scale=self.init_scale,
            admit_count=self.admit_count,
            evict_steps=self.evict_steps,
        )
        client.add_frozen(
            f"{self.name}.seed", np.array(seed if self._source.file is None else self._seed, np.uint64)
        )

    def _take(self, keys: Array, rows: Array, seed: Array) -> None:
        if rows.shape != (len(keys), self.dim):
            raise UsageError(f"the rows of '{self.name}' are {rows.shape}, not {(len(keys), self.dim)}")
        self._keys, self._rows, self._seed = as_keys(keys), rows, int(seed)
        self._source = Source(None)

    def _take_file(self, file: ModelFile) -> None:
        self._take(*(file.find(f"{self.name}.{part}")[0] for part in _PARTS))
        self._source = Source(file)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._client is not None:
            raise UnsupportedError(
                f"the rows of '{self.name}' are on the servers: take the state_dict after the loop"
            )
        for part, values in zip(_PARTS, (self._keys, self._rows, np.uint64(self._seed)), strict=True):
            destination[prefix + part] = torch.from_numpy(np.array(values))

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *_: Any
    ) -> None:
        absent = [prefix + part for part in _PARTS if prefix + part not in state]
        missing.extend(absent)
        if not absent:
            self._take(*(state[prefix + part].numpy(force=True).copy() for part in _PARTS))


class Embedding(Table):
    """A row of `dim` floats for every 64-bit key, made when the key is first trained on.

    An unseen row is uniform in ±init_scale. A key gets a row once it has come `admit_count` times, and loses
    it after `evict_steps` steps without it. Modules of one `name` share a table.
    """

    def __init__(
        self, name: str, dim: int, *, init_scale: float = 0.05, admit_count: int = 0, evict_steps: int = 0
    ):
        super().__init__(name, dim, init_scale, admit_count, evict_steps)

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        return self._lookup(keys)


class EmbeddingBag(Table):
    """Embedding, with each bag of keys reduced by "sum", "mean" or "max". Called as nn.EmbeddingBag is."""

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        init_scale: float = 0.05,
        admit_count: int = 0,
        evict_steps: int = 0,
    ):
        super().__init__(name, dim, init_scale, admit_count, evict_steps)
        if mode not in ("sum", "mean", "max"):
            raise UsageError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        self.mode, self.include_last_offset = mode, include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def forward(
        self,
        keys: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows = self._lookup(keys.reshape(-1))
        return nn.functional.embedding_bag(
            torch.arange(keys.numel(), device=rows.device).view(keys.shape),
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset and keys.dim() == 1,
        )


def find_tables(model: nn.Module) -> tuple[list[Table], dict[str, Any]]:
    """A model's tables, and its state_dict without them."""
    paths = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Table)
    }
    state = model.state_dict(keep_vars=True)
    for path in paths:
        for part in _PARTS:
            state.pop(f"{path}.{part}".removeprefix("."), None)
    return list(dict.fromkeys(paths.values())), state


def load(model: nn.Module, path: StrPath) -> None:
    """Fills a model, its tables included, from a finished job's folder or model.safetensors.

    A job on that model continues the tables from there, so the folder or file must still exist.
    """
    file = ModelFile.open(path)
    tables, state = find_tables(model)
    found = {name: file.find(name if file.has(name) else plain_name(name)) for name in state}
    for name, (values, _) in found.items():
        if values.shape != state[name].shape:
            raise UsageError(f"'{name}' is {values.shape} in {path}, but {tuple(state[name].shape)} here")
    for table in tables:
        table._take_file(file)
    with torch.no_grad():
        for name, (values, dtype) in found.items():
            state[name].copy_(torch.from_numpy(values.copy()).view(getattr(torch, dtype)))
