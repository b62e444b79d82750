"""Refuses a training_step that keeps something in its module, since each worker runs only some of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from torchmetrics import Metric

from ..torch._frameworks import refuse
from ._state import script_attributes

_REMEDY = "a worker sees only some of the batches, so give the value to self.log, or keep it in a buffer"


def _marks(module: pl.LightningModule) -> dict[str, Any]:
    """What shows that a counter has counted, or that outputs have been collected."""
    return {
        name: len(value) if isinstance(value, list | dict | set) else repr(value)
        for name, value in script_attributes(module).items()
        if isinstance(value, list | dict | set | int | float)
    }


def _forget(name: str, metric: Metric) -> None:
    """Its total would be that of this worker's batches. It may still be computed after other updates."""
    metric.reset()
    compute = metric.compute
    if hasattr(compute, "is_guarded"):
        return

    def guarded() -> Any:
        if not metric.update_called:
            refuse(f"self.{name}.compute() over training batches", _REMEDY)
        return compute()

    vars(guarded)["is_guarded"] = True
    vars(metric)["compute"] = guarded


@contextlib.contextmanager
def leaving_no_trace(module: pl.LightningModule) -> Iterator[None]:
    before = _marks(module)
    metrics = [
        (name, each, each.update_count) for name, each in module.named_modules() if isinstance(each, Metric)
    ]
    yield
    for name, mark in _marks(module).items():
        if before.get(name) != mark:
            refuse(f"a training_step that changes self.{name}", _REMEDY)
    for name, metric, updates in metrics:
        if metric.update_count != updates:
            _forget(name, metric)
