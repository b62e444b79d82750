"""Lets a job continue a model whose tables hold trained rows.

Rows never pass through a worker, so the job starts from the folder or file that they were loaded from.
"""

import os

import torch
from torch import nn

from .._client import Client
from .._errors import UnsupportedError
from .._model import ModelFile
from ._embedding import find_tables
from ._names import plain_name


def loaded_parent(model: nn.Module) -> ModelFile | None:
    """Where the model's trained tables came from. It is None if it has none, or if --from names a parent."""
    trained = [table for table in find_tables(model)[0] if table.is_trained]
    if not trained or os.environ.get("KILTER_FROM"):
        return None
    first = trained[0]._source.file
    for table in trained:
        file = table._source.file
        if file is None or first is None or os.fspath(file.path) != os.fspath(first.path):
            raise UnsupportedError(
                f"the table '{table.name}' holds trained rows that a job cannot find again: fill the whole "
                "model with kilter.torch.load, or give Job start_from="
            )
    return first


def _is_as_saved(tensor: torch.Tensor, file: ModelFile, name: str) -> bool:
    if not file.has(name):
        return False
    values, dtype = file.find(name)
    saved = torch.from_numpy(values.copy()).view(getattr(torch, dtype))
    return bool(saved.dtype == tensor.dtype and torch.equal(saved, tensor.detach().cpu()))


def keep_changes(client: Client, model: nn.Module, file: ModelFile, plain_names: bool) -> None:
    """What the script has added or changed since it loaded `file`, such as a new head, starts as it is."""
    tables, state = find_tables(model)
    seen: set[int] = set()
    for path, tensor in state.items():
        name = plain_name(path) if plain_names else path
        if id(tensor) not in seen and not _is_as_saved(tensor, file, name):
            client.start_afresh(name)
        seen.add(id(tensor))
    loaded = {table.name for table in tables if table._source.file is not None}
    for name in dict.fromkeys(table.name for table in tables):
        client.start_afresh(f"{name}.seed")
        if name not in loaded:
            client.start_afresh(name)
